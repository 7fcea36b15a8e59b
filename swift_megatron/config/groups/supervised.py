"""Flags for `megatron sft` and `megatron pt`."""

from swift_megatron.config.fields import FlagGroup, flag
from swift_megatron.config.tasks import SUPERVISED


class SupervisedFlags(FlagGroup):
    title = "Supervised losses"

    enable_dft_loss: bool = flag(
        False, "Dynamic fine-tuning: weight each token's loss by its probability.", tasks=SUPERVISED
    )
    enable_channel_loss: bool = flag(
        False, "Also log the loss of each value of the rows' channel column, as loss_NAME.", tasks=SUPERVISED
    )
