#!/usr/bin/env bash
# Rows of up to 32,768 tokens on eight GPUs: CP splits each row four ways, and SP halves that again.
# See docs/layouts.md.
set -euo pipefail
MODEL="${MODEL:-Qwen/Qwen2.5-7B-Instruct}"
DATASET="${DATASET:-THUDM/LongAlign-10k}"

NPROC_PER_NODE=8 megatron sft \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --torch_dtype bfloat16 \
    --context_parallel_size 4 \
    --tensor_model_parallel_size 2 \
    --sequence_parallel true \
    --recompute_granularity full \
    --max_length 32768 \
    --max_tokens_per_microbatch 32768 \
    --global_batch_size 16 \
    --lr 1e-5 \
    --lr_warmup_fraction 0.05 \
    --output_dir output/long-context \
    "$@"
