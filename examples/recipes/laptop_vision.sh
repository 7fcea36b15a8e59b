#!/usr/bin/env bash
# SFT of a vision-language model on two CPU cores, on pictures that this script draws. It ends by generating in plain
# transformers, and prints the accuracy on held-out pictures before and after. See docs/recipes.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}"
OUT="${OUT:-output/recipes/vision}"

python3 examples/recipes/vision/make_data.py "$OUT/data"

# 262144 pixels are one tile of 512 x 512. The model's own setting makes 17 tiles of each picture.
# In the file's order every step has one picture of each shape. Only the first epoch runs the frozen tower.
megatron sft \
    --model "$MODEL" \
    --dataset "$OUT/data/train.jsonl" \
    --max_pixels 262144 \
    --freeze_vit true \
    --freeze_aligner true \
    --micro_batch_size 4 \
    --global_batch_size 4 \
    --num_train_epochs 4 \
    --dataset_shuffle false \
    --torch_dtype float32 \
    --lr 5e-5 \
    --lr_warmup_iters 2 \
    --logging_steps 4 \
    --no_save_optim true \
    --output_dir "$OUT/sft" \
    "$@"

python3 examples/recipes/vision/show_accuracy.py "$MODEL" "$OUT/sft" "$OUT/data/held_out.jsonl"
