#!/usr/bin/env bash
# SFT on answers of which half ramble, then KTO on their labels, on a CPU or one GPU. It ends by printing the
# share of held-out answers that stop within 12 tokens, before and after KTO. See docs/recipes.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
OUT="${OUT:-output/recipes/kto}"
COMMON=(
    --system "Answer briefly." --split_dataset_ratio 0.25 --eval_on_start true
    --torch_dtype float32 --micro_batch_size 8 --global_batch_size 8 --logging_steps 1 --no_save_optim true
)

megatron sft --model "$MODEL" --dataset examples/data/mixed.jsonl "${COMMON[@]}" \
    --lr 2e-4 --num_train_epochs 2 --output_dir "$OUT/sft" "$@"

megatron rlhf --rlhf_type kto --model "$OUT/sft" --dataset examples/data/labelled.jsonl "${COMMON[@]}" \
    --predict_with_generate true --external_plugins examples/grpo/rewards.py --reward_funcs finished \
    --num_generations_eval 4 --max_completion_length 12 \
    --lr 3e-5 --lr_decay_style constant --output_dir "$OUT/kto" "$@"

python3 examples/recipes/show_gain.py "$OUT/kto"
