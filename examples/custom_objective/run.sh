#!/usr/bin/env bash
# Train with the objective in length_margin.py. Run it from the repository's root.
set -euo pipefail

megatron rlhf \
    --rlhf_type length_margin \
    --external_plugins examples/custom_objective/length_margin.py \
    --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
    --dataset examples/data/pairs.jsonl \
    --torch_dtype float32 \
    --global_batch_size 4 \
    --train_iters 4 \
    --output_dir megatron_output/length_margin \
    "$@"
