#!/usr/bin/env bash
# On-policy distillation on two CPU cores: the student answers, and the teacher grades every token of the answer.
# It ends by printing the divergence on 96 held-out requests, before and after. See docs/distillation.md.
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
TEACHER="${TEACHER:-HuggingFaceTB/SmolLM2-360M-Instruct}"
OUT="${OUT:-output/recipes/distillation}"

python3 examples/recipes/distillation/make_data.py "$OUT/data"

megatron rlhf \
    --rlhf_type gkd \
    --model "$MODEL" \
    --teacher_model "$TEACHER" \
    --dataset "$OUT/data/train.jsonl" \
    --val_dataset "$OUT/data/held_out.jsonl" \
    --lmbda 1 \
    --beta 1 \
    --temperature 1.0 \
    --max_completion_length 16 \
    --micro_batch_size 16 \
    --global_batch_size 16 \
    --train_iters 24 \
    --torch_dtype float32 \
    --lr 1e-4 \
    --lr_warmup_iters 2 \
    --eval_on_start true \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir "$OUT/gkd" \
    "$@"

python3 examples/recipes/distillation/show_divergence.py "$OUT/gkd"
