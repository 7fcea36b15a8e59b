#!/usr/bin/env bash
# GSPO on a laptop: one ratio for each completion, clipped narrowly. See docs/grpo.md.
# Each rollout feeds two steps, since the ratio is 1 until the policy has moved.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset examples/grpo/capitals.jsonl \
    --val_dataset examples/grpo/capitals_held_out.jsonl \
    --system "Be helpful." \
    --external_plugins examples/grpo/rewards.py \
    --reward_funcs names_solution finished \
    --importance_sampling_level sequence \
    --epsilon 3e-4 \
    --epsilon_high 4e-4 \
    --steps_per_generation 2 \
    --beta 0 \
    --num_generations 4 \
    --max_completion_length 12 \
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
    --output_dir output/gspo \
    "$@"
