"""How much of each GPU a colocated engine gets."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.rollout.engines.interface import VLLM_HEADROOM
from swift_megatron.rollout.engines.vllm.together import on_cuda, on_every_rank

logger = logging.getLogger(__name__)

_GIB = 2**30
_FLAG = "--vllm_gpu_memory_utilization"


class TrainerMemory(Protocol):
    """The trainer's memory on this rank's GPU."""

    def offload(self, *, keep_policy: bool) -> None:
        """Free what the offload flags name. With `keep_policy`, the policy's weights can still be read."""

    def restore(self) -> None:
        """Bring back all that is offloaded."""

    def growth_bytes(self, *, while_training: bool) -> int:
        """About how much more than now it will hold: at the peak of a step, or else while the engine samples."""


class GpuMemory(NamedTuple):
    """Bytes on one rank when the engine is about to start. `growth` is what the trainer will take of `free`.

    `borrowed` is what a sync takes of the room that the engine's sleeping KV cache leaves.
    """

    free: int
    total: int
    growth: int
    borrowed: int = 0


def engine_share(config: TrainConfig, trainer: TrainerMemory, tensor_bytes: Sequence[int]) -> float:
    """vLLM's `gpu_memory_utilization`, the same on every rank, for tensors of these sizes. Collective."""
    if not on_cuda():
        return config.vllm_gpu_memory_utilization or 1 - VLLM_HEADROOM
    # A sync builds a whole tensor, which may be all of a layer's experts, while the engine still holds the last one.
    sync_bytes = sum(sorted(tensor_bytes)[-2:])
    gpus = on_every_rank("Measuring free memory", partial(_measure, trainer, sync_bytes, sleeps=config.sleep_level > 0))
    weight_bytes = sum(tensor_bytes) // config.vllm_tensor_parallel_size
    return choose_share(config, gpus, weight_bytes, report=dist.get_rank() == 0)


def choose_share(config: TrainConfig, gpus: Sequence[GpuMemory], weight_bytes: int, *, report: bool) -> float:
    """The fullest GPU decides, since vLLM gives all ranks one cache size.

    Args:
        weight_bytes: The engine's weights on each rank.
    """
    if share := config.vllm_gpu_memory_utilization:
        _check_fits(config, share, gpus, report=report)
        return share
    gpu = min(gpus, key=_spare_share)
    share = _round_down(_spare_share(gpu) - VLLM_HEADROOM)
    if share * gpu.total <= weight_bytes:
        raise ConfigError(
            f"--vllm_mode colocate has no room for the engine's {weight_bytes / _GIB:.1f} GiB of weights: "
            f"{_free(gpu)}, training may need {gpu.growth / _GIB:.1f} GiB more, and {VLLM_HEADROOM:.0%} of the GPU is "
            f"kept spare. {_ways_to_make_room(config)}, or choose a share yourself with {_FLAG}."
        )
    if weight_bytes + gpu.borrowed > gpu.free - gpu.growth:
        raise ConfigError(
            f"--vllm_mode colocate has no room for the {gpu.borrowed / _GIB:.1f} GiB that a sync holds beside the "
            f"engine's {weight_bytes / _GIB:.1f} GiB of weights: {_free(gpu)}. {_ways_to_make_room(config)}, or choose "
            f"a share yourself with {_FLAG}."
        )
    return share


def release_cached_memory() -> None:
    """vLLM allocates beside PyTorch's cache and cannot use what training left in it."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()


def _measure(trainer: TrainerMemory, sync_bytes: int, *, sleeps: bool) -> GpuMemory:
    release_cached_memory()
    free, total = torch.cuda.mem_get_info()
    lasting = trainer.growth_bytes(while_training=False)
    if sleeps:
        return GpuMemory(free, total, lasting, sync_bytes)
    # A sync falls between steps, and so has the room of their activations.
    return GpuMemory(free, total, max(trainer.growth_bytes(while_training=True), lasting + sync_bytes))


def _check_fits(config: TrainConfig, share: float, gpus: Sequence[GpuMemory], *, report: bool) -> None:
    """What is free is measured, so exceeding it is an error. The trainer's growth is only estimated."""
    gpu = min(gpus, key=lambda gpu: gpu.free / gpu.total)
    if share * gpu.total > gpu.free:
        raise ConfigError(
            f"{_FLAG} {share:g} asks for {share * gpu.total / _GIB:.1f} GiB, but {_free(gpu)}. "
            f"{_ways_to_make_room(config)}, or leave the flag out to take what is free."
        )
    gpu = min(gpus, key=_spare_share)
    if report and share > _spare_share(gpu):
        logger.warning(
            "%s %g leaves %.1f GiB, and training may need %.1f GiB more. Lower it if the run runs out of memory.",
            _FLAG,
            share,
            (gpu.free - share * gpu.total) / _GIB,
            gpu.growth / _GIB,
        )


def _spare_share(gpu: GpuMemory) -> float:
    return (gpu.free - gpu.growth) / gpu.total


def _round_down(share: float) -> float:
    # The inner rounding keeps an exact 0.3 from becoming 0.29.
    return math.floor(round(100 * share, 6)) / 100


def _free(gpu: GpuMemory) -> str:
    return f"the fullest GPU has {gpu.free / _GIB:.1f} of {gpu.total / _GIB:.1f} GiB free beside the trainer"


def _ways_to_make_room(config: TrainConfig) -> str:
    flags = {
        "--sleep_level 1": config.sleep_level,
        "--offload_optimizer true": config.offload_optimizer,
        "--offload_model true": config.offload_model,
    }
    missing = " ".join(flag for flag, given in flags.items() if not given)
    return f"Add {missing}" if missing else "Raise --vllm_tensor_parallel_size, free the GPU of other processes"
