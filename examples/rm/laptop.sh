#!/usr/bin/env bash
# A reward model on a CPU or one GPU. Run it from the repository root. See docs/reward-models.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type rm \
    --model "$MODEL" \
    --dataset examples/data/pairs.jsonl \
    --split_dataset_ratio 0.2 \
    --center_rewards_coefficient 0.01 \
    --torch_dtype float32 \
    --micro_batch_size 8 \
    --global_batch_size 8 \
    --lr 2e-5 \
    --logging_steps 1 \
    --output_dir output/rm \
    "$@"
