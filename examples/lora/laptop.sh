#!/usr/bin/env bash
# LoRA in one process, on a CPU or a GPU. Writes a PEFT adapter and a merged model. See docs/lora.md.
set -euo pipefail
MODEL="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"

megatron sft \
    --model "$MODEL" \
    --dataset examples/data/sft.jsonl \
    --torch_dtype float32 \
    --tuner_type lora \
    --lora_rank 8 \
    --micro_batch_size 4 \
    --global_batch_size 8 \
    --train_iters 10 \
    --lr 1e-3 \
    --logging_steps 1 \
    --output_dir output/lora-laptop \
    "$@"
