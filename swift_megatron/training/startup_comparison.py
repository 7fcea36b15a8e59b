"""Before any weight loads, a small copy of each doubtful model must equal transformers in the run's own layout.

A registered family is doubtful because it is a user's claim, and transformers' layers are wherever ranks split them.
"""

import contextlib
import dataclasses
import gc
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ModelError, UserError
from swift_megatron.models.families import REGISTERED
from swift_megatron.models.shrunken import CannotShrink, count_parameters, shrunken_config
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.topology import Topology
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.tasks.setup import teacher_layout
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.small_copy import SmallCopy
from swift_megatron.utils.quiet import quiet_transformers

# Rounding can send a token to another expert, which fails a correct model for one seed. A fault fails every seed.
_SEEDS = (1, 2, 3)


def compare_models(trainer: BaseMegatronTrainer, topology: Topology) -> list[str]:
    """Collective. Refuses a model that differs, and returns a warning for each that transformers cannot run."""
    warnings = []
    doubtful = [source for source in _sources(trainer) if _is_doubtful(source, topology.layout)]
    for source in {each.architecture.hf_config.to_json_string(): each for each in reversed(doubtful)}.values():
        waiting_for(f"Comparing a small copy of {source.name} with transformers")
        layout = topology.layout
        if source is getattr(trainer, "teacher_source", None):
            layout = teacher_layout(source, trainer.setup.source, layout)
        try:
            with _undisturbed(topology.device):
                fault = _fault(source, trainer.config, dataclasses.replace(topology, layout=layout))
        except CannotShrink as error:
            if not is_registered(source):
                raise ModelError(f"{source.name} cannot be split over ranks, since {error}. {_UNSPLIT}") from error
            warnings.append(f"Nothing shows that the family of {source.name} computes what it should: {error}.")
            continue
        if fault:
            raise ModelError(_refusal(source, topology.layout, fault))
        if source.architecture.vision:
            warnings.append(f"The family of {source.name} was compared on text. `megatron verify` compares images too.")
    return warnings


def _is_doubtful(source: ModelSource, layout: Layout) -> bool:
    return is_registered(source) or (source.architecture.hosting is not None and layout.world > layout.dp)


def is_registered(source: ModelSource) -> bool:
    return source.architecture.hosting is None and source.architecture.hf_config.model_type in REGISTERED


def _sources(trainer: Any) -> list[ModelSource]:
    """The policy, the reference, the critic, the teacher and the reward models."""
    generation = getattr(trainer, "generation", None)
    rewards = getattr(generation.source if generation else getattr(trainer, "rollouts", None), "reward_models", ())
    companions = [getattr(trainer, name, None) for name in ("reference_source", "critic_source", "teacher_source")]
    return [trainer.setup.source, *filter(None, companions), *(each.source for each in rewards)]


@contextlib.contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """The run keeps its random state and its logs, and compiles no kernel for the copy's shapes."""
    eager = torch.compiler.set_stance("force_eager") if device.type == "cuda" else contextlib.nullcontext()
    # Each step seeds the device's generators anew.
    with torch.random.fork_rng(devices=[]), quiet_transformers(), eager:
        yield
    # Hooks tie the copy into cycles, which would hold its memory.
    gc.collect()


def _fault(source: ModelSource, config: TrainConfig, topology: Topology) -> str | None:
    hf_config, layout = _small_config(source, topology.layout)
    topology = dataclasses.replace(topology, layout=layout)
    for seed in _SEEDS:
        with tempfile.TemporaryDirectory(prefix="swift-megatron-copy-") as folder:
            try:
                small = SmallCopy(hf_config, config, topology, Path(folder), seed, hosted=not is_registered(source))
            except CannotShrink:
                raise
            except UserError as error:
                raise CannotShrink(f"its small copy is refused ({str(error).partition('. ')[0]})") from error
            if is_registered(source) and not is_registered(small.source):
                raise CannotShrink("the family does not take its small copy")
            if (fault := small.compare().fault(small.slack)) is None:
                return None
    return fault


def _small_config(source: ModelSource, layout: Layout) -> tuple[Any, Layout]:
    """In a pipeline the copy keeps every layer if it can, so that it is cut where the model is."""
    layout, architecture = dataclasses.replace(layout, fp8_rows=1), source.architecture
    whole = getattr(architecture, "model_config", architecture.hf_config)

    def with_layers(layers: int) -> Any:
        heads = math.lcm(layout.tp * layout.cp, layout.etp)
        small = shrunken_config(whole, multiple=heads, expert_multiple=layout.ep, layers=layers)
        # A scalar head is ours in any family, so a reward model is compared as a language model.
        small.architectures = None
        count_parameters(small)
        return small

    with contextlib.suppress(CannotShrink):
        if layout.pp > 1:
            return with_layers(architecture.num_layers), layout
    even = dataclasses.replace(layout, first_stage_layers=None, last_stage_layers=None)
    return with_layers(max(4, layout.pp * layout.vpp)), even


_UNSPLIT = "Use data parallelism alone, with --tuner_type lora if the model does not fit."


def _refusal(source: ModelSource, layout: Layout, fault: str) -> str:
    from transformers import LlamaConfig

    hf_config = source.architecture.hf_config
    start = f"{source.name} would train wrongly"
    if not is_registered(source):
        remedy = "Use --tensor_model_parallel_size 1, and more stages instead." if layout.tp > 1 else _UNSPLIT
        return f"{start} in the layout {layout}: on a small copy of this {hf_config.model_type}, {fault}. {remedy}"
    foreign = sorted(hf_config.to_dict().keys() - LlamaConfig().to_dict().keys())
    hint = f" The cause may be among its config's keys that Llama lacks: {', '.join(foreign)}." if foreign else ""
    return (
        f"{start} as the family that register_model_family gave {hf_config.model_type!r}: on a small copy, {fault}."
        f"{hint} Remove that call, and the model runs by a built-in family or by transformers' own layers."
    )
