#!/usr/bin/env bash
# An environment gives the prompt, the tools and the reward. See docs/tools.md.
# completions.jsonl in the output folder shows each episode.
set -euo pipefail

MODEL="${MODEL:-Qwen/Qwen3-0.6B}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --enable_thinking false \
    --dataset examples/tools/secrets.jsonl \
    --external_plugins examples/tools/plugin.py \
    --environment_factory GuessingGame \
    --max_turns 6 \
    --max_completion_length 384 \
    --num_generations 4 \
    --global_batch_size 8 \
    --train_iters 4 \
    --tuner_type lora \
    --torch_dtype float32 \
    --log_completions true \
    --logging_steps 1 \
    --output_dir output/environment \
    "$@"
