"""What GRPO, PPO and GKD log about their completions and rewards."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from swift_megatron.types import Transcript
from swift_megatron.utils.metrics import Metric, maximum, mean, minimum, total

# Marks what a reward gave to `log_metric`, until it is known that no other key has that name.
LOGGED = "logged/"
_ADDED_LATER = ("step", "iteration", "learning_rate", "mfu", "elapsed_time", "remaining_time", "train_speed(s/it)")
# Marks the sample that holds a dropped episode's place.
DROPPED = "dropped"
# Marks a sample whose answer the dataset or a teacher gave.
OFF_POLICY = "off_policy"
_CALLS, _FAILURES = "tools/call_frequency", "tools/failure_frequency"
_LIMITS = ("max_turns", "max_completion_length", "max_length")
_EPISODE_MEANS = ("num_turns", "tools/", "episodes/")


def episode_values(transcript: Transcript, stats: Mapping[str, float]) -> dict[str, float]:
    """A multi-turn episode's scalars, most of them under the key that their mean is logged with."""
    return {
        "sampled_length": sum(map(len, transcript.turns)),
        "num_turns": len(transcript.turns),
        _CALLS: stats["tool_calls"],
        _FAILURES: stats["tool_failures"],
        "episodes/forks": len(transcript.forked_turns),
        **{f"episodes/reached_{flag}": float(transcript.limit == f"--{flag}") for flag in _LIMITS},
    }


def with_failures_per_call(values: dict[str, float]) -> dict[str, float]:
    """A ratio of two means, which can be formed only after they are reduced. As in TRL, it is 0 without calls."""
    return values | {_FAILURES: values[_FAILURES] / values[_CALLS]} if values.get(_CALLS) else values


def completion_metrics(episodes: Sequence[Mapping[str, float]], reward_names: Sequence[str]) -> dict[str, Metric]:
    """From the scalars of a step's episodes. A missing reward is left out of every mean."""

    def column(name: str) -> tuple[Tensor, Tensor]:
        values = torch.tensor([each.get(name, math.nan) for each in episodes], dtype=torch.float64)
        return values, ~values.isnan()

    lengths = torch.tensor([each.get("sampled_length", each["length"]) for each in episodes])
    std, has_std = column("group_std")
    metrics = {
        "reward": mean(*column("reward")),
        "reward_std": mean(std, has_std),
        "frac_reward_zero_std": mean(std == 0, has_std),
        "completions/mean_length": mean(lengths),
        "completions/max_length": maximum(lengths),
        "completions/min_length": minimum(lengths),
        "completions/clipped_ratio": mean(*column("truncated")),
    }
    for name in (f"rewards/{reward}" for reward in reward_names):
        values, present = column(name)
        metrics[f"{name}/mean"], metrics[f"{name}/square"] = mean(values, present), mean(values.square(), present)
        metrics[f"{name}/count"] = total(present, present)
    for name in dict.fromkeys(name for each in episodes for name in each if name.startswith((LOGGED, *_EPISODE_MEANS))):
        metrics[name] = mean(*column(name))
    return metrics


def with_reward_stds(values: dict[str, float], reward_names: Sequence[str]) -> dict[str, float]:
    """Each reward's `std` over the whole log line, which can be formed only after its moments are reduced."""
    values = dict(values)
    for name in (f"rewards/{reward}" for reward in reward_names):
        if count := values.pop(f"{name}/count", 0):
            variance = values.pop(f"{name}/square") - values[f"{name}/mean"] ** 2
            if count > 1:
                values[f"{name}/std"] = math.sqrt(max(variance, 0.0) * count / (count - 1))
    return {_logged_name(key, values): value for key, value in values.items()}


def _logged_name(key: str, line: dict[str, float]) -> str:
    name = key.removeprefix(LOGGED)
    return key if name in line or name in _ADDED_LATER or name.startswith("eval_") else name
