"""One rank's whole run: check, meet the other ranks, load, train."""

import contextlib
import os
import warnings
from collections.abc import Sequence

import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.engine.checkpoint.run_folder import RunFolder
from swift_megatron.parallel.collectives import from_main_rank
from swift_megatron.reporting.run_log import check_dashboards
from swift_megatron.rewards.plugins import load_plugins
from swift_megatron.trainers.registry import find_task
from swift_megatron.trainers.setup import Setup


def run_training(config: TrainConfig, notes: Sequence[str] = ()) -> None:
    # Megatron warns on import about each optional kernel library that is absent.
    warnings.filterwarnings("ignore", module=r"megatron\.")
    load_plugins(config.external_plugins)
    check_dashboards(config)
    run_folder = RunFolder.choose(config, None)
    started_here = not dist.is_initialized()
    setup = Setup.prepare(config, int(os.environ.get("WORLD_SIZE", 1)) if started_here else dist.get_world_size())

    # Megatron takes seconds to import, which a mistake in the flags or the data should not wait for.
    from swift_megatron.parallel.topology import join_ranks
    from swift_megatron.trainers.loop import TrainingLoop

    trainer = find_task(config.task).trainer_class()(setup)
    topology = join_ranks(setup.layout, config.ddp_timeout)
    with contextlib.ExitStack() as stack:
        folder, remarks = from_main_rank(lambda: stack.enter_context(run_folder.claim(0)))
        trainer.load(topology, folder)
        with contextlib.closing(trainer):
            TrainingLoop(trainer, [*notes, *remarks]).run()
    if started_here:
        dist.destroy_process_group()
