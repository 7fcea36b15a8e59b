#!/usr/bin/env bash
# SFT, a reward model from its checkpoint, then PPO with both, on a CPU or one GPU.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
OUT="${OUT:-output/recipes/ppo}"
COMMON=(
    --system "Answer briefly." --split_dataset_ratio 0.25 --eval_on_start true
    --torch_dtype float32 --micro_batch_size 8 --global_batch_size 8 --logging_steps 1 --no_save_optim true
)

megatron sft --model "$MODEL" --dataset examples/data/sft.jsonl "${COMMON[@]}" \
    --lr 3e-5 --output_dir "$OUT/sft" "$@"

megatron rlhf --rlhf_type rm --model "$OUT/sft" --dataset examples/data/pairs.jsonl "${COMMON[@]}" \
    --lr 3e-5 --center_rewards_coefficient 0.01 --output_dir "$OUT/rm" "$@"

megatron rlhf --rlhf_type ppo --model "$OUT/sft" --dataset examples/data/sft.jsonl "${COMMON[@]}" \
    --reward_model "$OUT/rm" --critic_model "$OUT/rm" \
    --num_generations 2 --num_generations_eval 2 --max_completion_length 12 --num_ppo_epochs 1 \
    --lr 1e-5 --train_iters 10 --output_dir "$OUT/ppo" "$@"
