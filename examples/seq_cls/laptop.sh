#!/usr/bin/env bash
# A classifier that tells good answers from bad ones, on a CPU or one GPU. Run it from the repository root.
# See docs/classification.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron sft \
    --task_type seq_cls \
    --num_labels 2 \
    --model "$MODEL" \
    --dataset examples/data/labelled.jsonl \
    --split_dataset_ratio 0.2 \
    --torch_dtype float32 \
    --micro_batch_size 8 \
    --global_batch_size 8 \
    --lr 2e-5 \
    --logging_steps 1 \
    --output_dir output/seq_cls \
    "$@"
