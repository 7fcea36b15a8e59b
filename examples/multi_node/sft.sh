#!/usr/bin/env bash
# Two nodes of eight GPUs: TP inside a node, an interleaved pipeline across them. See docs/clusters.md.
# Run it on both: NODE_RANK=0 on the node that MASTER_ADDR names, NODE_RANK=1 on the other.
set -euo pipefail
MODEL="${MODEL:-Qwen/Qwen2.5-32B-Instruct}"
DATASET="${DATASET:-trl-lib/Capybara}"
export NNODES=2 NODE_RANK="${NODE_RANK:-0}" MASTER_ADDR="${MASTER_ADDR:-127.0.0.1}" MASTER_PORT="${MASTER_PORT:-29500}"

NPROC_PER_NODE=8 megatron sft \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --torch_dtype bfloat16 \
    --tensor_model_parallel_size 4 \
    --sequence_parallel true \
    --pipeline_model_parallel_size 2 \
    --virtual_pipeline_model_parallel_size 2 \
    --overlap_grad_reduce true \
    --overlap_param_gather true \
    --recompute_granularity full \
    --max_length 4096 \
    --max_tokens_per_microbatch 8192 \
    --global_batch_size 256 \
    --lr 1e-5 \
    --lr_warmup_fraction 0.05 \
    --output_dir output/multi-node \
    "$@"
