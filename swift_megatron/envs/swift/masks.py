"""Carries a scheduler's loss masks over to the sampled tokens. A token that was not sampled never gets a loss."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.envs.swift.episode import SchedulerEpisode, SchedulerError, Turn
from swift_megatron.types import Tokens, common_prefix_length

Mask = NDArray[np.bool_]


def checked_mask(ids: Sequence[int], mask: Sequence[Any] | None) -> list[int]:
    if mask is None:
        return [1] * len(ids)
    if len(mask) != len(ids):
        raise SchedulerError(f"response_loss_mask has {len(mask)} entries, but response_token_ids has {len(ids)}")
    if any(value not in (0, 1) for value in mask):
        raise SchedulerError("response_loss_mask may hold only 0 and 1")
    return list(map(int, mask))


def carry_over(sampled: Sequence[Tokens], lists: Sequence[tuple[Sequence[int], Sequence[int]]]) -> list[Mask]:
    """For each turn's sampled ids, the mask that the (ids, mask) lists give them.

    A list may hold several turns, whole or cut short, among other tokens. What no list holds is masked. Lists are
    matched from the last, as in ms-swift, which decides between turns that sampled the same ids.
    """
    masks = [np.zeros(len(turn), bool) for turn in sampled]
    found = [0] * len(sampled)
    for given, mask in reversed(lists):
        ids, place = np.array(given, np.int32), 0
        while place < len(ids):
            matches = [
                (length, index)
                for index, turn in enumerate(sampled)
                if turn[0] == ids[place]
                and (length := common_prefix_length(turn, ids[place:])) > found[index]
                # A masked observation may begin like a turn by chance.
                and (mask[place] or not place or length >= max(2, len(turn) - 1))
            ]
            length, index = max(matches, default=(1, -1))
            if matches:
                found[index] = length
                masks[index][:length] = mask[place : place + length]
            place += length
    return masks


def train_on(episode: SchedulerEpisode, outputs: Sequence[Any]) -> None:
    """Train what the outputs of a scheduler's own `run` hold. A turn that it sampled and threw away gets no loss."""
    for turn in episode.turns:
        turn.generation.trained[:] = False
    for output in outputs:
        for turn, mask in _held_by(output, episode):
            turn.generation.trained |= mask


def train_last_message(turns: Sequence[Turn], but: Sequence[Turn] = ()) -> None:
    """`--loss_scale last_round`, which spares the turns that have a mask of their own."""
    for turn in turns:
        if turn.opener is not turns[-1].opener and turn not in but:
            turn.generation.trained[:] = False


def _held_by(output: Any, episode: SchedulerEpisode) -> Iterator[tuple[Turn, Mask | bool]]:
    last = next((turn for turn in episode.turns if turn.response.id == output.response.id), episode.turns[-1])
    turns = episode.turns[: episode.turns.index(last) + 1]
    lists, masks = list(map(episode.checked_ids, output.response_token_ids)), output.response_loss_mask
    if masks and len(masks) != len(lists):
        raise SchedulerError(f"response_loss_mask has {len(masks)} turns, but response_token_ids has {len(lists)}")
    if episode.last_round and not masks:
        turns, lists = [turn for turn in turns if turn.opener is last.opener], lists[-1:]
    if lists:
        # The response need not be the latest turn that the lists hold.
        turns += episode.turns[len(turns) :] if len(lists) > len(turns) else []
        pairs = [(ids, checked_mask(ids, masks[n] if masks else None)) for n, ids in enumerate(lists)]
        yield from zip(turns, carry_over([turn.generation.output.tokens for turn in turns], pairs), strict=True)
        return
    yield last, True
    said = [str(each.get("content")) for each in episode.readable(output.messages or ()) if each["role"] == "assistant"]
    for turn in turns:
        answer = turn.generation.reply.text.rpartition("</think>")[2].strip()
        if turn.opener is last.opener or any(
            text.rpartition("</think>")[2].strip().startswith(answer) for text in said[:-1]
        ):
            yield turn, True
