#!/usr/bin/env bash
# SimPO on a CPU or one GPU. Run it from the repository root. See docs/reference-free.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type simpo \
    --model "$MODEL" \
    --dataset examples/data/pairs.jsonl \
    --split_dataset_ratio 0.2 \
    --beta 2.0 \
    --simpo_gamma 1.0 \
    --cpo_alpha 0 \
    --torch_dtype float32 \
    --micro_batch_size 8 \
    --global_batch_size 8 \
    --lr 5e-6 \
    --logging_steps 1 \
    --output_dir output/simpo \
    "$@"
