#!/usr/bin/env bash
# KTO on six GPUs: three tensor-parallel ranks in each of two pipeline stages. See docs/kto.md.
# TP must divide the model's key-value heads, and the default model has three. For a 7B model on eight GPUs:
#   MODEL=Qwen/Qwen2.5-7B-Instruct TP=4 examples/kto/multi_gpu.sh
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
DATASET="${DATASET:-trl-lib/kto-mix-14k}"
TP="${TP:-3}"
PP="${PP:-2}"

NPROC_PER_NODE="${NPROC_PER_NODE:-$((TP * PP))}" megatron rlhf \
    --rlhf_type kto \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --split_dataset_ratio 0.01 \
    --beta 0.1 \
    --torch_dtype bfloat16 \
    --tensor_model_parallel_size "$TP" \
    --sequence_parallel true \
    --pipeline_model_parallel_size "$PP" \
    --max_length 2048 \
    --micro_batch_size 4 \
    --global_batch_size 64 \
    --lr 1e-6 \
    --lr_warmup_fraction 0.05 \
    --save_steps 200 \
    --output_dir output/kto-multi-gpu \
    "$@"
