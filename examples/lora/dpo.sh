#!/usr/bin/env bash
# DPO with LoRA on two GPUs. The reference is the base model, and shares its weights with the policy.
set -euo pipefail
MODEL="${MODEL:-Qwen/Qwen3-8B}"
DATASET="${DATASET:-trl-lib/ultrafeedback_binarized}"

NPROC_PER_NODE=2 megatron rlhf \
    --rlhf_type dpo \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --torch_dtype bfloat16 \
    --tuner_type lora \
    --lora_rank 16 \
    --target_modules all-linear \
    --tensor_model_parallel_size 2 \
    --sequence_parallel true \
    --recompute_granularity full \
    --max_length 2048 \
    --max_tokens_per_microbatch 8192 \
    --global_batch_size 64 \
    --lr 2e-5 \
    --lr_warmup_fraction 0.05 \
    --output_dir output/lora-dpo \
    "$@"
