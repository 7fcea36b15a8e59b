"""The losses that GRPO's `--loss_type` names, and the way to add one."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from torch import Tensor

from swift_megatron.algorithms.policy_gradient import LOG_RATIO_LIMIT, clip_metrics, discounted_future, importance_ratio
from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.config import TrainConfig
from swift_megatron.config.groups.objectives import add_policy_loss_type
from swift_megatron.errors import ConfigError
from swift_megatron.utils.metrics import Metric, mean

Reduction = Literal["token_mean", "sequence_mean", "max_length"]


@dataclass(frozen=True)
class PolicyLossInputs:
    """One micro-batch. Each tensor is [n] float64: a value for each token that the policy sampled.

    Attributes:
        logprobs: The policy's, at the sampling temperature. Only these and `ratio` carry a gradient.
        old_logprobs: The policy's before its first update on this rollout.
        config: The run's flags, a plugin's own included.
    """

    logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    config: TrainConfig
    _sequences: Sequences
    _kept: Tensor
    _metrics: dict[str, Metric] = field(default_factory=dict)

    @functools.cached_property
    def ratio(self) -> Tensor:
        """exp(logprobs - old_logprobs), at the run's `--importance_sampling_level`."""
        level = self.config.importance_sampling_level
        return importance_ratio(self.logprobs, self.old_logprobs, self._sequences, level)


PolicyLoss = Callable[[PolicyLossInputs], Tensor]
POLICY_LOSSES: dict[str, tuple[PolicyLoss, Reduction]] = {}
_BUILT_IN: set[str] = set()


def register_policy_loss(name: str, fn: PolicyLoss, *, reduction: Reduction = "token_mean") -> None:
    """Make GRPO's `--loss_type <name>` minimise `fn`. The KL term, filters and rollout correction still apply.

    Args:
        fn: Takes a `PolicyLossInputs` and returns a loss for each of its tokens.
        reduction: Over the whole step: "token_mean"; "sequence_mean", the mean of each completion's token mean; or
            "max_length", the sum divided by completions x the most tokens that one may sample.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or not callable(fn):
        raise ConfigError(f"register_policy_loss takes a one-word name and then a function, but got {name!r}, {fn!r}.")
    if name in _BUILT_IN:
        raise ConfigError(f"--loss_type {name} is built in. Give register_policy_loss another name.")
    if reduction not in get_args(Reduction):
        raise ConfigError(f"The reduction of --loss_type {name} is {reduction!r}. Choose from {get_args(Reduction)}.")
    POLICY_LOSSES[name] = fn, reduction
    add_policy_loss_type(name)


def token_losses(fn: PolicyLoss, inputs: PolicyLossInputs, name: str) -> tuple[Tensor, dict[str, Metric]]:
    """Call `fn` and check what it returns. Filler has no tokens, and a user's function need not expect that."""
    if not len(inputs.logprobs):
        return inputs.logprobs, {}
    losses, shape = fn(inputs), list(inputs.logprobs.shape)
    if not isinstance(losses, Tensor) or list(losses.shape) != shape:
        got = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
        raise ConfigError(
            f"{name} returned {got}, but must return one loss for each token: a tensor of the shape of "
            f"inputs.logprobs, {shape}. Leave the mean to the trainer."
        )
    if inputs.logprobs.requires_grad and not losses.requires_grad:
        raise ConfigError(f"{name} returned losses with no gradient. Compute them from inputs.logprobs, in torch.")
    if (level := inputs.config.importance_sampling_level) != "token" and "ratio" not in vars(inputs):
        raise ConfigError(
            f"--importance_sampling_level {level} changes inputs.ratio, which {name} does not read. "
            "Use inputs.ratio in it, or drop the flag."
        )
    return losses, inputs._metrics


def clipped_loss(inputs: PolicyLossInputs) -> Tensor:
    """PPO's surrogate (Schulman et al., 2017). `--delta` also bounds the ratio where the advantage is negative."""
    ratio, advantages, config = inputs.ratio, inputs.advantages, inputs.config
    low, high = 1 - config.epsilon, 1 + config.epsilon_high
    inputs._metrics.update(clip_metrics(ratio, advantages, inputs._kept, inputs._sequences, low=low, high=high))
    free = ratio if config.delta is None else ratio.clamp(max=config.delta)
    return -torch.minimum(free * advantages, ratio.clamp(low, high) * advantages)


def cispo_loss(inputs: PolicyLossInputs) -> Tensor:
    ratio, advantages, cap = inputs.ratio.detach(), inputs.advantages, inputs.config.epsilon_high
    inputs._metrics["cispo_clip_ratio"] = mean((ratio > cap) & (advantages > 0), inputs._kept)
    return -ratio.clamp(max=cap) * advantages * inputs.logprobs


def sapo_loss(inputs: PolicyLossInputs) -> Tensor:
    ratio, advantages, config = inputs.ratio, inputs.advantages, inputs.config
    tau = torch.full_like(ratio, config.tau_neg).masked_fill_(advantages > 0, config.tau_pos)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))


def fipo_loss(inputs: PolicyLossInputs) -> Tensor:
    """The clipped loss, weighted by how much likelier the rest of the completion has become (arXiv:2603.19835)."""
    config, ratio = inputs.config, inputs.ratio.detach()
    shift = (inputs.logprobs - inputs.old_logprobs).detach()
    if config.delta is not None:
        shift = shift.masked_fill(ratio > config.delta, 0)
    future = discounted_future(shift, inputs._sequences, 0.5 ** (1 / config.fipo_decay_rate))
    weights = future.clamp(max=LOG_RATIO_LIMIT).exp()
    if bound := config.fipo_clip_range:
        weights = weights.clamp(1 if config.fipo_clip_high_only else 1 - bound, 1 + bound)
    unsafe = (inputs.advantages < 0) & (ratio > (config.fipo_safety_threshold or math.inf))
    weights = torch.where(unsafe, weights.clamp(0.8, 1), weights)
    logged = {"future_kl_mean": future, "influence_weight_mean": weights, "safety_keep_ratio": ~unsafe}
    inputs._metrics.update({f"fipo/{key}": mean(values, inputs._kept) for key, values in logged.items()})
    return weights * clipped_loss(inputs)


def real_loss(inputs: PolicyLossInputs) -> Tensor:
    """Only the gradient: the trainer has put that of the group's loss in the advantages' place, and adds the value."""
    return -inputs.advantages * (inputs.logprobs - inputs.logprobs.detach())


register_policy_loss("grpo", clipped_loss, reduction="sequence_mean")
register_policy_loss("bnpo", clipped_loss)
register_policy_loss("dr_grpo", clipped_loss, reduction="max_length")
register_policy_loss("dapo", clipped_loss)
register_policy_loss("cispo", cispo_loss)
register_policy_loss("sapo", sapo_loss, reduction="sequence_mean")
register_policy_loss("fipo", fipo_loss)
register_policy_loss("real", real_loss)
_BUILT_IN.update(POLICY_LOSSES)
