"""The rows of `completions.jsonl` and `eval_completions.jsonl`."""

import functools
import os
from collections.abc import Sequence
from itertools import groupby, repeat
from typing import Any

import numpy as np

from swift_megatron.data.images.processor import image_processor_of
from swift_megatron.errors import DataError
from swift_megatron.reporting.html.samples import shown_rows, spread
from swift_megatron.reporting.thumbnails import MAX_THUMBNAILS, thumbnail
from swift_megatron.rollout.episodes import Group
from swift_megatron.types import Image, Sample, Transcript

# The built-in rewards' column, then those that scripts for TRL and verl commonly use.
_GOLD_COLUMNS = ("solution", "answer", "ground_truth")
_PICTURED_PROMPTS = 24


def completion_rows(
    groups: Sequence[Group], advantages: Sequence[float] | None, reward_names: Sequence[str], tokenizer: Any
) -> list[dict[str, Any]]:
    """A row for each of `advantages`, or in an evaluation, which has none, for each episode.

    Those that a report will show hold thumbnails of their images.
    """
    places = [(group, index) for group in groups for index in range(len(group.episodes))]
    rows, images = [], {}
    for (group, index), advantage in zip(places, repeat(None) if advantages is None else advantages, strict=False):
        rows.append(row := completion_row(group, index, advantage, reward_names, tokenizer))
        if own := list(dict.fromkeys([*group.prompt.images, *group.episodes[index].images])):
            row["images"], images[id(row)] = [image.name for image in own], own

    @functools.cache
    def small(image: Image) -> str | None:
        processor = image_processor_of(tokenizer)
        try:
            return thumbnail(processor.picture(image)) if processor else None
        except DataError:  # A file that has gone stops the run only once the tower needs it.
            return None

    # Which prompts of an evaluation are shown depends on later ones, so the report chooses among these.
    firsts = [row for row, (_, index) in zip(rows, places, strict=False) if not index and "images" in row]
    for row in spread(firsts, _PICTURED_PROMPTS) if advantages is None else shown_rows(rows):
        if "images" in row:
            row["thumbnails"] = list(map(small, images[id(row)][:MAX_THUMBNAILS]))
    return rows


def completion_row(
    group: Group, index: int, advantage: float | None, reward_names: Sequence[str], tokenizer: Any
) -> dict[str, Any]:
    """`completion` is the text that was sampled. An episode of several turns also has its whole conversation."""
    episode = group.episodes[index]
    transcript = episode.transcript
    turns = transcript.turns if transcript else () if episode.failure else (episode.tokens,)
    row = {
        **_of_dataset_row(group.prompt),
        "prompt": group.prompt.columns.get("prompt", ""),
        "completion": "\n".join(tokenizer.decode(turn, skip_special_tokens=True) for turn in turns),
        "reward": float(group.totals[index]),
        "advantage": np.nan if episode.failure else advantage,
        "rewards": dict(zip(reward_names, episode.rewards.tolist(), strict=True)),
    }
    if not episode.failure:
        row["finish_reason"] = "length" if episode.truncated else "stop"
    if not reward_names:
        del row["reward"], row["rewards"]
    if advantage is None or (np.isnan(advantage) and not reward_names):
        del row["advantage"]
    if episode.author != "policy":
        row["author"] = episode.author
    if episode.versions is not None:
        row["weight_versions"] = [[version, len(list(run))] for version, run in groupby(episode.versions.tolist())]
    if transcript:
        row |= {**episode.stats, **_conversation(transcript)}
    return row | _present(extras=episode.reported and episode.reported.extras, failure=episode.failure)


def _of_dataset_row(prompt: Sample) -> dict[str, Any]:
    known: dict[str, Any] = {}
    if origin := prompt.origin:
        known["dataset"] = origin.dataset
        if origin.file not in (origin.dataset, os.path.normpath(os.path.expanduser(origin.dataset))):
            known["file"] = origin.file
        known["row"] = origin.line
    golds = (prompt.columns.get(name) for name in _GOLD_COLUMNS)
    if (gold := next((each for each in golds if each not in (None, "", [])), None)) is not None:
        known["gold"] = gold
    return known


def _conversation(transcript: Transcript) -> dict[str, Any]:
    return {
        "messages": transcript.messages,
        "prompt_length": transcript.prompt_length,
        "forks": list(transcript.forked_turns),
        **_present(infos=transcript.infos, limit=transcript.limit, parse_errors=list(transcript.parse_errors)),
    }


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
