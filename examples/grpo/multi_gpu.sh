#!/usr/bin/env bash
# GRPO on six GPUs, with the built-in sampler on the same shards. Needs: pip install ".[math]". See docs/grpo.md.
# TP must divide the model's key-value heads, and the default model has three. For a 7B model on eight GPUs:
#   MODEL=Qwen/Qwen2.5-7B-Instruct TP=4 examples/grpo/multi_gpu.sh
set -euo pipefail

MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
DATASET="${DATASET:-AI-MO/NuminaMath-TIR}"
TP="${TP:-3}"
PP="${PP:-2}"

NPROC_PER_NODE="${NPROC_PER_NODE:-$((TP * PP))}" megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --split_dataset_ratio 0.002 \
    --reward_funcs accuracy \
    --torch_dtype bfloat16 \
    --tensor_model_parallel_size "$TP" \
    --sequence_parallel true \
    --pipeline_model_parallel_size "$PP" \
    --max_length 1024 \
    --max_completion_length 1024 \
    --max_tokens_per_microbatch 8192 \
    --global_batch_size 128 \
    --temperature 1.0 \
    --lr 1e-6 \
    --train_iters 200 \
    --save_steps 50 \
    --num_generations 8 \
    --output_dir output/grpo-multi-gpu \
    "$@"
