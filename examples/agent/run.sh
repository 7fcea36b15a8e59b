#!/usr/bin/env bash
# Trains the model behind an agent that uses OpenAI's client (pip install openai). See docs/agents.md.
# completions.jsonl in the output folder shows each episode.
set -euo pipefail

MODEL="${MODEL:-Qwen/Qwen3-0.6B}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --enable_thinking false \
    --dataset examples/tools/products.jsonl \
    --external_plugins examples/agent/agent.py \
    --agent solve \
    --max_completion_length 96 \
    --num_generations 4 \
    --global_batch_size 8 \
    --train_iters 4 \
    --tuner_type lora \
    --torch_dtype float32 \
    --log_completions true \
    --logging_steps 1 \
    --output_dir output/agent \
    "$@"
