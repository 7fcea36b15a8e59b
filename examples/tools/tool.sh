#!/usr/bin/env bash
# The model may call a function, and a reward reads the conversation. See docs/tools.md.
# completions.jsonl in the output folder shows each episode.
set -euo pipefail

MODEL="${MODEL:-Qwen/Qwen3-0.6B}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --enable_thinking false \
    --dataset examples/tools/products.jsonl \
    --external_plugins examples/tools/plugin.py \
    --tools multiply \
    --reward_funcs says_product \
    --max_turns 3 \
    --max_completion_length 192 \
    --num_generations 4 \
    --global_batch_size 8 \
    --train_iters 4 \
    --tuner_type lora \
    --torch_dtype float32 \
    --log_completions true \
    --logging_steps 1 \
    --output_dir output/tool \
    "$@"
