#!/usr/bin/env bash
# GRPO on four GPUs, each with a vLLM engine that gives its memory back during updates. See docs/vllm.md.
# Needs: pip install ".[vllm,math]"
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
DATASET=${DATASET:-AI-MO/NuminaMath-TIR}

NPROC_PER_NODE=4 megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --use_vllm true \
    --vllm_mode colocate \
    --sleep_level 2 \
    --offload_optimizer true \
    --reward_funcs accuracy \
    --torch_dtype bfloat16 \
    --tensor_model_parallel_size 2 \
    --sequence_parallel true \
    --num_generations 8 \
    --micro_batch_size 2 \
    --global_batch_size 64 \
    --max_length 1024 \
    --max_completion_length 1024 \
    --temperature 1.0 \
    --lr 1e-6 \
    --train_iters 200 \
    --logging_steps 1 \
    --log_rollout_offpolicy_metrics true \
    --output_dir output/grpo-vllm-colocate \
    "$@"
