#!/usr/bin/env bash
# KTO on two pipeline stages: a few minutes on two CPU cores. With one GPU, run it with CUDA_VISIBLE_DEVICES="".
set -euo pipefail
MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

NPROC_PER_NODE=2 megatron rlhf \
    --rlhf_type kto \
    --model "$MODEL" \
    --dataset examples/data/labelled.jsonl \
    --system "Answer briefly." \
    --torch_dtype float32 \
    --pipeline_model_parallel_size 2 \
    --micro_batch_size 2 \
    --global_batch_size 8 \
    --train_iters 10 \
    --lr 1e-5 \
    --logging_steps 1 \
    --no_save_optim true \
    --output_dir output/demo \
    "$@"
