#!/usr/bin/env bash
# GRPO on two CPU cores: learn to name a capital and stop, within 12 tokens. See docs/grpo.md.
# Compare eval_reward (0 to 2, over 80 completions of 20 held-out questions) at step 0 and at step 20.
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
    --beta 0 \
    --num_generations 8 \
    --num_generations_eval 4 \
    --max_completion_length 12 \
    --micro_batch_size 16 \
    --global_batch_size 32 \
    --train_iters 20 \
    --temperature 1.0 \
    --torch_dtype float32 \
    --lr 1e-5 \
    --lr_decay_style constant \
    --eval_on_start true \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir output/grpo \
    "$@"
