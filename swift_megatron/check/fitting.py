"""Searches for the layouts that fit a number of GPUs, and ranks them by their estimated step time."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from swift_megatron.check.colocated import colocates
from swift_megatron.check.memory import MemoryEstimator
from swift_megatron.check.outline import Models
from swift_megatron.check.step_time import NODE_GPUS, StepTimer, host_trip_seconds
from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.parallel.layout import EVEN_STAGES, Layout, divisors

MOST_SUGGESTIONS = 5
# The estimate leaves out sampling, which crawls in an engine that holds neither its part of a rollout nor this many.
_ENOUGH_SEQUENCES = 64
Flags = dict[str, Any]
_SAVINGS: tuple[Flags, ...] = ({"tuner_type": "lora"}, {"optimizer_cpu_offload": True}, {"micro_batch_size": 1})


@dataclass(frozen=True)
class Fit:
    """`flags` are what the user's command must change; None stands for leaving a flag out."""

    layout: Layout
    flags: Flags
    peak: int
    seconds: float
    vllm_sequences: int | None


class _Trial(NamedTuple):
    seconds: float
    layout: Layout
    config: TrainConfig
    flags: Flags


def fitting_layouts(config: TrainConfig, estimator: MemoryEstimator, gpus: int) -> list[Fit]:
    """The fastest first, each with the fastest kind of recompute and the least change to vLLM with which it fits."""
    timer, trials = StepTimer(estimator, config), []
    for sizes in _sizes(gpus, estimator.models):
        with suppress(ConfigError):
            plain = config.replace(**sizes)
            layout = Layout.of(plain, gpus)
            estimator.models.check_layout(layout)
            for recompute in _recompute_settings(config):
                changed = plain.replace(**recompute) if recompute else plain
                flags = _changes(config, sizes | recompute)
                trials.append(_Trial(timer.step(changed, layout).total, layout, changed, flags))
    trials.sort(key=lambda trial: trial.seconds)
    roomy = _fastest(trials, estimator, _ENOUGH_SEQUENCES) if colocates(config) else []
    return roomy or _fastest(trials, estimator, 1)


def _fastest(trials: list[_Trial], estimator: MemoryEstimator, sequences: int) -> list[Fit]:
    """A trial's time, by which they are sorted, grows if the setting of vLLM with which it fits offloads anything."""
    fits: list[Fit] = []
    for trial in trials:
        seconds, layout = trial.seconds, trial.layout
        if len(fits) == MOST_SUGGESTIONS and seconds >= fits[-1].seconds:
            break
        earlier = next((each for each in fits if each.layout == layout), None)
        if earlier and earlier.seconds <= seconds:
            continue
        fit = _fit(trial, estimator, sequences)
        if fit and not (earlier and earlier.seconds <= fit.seconds):
            others = [each for each in fits if each is not earlier]
            fits = sorted([*others, fit], key=lambda each: each.seconds)[:MOST_SUGGESTIONS]
    return fits


def savings(config: TrainConfig) -> list[Flags]:
    """What else would save memory, is not set yet, and goes with the command's other flags."""
    found = []
    for flags in _SAVINGS:
        # Beside LoRA's frozen weights its moments are not worth moving.
        if _changes(config, flags) and not ("optimizer_cpu_offload" in flags and config.tuner_type == "lora"):
            with suppress(ConfigError):
                config.replace(**flags)
                found.append(flags)
    return found


def _fit(trial: _Trial, estimator: MemoryEstimator, sequences: int) -> Fit | None:
    seconds, layout, config, flags = trial
    trainer = (estimator.stage(config, layout, stage) for stage in range(layout.pp))
    within = list(itertools.takewhile(lambda stage: estimator.fits([stage]), trainer))
    if len(within) < layout.pp:
        return None
    share_with = estimator.beside_vllm(config, layout, within)
    for settings in _vllm_settings(config, estimator.models, layout.world):
        stages = share_with(config.model_copy(update=settings))
        engines = [stage.vllm for stage in stages if stage.vllm]
        held = min((each.sequences for each in engines), default=None)
        rollout = config.generation_batch_size * settings.get("vllm_tensor_parallel_size", 1) / layout.world
        if estimator.fits(stages) and (held is None or held >= min(sequences, rollout)):
            moved = max((each.offloaded for each in engines), default=0)
            seconds += config.student_samples * host_trip_seconds(moved) / config.steps_per_rollout
            # A share of 0 is the default, but reads as if the engine were to get nothing.
            changes = {name: value or None for name, value in _changes(config, settings).items()}
            return Fit(layout, flags | changes, max(stage.peak for stage in stages), seconds, held)
    return None


def _changes(config: TrainConfig, flags: Flags) -> Flags:
    return {name: value for name, value in flags.items() if value != getattr(config, name)}


def _recompute_settings(config: TrainConfig) -> Iterator[Flags]:
    """The command's own, which wins a tie, then the others that are worth trying."""
    yield {}
    given = [name for name in ("recompute_method", "recompute_num_layers") if name in config.model_fields_set]
    if config.recompute_granularity != "selective":
        yield {"recompute_granularity": "selective", **dict.fromkeys(given)}
    every_layer = {"recompute_method": "uniform", "recompute_num_layers": 1}
    if _changes(config, every_layer):
        yield {"recompute_granularity": "full", **{name: every_layer[name] for name in given}}


def _vllm_settings(config: TrainConfig, models: Models, gpus: int) -> Iterator[Flags]:
    """The command's own, then ever larger changes. A wider engine comes late, since its cost is not estimated."""
    if not colocates(config):
        yield {}
        return
    heads, own = (
        getattr(models.policy.architecture.hf_config, "num_attention_heads", 1),
        config.vllm_tensor_parallel_size,
    )
    wider = [size for size in divisors(gpus) if own < size <= NODE_GPUS and heads % size == 0]
    asleep: Flags = {"sleep_level": config.sleep_level or 2}
    turns = [{}, asleep, asleep | {"offload_optimizer": True}, asleep | {"offload_model": True}]
    turns.append(turns[2] | turns[3])
    for size in [own] * (gpus % own == 0) + wider:
        for share in dict.fromkeys([config.vllm_gpu_memory_utilization, 0.0]):
            for flags in turns:
                yield {"vllm_tensor_parallel_size": size, "vllm_gpu_memory_utilization": share, **flags}


def _sizes(gpus: int, models: Models) -> Iterator[Flags]:
    """The command's own, then the least split first. Tensor parallelism is too slow beyond one machine's GPUs."""
    yield {}
    sparse, hosted = models.policy.architecture.experts is not None, models.policy.architecture.hosting is not None
    sizes = [
        (tp, pp, cp, ep)
        for pp in divisors(gpus)
        for tp in divisors(gpus // pp)
        for cp in divisors(gpus // pp // tp)
        for ep in (divisors(gpus // pp) if sparse else [1])
        if tp <= NODE_GPUS and pp <= models.policy.architecture.num_layers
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
