"""Queued episodes as a checkpoint holds them. Nothing in it depends on the layout."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from swift_megatron.rewards.reward_log import Reported
from swift_megatron.rollout.episodes import Episode
from swift_megatron.rollout.routed_experts import experts_from_json
from swift_megatron.types import Fork, Image, Transcript

QUEUE_FORMAT = 1
_ARRAYS = {
    "tokens": np.int32,
    "policy_mask": np.bool_,
    "logprobs": np.float32,
    "rewards": np.float64,
    "prompt": np.int32,
    "versions": np.int32,
}
_PLAIN = ("weight_version", "truncated", "stats", "failure")
_PLAIN_OF_TRANSCRIPT = ("messages", "prompt_length", "infos", "limit")
_TUPLES_OF_TRANSCRIPT = ("forked_turns", "parse_errors")


def episode_to_json(episode: Episode, routed_experts: str | None = None) -> dict[str, Any]:
    stored = {name: getattr(episode, name) for name in _PLAIN}
    stored |= {name: array.tolist() for name in _ARRAYS if (array := getattr(episode, name)) is not None}
    stored["forks"] = [list(map(int, fork)) for fork in episode.forks]
    if routed_experts:
        stored["routed_experts"] = routed_experts
    if episode.reported:
        stored["reported"] = asdict(episode.reported)
    if transcript := episode.transcript:
        stored["transcript"] = {
            **{name: getattr(transcript, name) for name in (*_PLAIN_OF_TRANSCRIPT, *_TUPLES_OF_TRANSCRIPT)},
            "turns": [turn.tolist() for turn in transcript.turns],
        }
    return stored


def episode_from_json(stored: Mapping[str, Any], images: tuple[Image, ...] = ()) -> Episode:
    fields = {name: stored[name] for name in _PLAIN}
    fields |= {name: np.array(stored[name], dtype) for name, dtype in _ARRAYS.items() if name in stored}
    fields["routed_experts"] = experts_from_json(stored.get("routed_experts"))
    if "reported" in stored:
        fields["reported"] = Reported(**stored["reported"])
    if transcript := stored.get("transcript"):
        parts = {name: transcript[name] for name in _PLAIN_OF_TRANSCRIPT}
        parts |= {name: tuple(transcript[name]) for name in _TUPLES_OF_TRANSCRIPT}
        parts["images"] = images
        fields["transcript"] = Transcript(turns=tuple(np.array(ids, np.int32) for ids in transcript["turns"]), **parts)
    return Episode(forks=tuple(Fork(*fork) for fork in stored["forks"]), images=images, **fields)
