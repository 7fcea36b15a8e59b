#!/usr/bin/env bash
# GRPO on four GPUs: two train, and two serve rollouts and take new weights over NCCL. See docs/vllm.md.
# Needs: pip install ".[vllm,math]"
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen2.5-1.5B-Instruct}
DATASET=${DATASET:-AI-MO/NuminaMath-TIR}

CUDA_VISIBLE_DEVICES=2,3 VLLM_SERVER_DEV_MODE=1 vllm serve "$MODEL" \
    --host 127.0.0.1 --port 8000 \
    --tensor-parallel-size 2 \
    --max-model-len 2048 \
    --gpu-memory-utilization 0.9 \
    --logprobs-mode processed_logprobs \
    --generation-config vllm \
    --weight-transfer-config '{"backend": "nccl"}' &
server=$!
trap 'kill "$server"' EXIT

# The trainer waits for the server to come up.
CUDA_VISIBLE_DEVICES=0,1 NPROC_PER_NODE=2 megatron rlhf \
    --rlhf_type grpo \
    --model "$MODEL" \
    --dataset "$DATASET" \
    --use_vllm true \
    --vllm_mode server \
    --vllm_server_host 127.0.0.1 \
    --vllm_server_port 8000 \
    --vllm_server_timeout 600 \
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
    --output_dir output/grpo-vllm-server \
    "$@"
