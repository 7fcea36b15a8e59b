"""What a rollout source yields, and the one way from there to a training sample."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from swift_megatron.algorithms.advantages import Array, centre, total_rewards
from swift_megatron.rewards.reward_log import Reported
from swift_megatron.rollout.metrics import DROPPED, LOGGED, OFF_POLICY, episode_values
from swift_megatron.types import Completion, Floats, Fork, Image, RoutedExperts, Sample, Tokens, Transcript


@dataclass(frozen=True, eq=False)
class Episode:
    """Everything that followed one prompt.

    Attributes:
        tokens: [n] ids.
        policy_mask: [n] true on the tokens that the policy sampled and is trained on. The others are context.
        logprobs: [n] the sampler's, after temperature; any value on observations.
        weight_version: How many optimizer steps had been taken when it was sampled.
        rewards: [rewards] before weighting; NaN where one is missing.
        truncated: Whether the length limit ended it.
        reported: What the rewards logged about it.
        prompt: The first turn's context, if it is not the group's prompt.
        forks: Where history was rewritten.
        transcript: Its messages, if a tool, an environment or an agent took part.
        stats: Its counts of turns and tool calls, and the seconds that it waited.
        failure: Why it was dropped from its group.
        versions: With updates in flight, the weight version of each sampled token. `weight_version` is the oldest.
        routed_experts: The sampler's, in the rows of a `Routing`.
        author: Who wrote the trained tokens. Only distillation has others than the policy.
        weights: [n] a dataset's loss weights, in place of 1 on every trained token.
        images: Those that came during the episode, beside its row's.
    """

    tokens: Tokens
    policy_mask: NDArray[np.bool_]
    logprobs: Floats
    weight_version: int
    rewards: Array
    truncated: bool = False
    reported: Reported | None = None
    prompt: Tokens | None = None
    forks: tuple[Fork, ...] = ()
    transcript: Transcript | None = None
    stats: Mapping[str, float] = field(default_factory=dict)
    failure: str | None = None
    versions: NDArray[np.int32] | None = field(default=None, kw_only=True)
    routed_experts: RoutedExperts | None = field(default=None, kw_only=True)
    author: Literal["policy", "dataset", "teacher"] = field(default="policy", kw_only=True)
    weights: Floats | None = field(default=None, kw_only=True)
    images: tuple[Image, ...] = field(default=(), kw_only=True)

    @classmethod
    def dropped(cls, prompt: Sample, weight_version: int, rewards: Array, failure: str) -> "Episode":
        """It keeps its place, so that a rollout keeps its shape, with one token that is never trained on."""
        token = np.maximum(prompt.prompt[:1], 0)  # Not a part of an image.
        return cls(
            token, np.zeros(1, bool), np.zeros(1, np.float32), weight_version, rewards, prompt=token, failure=failure
        )

    def as_sample(self, row: Sample, completion: Completion) -> Sample:
        """`completion` holds its tokens."""
        prompt = row.prompt if self.prompt is None else self.prompt
        images = row.images
        if self.prompt is not None:
            # An environment may replace the row's prompt, and no turn may follow its last observation.
            images = tuple(
                each for each in (*images, *self.images) if each.ids[0] in prompt or each.ids[0] in self.tokens
            )
        return Sample(row.row, prompt, (completion,), images=images)


@dataclass(frozen=True)
class Group:
    """The episodes of one prompt."""

    prompt: Sample
    episodes: Sequence[Episode]
    reward_weights: Sequence[float]

    @property
    def rewards(self) -> Array:
        """[episodes, rewards]."""
        return np.stack([episode.rewards for episode in self.episodes])

    @functools.cached_property
    def totals(self) -> Array:
        """[episodes] weighted sums of the rewards."""
        return total_rewards(self.rewards, np.array(self.reward_weights))

    @functools.cached_property
    def std(self) -> float:
        """Of the totals; a lone episode has none, whether or not others were dropped."""
        sound = sum(not episode.failure for episode in self.episodes)
        return centre(self.totals, axis=None)[1].item() if sound > 1 and self.reward_weights else math.nan


def training_sample(
    group: Group, index: int, reward_names: Sequence[str], step: int, columns: Sequence[str] = ()
) -> Sample:
    """One episode, for the policy after `step` steps. Observations get the weight 0, which no loss or count sees."""
    episode = group.episodes[index]
    values = {f"rewards/{name}": float(value) for name, value in zip(reward_names, episode.rewards, strict=True)}
    values |= {"reward": float(group.totals[index]), "group_std": group.std, "truncated": float(episode.truncated)}
    values["staleness"] = step - episode.weight_version
    if episode.failure:
        values[DROPPED] = 1.0
    if episode.author != "policy":
        values[OFF_POLICY] = 1.0
    if episode.transcript:
        values |= episode_values(episode.transcript, episode.stats)
    if episode.reported:
        values |= {LOGGED + name: value for name, value in episode.reported.metrics.items()}
    weights = episode.policy_mask.astype(np.float32) if episode.weights is None else episode.weights
    completion = Completion(episode.tokens, weights, {"sampled": episode.logprobs}, values, episode.forks)
    row = group.prompt
    kept = {name: row.columns[name] for name in columns if name in row.columns}
    return replace(episode.as_sample(row, completion), columns=kept)
