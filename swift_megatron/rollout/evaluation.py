"""What an evaluation logs about the completions that the policy has sampled."""

from collections.abc import Collection, Sequence

import torch

from swift_megatron.algorithms.pass_at_k import pass_at_k
from swift_megatron.rollout.episodes import Group, training_sample
from swift_megatron.rollout.metrics import completion_metrics, with_failures_per_call, with_reward_stds
from swift_megatron.utils.metrics import Metric, MetricWindow, mean, resolve


def pass_metrics(groups: Sequence[Group]) -> dict[str, Metric]:
    """`pass@1`, and `pass@k` for the size of a group, as means over the prompts."""
    metrics = {}
    for k in sorted({1, *(len(group.episodes) for group in groups)}):
        values = torch.tensor([pass_at_k(group.totals, k) for group in groups], dtype=torch.float64)
        metrics[f"pass@{k}"] = mean(values, ~values.isnan())
    return metrics


def generation_values(
    groups: Sequence[Group], reward_names: Sequence[str], taken: Collection[str] = ()
) -> dict[str, float]:
    """The keys of a log line, without `eval_`. What a reward logs gets none of the `taken` names."""
    episodes = [
        {**training_sample(group, index, reward_names, 0).completions[0].values, "length": int(each.policy_mask.sum())}
        for group in groups
        for index, each in enumerate(group.episodes)
        if not each.failure
    ]
    window = MetricWindow()
    window.add(completion_metrics(episodes, reward_names) | pass_metrics(groups))
    values = with_failures_per_call(resolve(window.state()))
    line = with_reward_stds(dict.fromkeys(taken, 0.0) | values, reward_names)
    return {key: value for key, value in line.items() if key in values or key not in taken}
