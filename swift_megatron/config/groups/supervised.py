"""Flags for `megatron sft` and `megatron pt`."""

from typing import Literal

from swift_megatron.config.fields import FlagGroup, derived, flag
from swift_megatron.config.tasks import SUPERVISED


class SupervisedFlags(FlagGroup):
    title = "Supervised losses"

    enable_dft_loss: bool = flag(
        False, "Dynamic fine-tuning: weight each token's loss by its probability.", tasks=SUPERVISED
    )
    enable_channel_loss: bool = flag(
        False, "Also log the loss of each value of the rows' channel column, as loss_NAME.", tasks=SUPERVISED
    )


class ClassificationFlags(FlagGroup):
    title = "Sequence classification"

    num_labels: int | None = flag(
        None, "Classes, or values of a regression; unset means those of the model's head.", tasks=("sft",), ge=1
    )
    task_type: Literal["causal_lm", "seq_cls"] = derived(
        lambda c: "seq_cls" if c["num_labels"] else "causal_lm",
        "causal_lm; seq_cls with --num_labels",
        "Train a language model, or a classifier of whole rows.",
        tasks=("sft",),
    )
    problem_type: Literal["regression", "single_label_classification", "multi_label_classification"] | None = flag(
        None,
        "The classifier's loss; unset means the model's own, or else regression for one label and single-label for "
        "more.",
        tasks=("sft",),
    )
