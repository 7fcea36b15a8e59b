#!/usr/bin/env bash
# GRPO in a gym environment, whose total reward is the only reward. See docs/schedulers.md.
# completions.jsonl in the output folder shows each episode.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset examples/gym/numbers.jsonl \
    --external_plugins examples/gym/guess_number.py \
    --gym_env guess_number \
    --max_turns 4 \
    --log_completions true \
    --num_generations 8 \
    --max_completion_length 12 \
    --micro_batch_size 16 \
    --global_batch_size 16 \
    --train_iters 10 \
    --temperature 1.0 \
    --torch_dtype float32 \
    --lr 1e-5 \
    --lr_decay_style constant \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir output/guess-number \
    "$@"
