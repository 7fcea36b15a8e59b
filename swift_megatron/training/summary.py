"""The table that opens a run."""

import math

import torch

from swift_megatron.models.source import ModelSource
from swift_megatron.models.weights.mapping import tensor_shapes
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.startup_comparison import is_registered


def summarise(trainer: BaseMegatronTrainer) -> tuple[dict[str, str], list[str]]:
    """The table's rows, and the warnings to print below it."""
    config, setup, topology = trainer.config, trainer.setup, trainer.topology
    architecture = setup.source.architecture
    on_gpu = topology.device.type == "cuda"
    device = (
        f"{torch.cuda.get_device_name()} (NCCL)"
        if on_gpu
        else f"CPU (Gloo), {torch.get_num_threads()} thread(s) a rank"
    )
    budget = config.max_tokens_per_microbatch
    micro = f"up to {budget} tokens" if budget else str(config.micro_batch_size)
    if config.plays_episodes and budget:
        micro += ", or one whole episode that has more"
    elif config.plays_episodes and config.share_prompts:
        micro = "whole prefix trees, sized by their tokens"
    rows = {
        "Model": f"{config.model} ({architecture.hf_config.model_type}, {architecture.num_layers} layers)",
        "Layers": _way(setup.source),
        "Weights": f"{setup.dtype_name}, {_trained(setup.source)}",
        "Device": f"{topology.layout.world} x {device}",
        "Layout": str(topology.layout),
        "Data": "\n".join(setup.data.report.summary_lines()),
        "Steps": f"{trainer.total_steps} of {config.global_batch_size} {'packs' if config.packing else 'rows'}, "
        f"in micro-batches of {micro}",
        **trainer.summary(),
        **({"Evaluation": trainer.generation.summary()} if trainer.generation else {}),
        "Output": str(trainer.folder),
    }
    return rows, trainer.warnings


def _trained(source: ModelSource) -> str:
    if source.adapter:
        ranks = sorted({spec.rank for spec in source.lora_targets.factors.values()})
        return f"{'DoRA' if source.adapter.dora else 'LoRA'} of rank {', '.join(map(str, ranks))}"
    if not source.frozen:
        return "all trained"
    sizes = {name: math.prod(shape) for name, shape in tensor_shapes(source.architecture).items()}
    if source.architecture.tied:
        del sizes[source.ends[1]]
    return f"{sum(size for name, size in sizes.items() if name in source.frozen):,} of {sum(sizes.values()):,} frozen"


def _way(source: ModelSource) -> str:
    if hosting := source.architecture.hosting:
        return hosting.summary
    return "a registered family" if is_registered(source) else "a first-class family"
