#!/usr/bin/env bash
# SFT on answers of which half ramble, a reward model that prefers short ones, then PPO with both, on a CPU or one GPU.
# It ends by printing the reward model's score on held-out questions, before and after PPO. See docs/recipes.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
OUT="${OUT:-output/recipes/ppo}"
COMMON=(
    --system "Answer briefly." --split_dataset_ratio 0.25 --eval_on_start true
    --torch_dtype float32 --micro_batch_size 8 --global_batch_size 8 --logging_steps 1 --no_save_optim true
)

megatron sft --model "$MODEL" --dataset examples/data/mixed.jsonl "${COMMON[@]}" \
    --lr 2e-4 --num_train_epochs 2 --output_dir "$OUT/sft" "$@"

megatron rlhf --rlhf_type rm --model "$OUT/sft" --dataset examples/data/pairs.jsonl "${COMMON[@]}" \
    --lr 3e-5 --center_rewards_coefficient 0.01 --output_dir "$OUT/rm" "$@"

megatron rlhf --rlhf_type ppo --model "$OUT/sft" --dataset examples/data/mixed.jsonl "${COMMON[@]}" \
    --reward_model "$OUT/rm" --critic_model "$OUT/rm" \
    --num_generations 2 --num_generations_eval 4 --max_completion_length 12 --num_ppo_epochs 1 \
    --lr 1e-5 --lr_decay_style constant --train_iters 10 --output_dir "$OUT/ppo" "$@"

python3 examples/recipes/show_gain.py "$OUT/ppo"
