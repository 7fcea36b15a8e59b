"""The flags of a training run. Nothing here imports torch, so a mistake is reported at once."""

from swift_megatron.config.command_line.parsing import ParsedCommand, parse_train_args
from swift_megatron.config.train_config import TrainConfig

__all__ = ["ParsedCommand", "TrainConfig", "parse_train_args"]
