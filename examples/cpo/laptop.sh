#!/usr/bin/env bash
# CPO on a CPU or one GPU. Run it from the repository root. See docs/reference-free.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type cpo \
    --model "$MODEL" \
    --dataset examples/data/pairs.jsonl \
    --split_dataset_ratio 0.2 \
    --beta 0.1 \
    --cpo_alpha 1.0 \
    --torch_dtype float32 \
    --micro_batch_size 8 \
    --global_batch_size 8 \
    --lr 1e-5 \
    --logging_steps 1 \
    --output_dir output/cpo \
    "$@"
