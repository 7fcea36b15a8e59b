"""Searches for layouts that fit a number of GPUs."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from swift_megatron.check.memory import GIB, MemoryEstimator
from swift_megatron.check.outline import Models
from swift_megatron.check.state import item_size
from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.layout import EVEN_STAGES, Layout, divisors
from swift_megatron.rollout.engines.interface import VLLM_HEADROOM

MOST_SUGGESTIONS = 5
# Tensor parallelism is too slow beyond the GPUs of one machine.
_WIDEST_TP = 8
_RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}


@dataclass(frozen=True)
class Fit:
    """`flags` are what the user's command must change."""

    layout: Layout
    flags: dict[str, Any]
    peak: int


def usable_bytes(config: TrainConfig, estimator: MemoryEstimator, gpu_bytes: float) -> float:
    """A colocated vLLM engine that never sleeps keeps its share of the GPU, or without one at least its weights."""
    if not (config.task_spec.online and config.use_vllm and config.vllm_mode == "colocate" and not config.sleep_level):
        return gpu_bytes
    if share := config.vllm_gpu_memory_utilization:
        return gpu_bytes * (1 - share)
    weights = estimator.parameters()[0] * item_size(estimator.dtype) / config.vllm_tensor_parallel_size
    return max(gpu_bytes * (1 - VLLM_HEADROOM) - weights, 0)


def fitting_layouts(config: TrainConfig, estimator: MemoryEstimator, gpus: int, gpu_gib: float) -> list[Fit]:
    """Those that split the model least come first. Recompute is added only where a layout needs it."""
    room, fits = usable_bytes(config, estimator, gpu_gib * GIB), []
    for sizes in _candidates(gpus, estimator.models):
        try:
            plain = config.replace(**sizes)
            layout = Layout.of(plain, gpus)
            estimator.models.check_layout(layout)
        except ConfigError:
            continue
        for extra in ({}, _RECOMPUTE):
            changed = plain.replace(**extra)
            peaks = (estimator.stage(changed, layout, stage).peak for stage in range(layout.pp))
            within = list(itertools.takewhile(lambda peak: peak <= room, peaks))
            if len(within) == layout.pp:
                flags = {name: value for name, value in (sizes | extra).items() if value != getattr(config, name)}
                fits.append(Fit(layout, flags, max(within)))
                break
        if len(fits) == MOST_SUGGESTIONS:
            break
    return fits


def _candidates(gpus: int, models: Models) -> Iterator[dict[str, Any]]:
    sparse, hosted = models.policy.architecture.experts is not None, models.policy.architecture.hosting is not None
    sizes = [
        (tp, pp, cp, ep)
        for pp in divisors(gpus)
        for tp in divisors(gpus // pp)
        for cp in divisors(gpus // pp // tp)
        for ep in (divisors(gpus // pp) if sparse else [1])
        if tp <= _WIDEST_TP
    ]
    for tp, pp, cp, ep in sorted(sizes, key=lambda s: (s[1] * max(s[0] * s[2], s[3]), s[2], s[1], s[0], -s[3])):
        yield {
            "tensor_model_parallel_size": tp,
            "sequence_parallel": tp > 1 and not hosted,
            "pipeline_model_parallel_size": pp,
            "context_parallel_size": cp,
            "expert_model_parallel_size": ep,
            "expert_tensor_parallel_size": 1,
            **EVEN_STAGES,
        }
