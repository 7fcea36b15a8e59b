#!/usr/bin/env bash
# SFT, a reward model from its checkpoint, then PPO with both, on eight 80 GB GPUs.
set -euo pipefail

MODEL="${MODEL:-Qwen/Qwen2.5-7B}"
OUT="${OUT:-output/recipes/ppo}"
export NPROC_PER_NODE=8
COMMON=(
    --torch_dtype bfloat16 --tensor_model_parallel_size 2 --sequence_parallel true --pipeline_model_parallel_size 2
    --max_length 4096 --max_tokens_per_microbatch 16384 --global_batch_size 128 --lr_warmup_fraction 0.03
    --split_dataset_ratio 0.01 --eval_on_start true --dataset_num_proc 8 --resume_from_checkpoint auto
)

megatron sft --model "$MODEL" --dataset trl-lib/Capybara "${COMMON[@]}" \
    --lr 1e-5 --output_dir "$OUT/sft" "$@"

megatron rlhf --rlhf_type rm --model "$OUT/sft" --dataset trl-lib/ultrafeedback_binarized "${COMMON[@]}" \
    --lr 5e-6 --center_rewards_coefficient 0.01 --output_dir "$OUT/rm" "$@"

megatron rlhf --rlhf_type ppo --model "$OUT/sft" --dataset trl-lib/ultrafeedback-prompt "${COMMON[@]}" \
    --reward_model "$OUT/rm" --critic_model "$OUT/rm" --critic_warmup_steps 20 \
    --max_completion_length 512 --num_ppo_epochs 2 --lr 1e-6 --critic_lr 5e-6 --output_dir "$OUT/ppo" "$@"
