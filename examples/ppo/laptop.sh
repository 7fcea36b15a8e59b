#!/usr/bin/env bash
# PPO on a laptop, with a critic that starts from the policy: name a capital and stop, within 12 tokens. See docs/ppo.md.
# examples/recipes/laptop_ppo.sh trains against a reward model instead.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron rlhf \
    --rlhf_type ppo \
    --model "$MODEL" \
    --dataset examples/grpo/capitals.jsonl \
    --val_dataset examples/grpo/capitals_held_out.jsonl \
    --system "Be helpful." \
    --external_plugins examples/grpo/rewards.py \
    --reward_funcs names_solution finished \
    --kl_coef 0.02 \
    --num_ppo_epochs 2 \
    --critic_lr 5e-5 \
    --num_generations_eval 4 \
    --max_completion_length 12 \
    --micro_batch_size 8 \
    --global_batch_size 16 \
    --train_iters 20 \
    --temperature 1.0 \
    --torch_dtype float32 \
    --lr 1e-5 \
    --lr_decay_style constant \
    --eval_on_start true \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir output/ppo \
    "$@"
