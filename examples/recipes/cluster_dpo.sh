#!/usr/bin/env bash
# SFT, then DPO from its checkpoint, on eight 80 GB GPUs.
set -euo pipefail

MODEL="${MODEL:-Qwen/Qwen2.5-7B}"
OUT="${OUT:-output/recipes/dpo}"
export NPROC_PER_NODE=8
COMMON=(
    --torch_dtype bfloat16 --tensor_model_parallel_size 2 --sequence_parallel true --pipeline_model_parallel_size 2
    --max_length 4096 --max_tokens_per_microbatch 16384 --global_batch_size 128 --lr_warmup_fraction 0.03
    --split_dataset_ratio 0.01 --eval_on_start true --dataset_num_proc 8 --resume_from_checkpoint auto
)

megatron sft --model "$MODEL" --dataset trl-lib/Capybara "${COMMON[@]}" \
    --lr 1e-5 --output_dir "$OUT/sft" "$@"

megatron rlhf --rlhf_type dpo --model "$OUT/sft" --dataset trl-lib/ultrafeedback_binarized "${COMMON[@]}" \
    --lr 5e-7 --output_dir "$OUT/dpo" "$@"
