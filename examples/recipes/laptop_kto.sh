#!/usr/bin/env bash
# KTO from completions marked good or bad, on a CPU or one GPU.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
OUT="${OUT:-output/recipes/kto}"
COMMON=(
    --system "Answer briefly." --split_dataset_ratio 0.25 --eval_on_start true
    --torch_dtype float32 --micro_batch_size 8 --global_batch_size 8 --logging_steps 1 --no_save_optim true
)

megatron rlhf --rlhf_type kto --model "$MODEL" --dataset examples/data/labelled.jsonl "${COMMON[@]}" \
    --lr 1e-5 --output_dir "$OUT/kto" "$@"
