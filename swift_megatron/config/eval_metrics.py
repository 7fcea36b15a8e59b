"""The metrics that an evaluation can have, for the tasks where that is known before any model loads."""

from collections.abc import Sequence

from swift_megatron.config.wording import did_you_mean

_REWARDS = ("rewards/chosen", "rewards/rejected", "rewards/margins")
_LOGPS = ("logps/chosen", "logps/rejected")
_PAIRS = ("loss", *_REWARDS, "rewards/accuracies", *_LOGPS, "nll_loss")

EVAL_METRICS: dict[str, tuple[str, ...]] = {
    "pt": ("loss",),
    "sft": ("loss",),
    "dpo": _PAIRS,
    "simpo": _PAIRS,
    "cpo": _PAIRS,
    "orpo": _PAIRS,
    "kto": ("loss", *_REWARDS, *_LOGPS, "kl"),
    "rm": ("loss", *_REWARDS, "rewards/accuracies", "center_rewards_loss"),
}


def unknown_metric_message(given: str, known: Sequence[str]) -> str:
    nearest = did_you_mean(given.removeprefix("eval_"), known)
    return f"--metric_for_best_model {given} is not evaluated.{nearest} Choose from {', '.join(known)}."
