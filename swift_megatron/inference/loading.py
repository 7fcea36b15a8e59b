"""Brings in a model that is only read: no optimizer, no gradient buffers and no reference."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch.distributed as dist

from swift_megatron.checkpoint.adapter_origin import AdapterOrigin
from swift_megatron.config import TrainConfig
from swift_megatron.parallel.same_command import command_of
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.tasks.setup import Setup
from swift_megatron.training.agreement import require_same_rows
from swift_megatron.utils.quiet import ignore_megatron_warnings

if TYPE_CHECKING:
    from swift_megatron.models.model import ShardedModel
    from swift_megatron.parallel.topology import Topology


def prepare(config: TrainConfig) -> Setup:
    ignore_megatron_warnings()
    waiting_for(f"Reading {', '.join([config.model, *config.adapters, *config.dataset, *config.val_dataset])}")
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if config.eval_iters < 0:
        # Nothing counts batches, so their size is not to rule out a number of ranks.
        config = config.model_copy(update={"global_batch_size": config.micro_batch_size * world})
    return Setup.prepare(config, world, trains=False)


@contextlib.contextmanager
def joined_ranks(setup: Setup) -> Iterator["Topology"]:
    # It takes seconds, which a mistake in the flags or the data should not wait for.
    waiting_for("Importing Megatron-Core")
    from swift_megatron.parallel.topology import join_ranks

    started_here = not dist.is_initialized()
    command = command_of(setup.config, None, [files.paths for files in setup.source.tensor_files()])
    topology = join_ranks(setup.layout, setup.config.ddp_timeout, command)
    require_same_rows(setup.data)
    yield topology
    if started_here:
        dist.destroy_process_group()


def load_frozen(setup: Setup, topology: "Topology") -> tuple["ShardedModel", list[str]]:
    """Collective. The main rank also gets a warning if an adapter was trained on another base."""
    from swift_megatron.models.model import ShardedModel

    waiting_for("Loading the weights")
    source = setup.source
    model = ShardedModel(source, setup.config, topology, setup.dtype, trainable=False)
    folder = source.adapter.folder if source.adapter else None
    origin = AdapterOrigin.read(folder) if folder and topology.is_main else None
    mismatch = origin.mismatch(source) if origin else None
    for files in source.tensor_files():
        files.require_unchanged()
    return model, [mismatch] if mismatch else []
