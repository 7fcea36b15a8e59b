"""A calculation, not a measurement: memory and step time of bf16 SFT for two large models on H100s."""

import tempfile
from pathlib import Path

from transformers import LlamaConfig, Qwen3MoeConfig

from benchmarks.measure import print_table
from benchmarks.workloads import random_rows, task_flags
from swift_megatron.check.plan import Plan
from swift_megatron.config import TrainConfig
from swift_megatron.models.families import describe
from swift_megatron.models.flops import forward_flops, peak_flops
from swift_megatron.parallel.layout import Layout
from tests.support.tokenizer import tiny_tokenizer

ROWS, TOKENS = 1024, 4096
DENSE = LlamaConfig(
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    vocab_size=128256,
)
SPARSE = Qwen3MoeConfig(
    hidden_size=4096,
    num_hidden_layers=94,
    num_attention_heads=64,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=151936,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=1536,
)
# The assumed share of peak FLOP/s outside the pipeline's bubble, and (GPUs, TP, PP, EP, recompute) of each run.
RUNS = {
    "70B dense": (DENSE, 0.45, [(64, 8, 4, 1, "selective"), (256, 8, 4, 1, "selective"), (1024, 8, 4, 1, "selective")]),
    "235B MoE": (SPARSE, 0.25, [(64, 4, 8, 8, "full"), (256, 4, 8, 8, "selective"), (1024, 4, 8, 8, "selective")]),
}


def main() -> None:
    table: list[list[object]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tiny_tokenizer().save_pretrained(folder)
        flags = task_flags("sft", random_rows("sft", 8, 1, TOKENS - 16), 1, folder)
        flags |= {"global_batch_size": ROWS, "max_length": TOKENS, "torch_dtype": "bfloat16", "sequence_parallel": True}
        for label, (shape, efficiency, runs) in RUNS.items():
            shape.save_pretrained(folder)
            forward = ROWS * forward_flops(describe(shape), [(TOKENS, 0)], TOKENS)
            for gpus, tp, pp, ep, recompute in runs:
                sizes = {"tensor": tp, "pipeline": pp, "expert": ep}
                split = {f"{kind}_model_parallel_size": size for kind, size in sizes.items()}
                config = TrainConfig(task="sft", model=name, recompute_granularity=recompute, **flags | split)
                layout = Layout.of(config, gpus)
                stages = Plan.of(config, gpus, on_gpu=True).memory.stages(config, layout)
                bubble = 1 + (pp - 1) / (ROWS / layout.dp)
                rate = gpus * efficiency * (peak_flops("H100") or 0)
                seconds = (4 if recompute == "full" else 3) * forward * bubble / rate
                peak = round(max(stage.peak for stage in stages) / 2**30)
                table.append([label, gpus, layout, recompute, peak, f"{seconds:.0f}"])
    print_table(["Model", "GPUs", "Layout", "Recompute", "GiB a GPU", "s a step"], table)


if __name__ == "__main__":
    main()
