"""`--precompute_ref_log_probs`: the reference scores a run's data once, into the cache on disk."""

import os
from collections.abc import Callable, Iterable

import torch.distributed as dist
from rich.console import Console
from rich.progress import track

from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.reference_cache import ReferenceCache
from swift_megatron.errors import RunError


def fill_cache(
    cache: ReferenceCache, steps: Iterable[StepBatch], total_steps: int, score: Callable[[StepBatch], StepBatch]
) -> None:
    """Every rank calls this. `score` attaches the token values "reference"."""
    console = Console(stderr=True)
    hidden = dist.get_rank() != 0 or not console.is_terminal
    shown = track(steps, "Scoring with the reference", total_steps, console=console, transient=True, disable=hidden)
    scored = map(score, cache.unscored(shown))
    # Nodes need not share a disk, so each writes its own copy.
    if int(os.environ.get("LOCAL_RANK", dist.get_rank())) == 0:
        cache.write(scored, "reference")
    for _ in scored:
        pass
    dist.barrier()
    if not cache.is_complete():
        raise RunError(f"{cache.path} cannot be read back. Set SWIFT_MEGATRON_CACHE to another folder.")
