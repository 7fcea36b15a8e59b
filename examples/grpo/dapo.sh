#!/usr/bin/env bash
# DAPO on a laptop: a token mean, a wider upper clip, no groups of equal rewards and a length penalty. See docs/grpo.md.
# Add --overlong_filter true to leave cut-off completions out of the loss instead of penalising them.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset examples/grpo/capitals.jsonl \
    --val_dataset examples/grpo/capitals_held_out.jsonl \
    --system "Be helpful." \
    --external_plugins examples/grpo/rewards.py \
    --reward_funcs names_solution soft_overlong \
    --soft_cache_length 6 \
    --loss_type dapo \
    --epsilon 0.2 \
    --epsilon_high 0.28 \
    --dynamic_sample true \
    --steps_per_generation 2 \
    --beta 0 \
    --num_generations 4 \
    --max_completion_length 16 \
    --micro_batch_size 16 \
    --global_batch_size 16 \
    --train_iters 20 \
    --temperature 1.0 \
    --torch_dtype float32 \
    --lr 1e-5 \
    --lr_decay_style constant \
    --eval_on_start true \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir output/dapo \
    "$@"
