"""Starts a run from Python."""

from pathlib import Path

from swift_megatron.config import TrainConfig
from swift_megatron.config.peer_defaults import differing_defaults
from swift_megatron.errors import ConfigError
from swift_megatron.launch.cluster import become_rank, wants_torchrun


def train(config: TrainConfig) -> Path:
    """Train in this process, and return the folder with the run's logs and checkpoints.

    For several ranks, start the script with torchrun, so that each rank calls this with the same config.
    """
    if wants_torchrun():
        raise ConfigError(
            "NPROC_PER_NODE or NNODES is set, but train() starts no processes. "
            "Unset them, or run the script with `torchrun --nproc-per-node <n>`."
        )
    if config.print_config:
        raise ConfigError("print_config is a flag of the command line. Print the TrainConfig instead.")
    become_rank()
    from swift_megatron.training.run import run_training

    return run_training(config, differing_defaults(config))
