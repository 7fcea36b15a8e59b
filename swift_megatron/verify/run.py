"""One rank's part in a verification: all ranks run the requested layout, then rank 0 goes on alone."""

import dataclasses
import gc
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.config.train_config import with_plugins
from swift_megatron.parallel.layout import Layout
from swift_megatron.parallel.same_command import command_of
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.utils.quiet import ignore_megatron_warnings
from swift_megatron.verify.differences import TOLERANCES, Difference
from swift_megatron.verify.trial import TrialSetup, describe_changes
from swift_megatron.verify.verdict import SAMPLER, Verdict


def verify(
    config: TrainConfig, *, steps: int, layers: int | None, slack: float, say: Callable[[str], None]
) -> Verdict | None:
    """Rank 0 gets the verdict. `slack` multiplies the dtype's tolerances."""
    ignore_megatron_warnings()
    config = with_plugins(config)
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    with tempfile.TemporaryDirectory(prefix="swift-megatron-verify-") as folder:
        waiting_for(f"Reading {config.model} and tokenising the data")
        setup = TrialSetup.of(config, world, steps, layers, Path(folder))
        verdict = _compare(setup, command_of(config, None), slack, say)
    return verdict and dataclasses.replace(verdict, notes=describe_changes(config, layers) + verdict.notes)


def _compare(setup: TrialSetup, command: dict[str, str], slack: float, say: Callable[[str], None]) -> Verdict | None:
    waiting_for("Importing Megatron-Core")
    # Megatron takes seconds to import, which a mistake in the flags or the data should not wait for.
    from swift_megatron.parallel.topology import join_ranks
    from swift_megatron.verify.episodes import describe_episodes
    from swift_megatron.verify.recording import Recording
    from swift_megatron.verify.runs import OneRank, Replay, RequestedLayout, Transformers

    config, shape, recording = setup.config, setup.source.architecture, Recording(Path(setup.config.output_dir))
    requested = RequestedLayout(setup, recording)
    topology = join_ranks(setup.layout, config.ddp_timeout, command)
    is_main = topology.is_main
    if is_main:
        layers = f"{shape.num_layers} of {shape.num_layers + len(shape.cut_layers)} layers"
        say(f"Running {config.train_iters} step(s) of {config.task} on {config.model} ({layers}): {setup.layout}")
    requested.run(topology)
    requested.trainer.close()
    sources = requested.sources()
    del requested
    dist.barrier()
    dist.destroy_process_group()
    if not is_main:
        return None

    # The other ranks on this machine have left their cores free.
    torch.set_num_threads(torch.get_num_threads() * int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    topology = join_ranks(Layout(), config.ddp_timeout)
    usual = TOLERANCES[setup.dtype]
    tolerance = dataclasses.replace(usual, values=slack * usual.values, gradients=slack * usual.gradients)

    def replay(run: Replay) -> list[Difference]:
        say(f"Replaying them: {run.name}")
        # Hooks tie the previous run's models into cycles, which would hold their memory.
        gc.collect()
        run.run(topology)
        return run.differences

    differences = replay(OneRank(setup, recording, tolerance)) if setup.layout.world > 1 else []
    differences += replay(Transformers(setup, recording, tolerance, sources))
    dist.destroy_process_group()
    # Neither the sampler nor the trainer is exact, so each gets the limit for its own rounding.
    differences += [
        Difference(step + 1, "log-probs", SAMPLER, errors, 2 * tolerance.values)
        for step, errors in recording.sampler_errors.items()
        if errors
    ]
    if config.plays_episodes:
        recording.note(describe_episodes(recording.rollouts))
    learned = any(line.get("grad_norm") for line in recording.lines)
    return Verdict(str(setup.layout), setup.dtype_name, differences, learned, recording.notes)
