#!/usr/bin/env bash
# GRPO with a tool on two CPU cores: learn to hand a word problem to a calculator, and to answer with its result.
# It ends by printing the accuracy on 96 held-out problems, before and after. See docs/recipes.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
OUT="${OUT:-output/recipes/calculator}"

python3 examples/recipes/calculator/make_data.py "$OUT/data"

megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset "$OUT/data/train.jsonl" \
    --val_dataset "$OUT/data/held_out.jsonl" \
    --external_plugins examples/recipes/calculator/plugin.py \
    --tools calculator \
    --reward_funcs right_answer \
    --max_turns 2 \
    --completion_length_limit_scope per_round \
    --max_completion_length 44 \
    --beta 0 \
    --num_generations 8 \
    --num_generations_eval 1 \
    --micro_batch_size 32 \
    --global_batch_size 32 \
    --train_iters 16 \
    --temperature 1.0 \
    --torch_dtype float32 \
    --lr 1e-5 \
    --lr_decay_style constant \
    --eval_on_start true \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir "$OUT/grpo" \
    "$@"

python3 examples/recipes/show_gain.py "$OUT/grpo"
