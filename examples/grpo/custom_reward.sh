#!/usr/bin/env bash
# Your own rewards: a function and a class from rewards.py, weighted with a built-in one. See docs/rewards.md.
# completions.jsonl in the output folder shows what each reward gave each completion.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset examples/grpo/capitals.jsonl \
    --val_dataset examples/grpo/capitals_held_out.jsonl \
    --system "Be helpful." \
    --external_plugins examples/grpo/rewards.py \
    --reward_funcs names_solution finished repetition \
    --reward_weights 1 0.5 0.2 \
    --log_completions true \
    --num_generations 4 \
    --max_completion_length 16 \
    --micro_batch_size 16 \
    --global_batch_size 16 \
    --train_iters 10 \
    --temperature 1.0 \
    --torch_dtype float32 \
    --lr 1e-5 \
    --lr_decay_style constant \
    --eval_on_start true \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir output/custom-reward \
    "$@"
