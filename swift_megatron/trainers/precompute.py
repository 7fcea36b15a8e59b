"""`--precompute_ref_log_probs`: the reference scores a run's data once, and is freed."""

import gc
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist
from rich.console import Console
from rich.progress import track

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.reference_cache import ReferenceCache
from swift_megatron.errors import RunError
from swift_megatron.models.source import ModelSource
from swift_megatron.parallel.collectives import from_main_rank, gather_objects
from swift_megatron.reporting.startup import waiting_for

if TYPE_CHECKING:
    from swift_megatron.trainers.rlhf import MegatronRLHFTrainer


def precompute_reference(trainer: "MegatronRLHFTrainer", source: ModelSource) -> ReferenceCache:
    config = trainer.config
    precision = (
        f"{trainer.setup.dtype} {config.lora_dtype} {config.fp8_format and config.fp8_recipe} {config.fp8_format}"
    )
    cache = ReferenceCache(_steps_to_score(trainer), from_main_rank(source.fingerprint), precision)
    if not all(gather_objects(complete := cache.is_complete())):
        if not complete and cache.path.exists():
            trainer.warnings.append(f"{cache.path} was damaged, so the reference scored the data again.")
        waiting_for("Scoring the data with the reference")
        trainer.reference = trainer.load_model(source)
        _fill(trainer, cache)
        if not cache.is_complete():
            raise RunError(f"{cache.path} cannot be read back. Set SWIFT_MEGATRON_CACHE to another folder.")
        trainer.reference = None
        # Hooks tie the modules into cycles, which would keep their weights until some later collection.
        gc.collect()
        # The time and work belong to no training step.
        trainer.stopwatch.take()
        trainer.pipeline.take_flops()
    return cache


def _steps_to_score(trainer: "MegatronRLHFTrainer") -> Iterator[StepBatch]:
    """Those of the whole run, wherever it resumes, so that a resumed run finds the same cache."""
    position = trainer.stream.position
    trainer.stream.seek(0)
    for _ in range(trainer.total_steps):
        yield trainer.reference_batch(trainer.next_step_batch())
    trainer.stream.seek(position)
    if step_batch := trainer.evaluation_batch():
        yield trainer.reference_batch(step_batch)


def _fill(trainer: "MegatronRLHFTrainer", cache: ReferenceCache) -> None:
    console = Console(stderr=True)
    steps = track(
        _steps_to_score(trainer),
        "Scoring with the reference",
        total=trainer.total_steps,
        console=console,
        transient=True,
        disable=not (trainer.topology.is_main and console.is_terminal),
    )
    scored = map(trainer.with_reference, cache.unscored(steps))
    # Nodes need not share a disk, so each writes its own copy.
    if int(os.environ.get("LOCAL_RANK", dist.get_rank())) == 0:
        cache.write(scored, "reference")
    for _ in scored:
        pass
    dist.barrier()
