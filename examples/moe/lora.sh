#!/usr/bin/env bash
# LoRA on the attention, experts and routers of a mixture of experts, on four GPUs. See docs/moe.md.
set -euo pipefail
MODEL="${MODEL:-Qwen/Qwen3-30B-A3B}"
DATASET="${DATASET:-trl-lib/Capybara}"

NPROC_PER_NODE=4 megatron sft \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --torch_dtype bfloat16 \
    --tuner_type lora \
    --target_modules all-linear all-router \
    --expert_model_parallel_size 4 \
    --moe_aux_loss_coeff 1e-3 \
    --recompute_granularity full \
    --max_length 4096 \
    --max_tokens_per_microbatch 16384 \
    --global_batch_size 64 \
    --lr 1e-4 \
    --lr_warmup_fraction 0.05 \
    --output_dir output/moe-lora \
    "$@"
