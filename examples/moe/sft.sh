#!/usr/bin/env bash
# Full fine-tuning of a mixture of experts on eight GPUs: two stages, each with its experts on four ranks.
# See docs/moe.md.
set -euo pipefail
MODEL="${MODEL:-Qwen/Qwen1.5-MoE-A2.7B-Chat}"
DATASET="${DATASET:-trl-lib/Capybara}"

NPROC_PER_NODE=8 megatron sft \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --torch_dtype bfloat16 \
    --pipeline_model_parallel_size 2 \
    --expert_model_parallel_size 4 \
    --moe_aux_loss_coeff 1e-3 \
    --recompute_granularity full \
    --max_length 4096 \
    --max_tokens_per_microbatch 8192 \
    --global_batch_size 256 \
    --lr 1e-5 \
    --lr_warmup_fraction 0.05 \
    --output_dir output/moe-sft \
    "$@"
