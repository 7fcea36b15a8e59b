#!/usr/bin/env bash
# SFT, then DPO from its checkpoint, on a CPU or one GPU.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
OUT="${OUT:-output/recipes/dpo}"
COMMON=(
    --system "Answer briefly." --split_dataset_ratio 0.25 --eval_on_start true
    --torch_dtype float32 --micro_batch_size 8 --global_batch_size 8 --logging_steps 1 --no_save_optim true
)

megatron sft --model "$MODEL" --dataset examples/data/sft.jsonl "${COMMON[@]}" \
    --lr 3e-5 --output_dir "$OUT/sft" "$@"

megatron rlhf --rlhf_type dpo --model "$OUT/sft" --dataset examples/data/pairs.jsonl "${COMMON[@]}" \
    --lr 5e-6 --output_dir "$OUT/dpo" "$@"
