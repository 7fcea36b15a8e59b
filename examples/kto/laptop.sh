#!/usr/bin/env bash
# KTO on a CPU or one GPU. Run it from the repository root. See docs/kto.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type kto \
    --model "$MODEL" \
    --dataset examples/data/labelled.jsonl \
    --split_dataset_ratio 0.2 \
    --beta 0.1 \
    --torch_dtype float32 \
    --micro_batch_size 8 \
    --global_batch_size 8 \
    --lr 5e-6 \
    --logging_steps 1 \
    --output_dir output/kto \
    "$@"
