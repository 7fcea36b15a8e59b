"""The rows of `completions.jsonl`."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np

from swift_megatron.rollout.episodes import Group
from swift_megatron.types import Transcript


def completion_row(
    group: Group, index: int, advantage: float, reward_names: Sequence[str], tokenizer: Any
) -> dict[str, Any]:
    """`completion` is the text that was sampled. An episode of several turns also has its whole conversation."""
    episode = group.episodes[index]
    transcript = episode.transcript
    turns = transcript.turns if transcript else () if episode.failure else (episode.tokens,)
    row = {
        "prompt": group.prompt.columns.get("prompt", ""),
        "completion": "\n".join(tokenizer.decode(turn, skip_special_tokens=True) for turn in turns),
        "reward": float(group.totals[index]),
        "advantage": np.nan if episode.failure else advantage,
        "rewards": dict(zip(reward_names, episode.rewards.tolist(), strict=True)),
    }
    if not reward_names:
        del row["reward"], row["rewards"]
    if np.isnan(advantage) and not reward_names:
        del row["advantage"]
    if episode.author != "policy":
        row["author"] = episode.author
    if episode.versions is not None:
        row["weight_versions"] = [[version, len(list(run))] for version, run in groupby(episode.versions.tolist())]
    if transcript:
        row |= {**episode.stats, **_conversation(transcript)}
    return row | _present(extras=episode.reported and episode.reported.extras, failure=episode.failure)


def _conversation(transcript: Transcript) -> dict[str, Any]:
    return {
        "messages": transcript.messages,
        "prompt_length": transcript.prompt_length,
        "forks": list(transcript.forked_turns),
        **_present(infos=transcript.infos, limit=transcript.limit, parse_errors=list(transcript.parse_errors)),
    }


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
