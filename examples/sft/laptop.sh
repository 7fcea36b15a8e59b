#!/usr/bin/env bash
# Supervised fine-tuning on a CPU or one GPU. Run it from the repository root. See docs/sft.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron sft \
    --model "$MODEL" \
    --dataset examples/data/sft.jsonl \
    --split_dataset_ratio 0.2 \
    --torch_dtype float32 \
    --micro_batch_size 8 \
    --global_batch_size 8 \
    --lr 2e-5 \
    --logging_steps 1 \
    --output_dir output/sft \
    "$@"
