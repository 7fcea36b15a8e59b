"""Prints the scripted episode: its mask, its forks, what went wrong and what sharing saves."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from rich.table import Column, Table
from rich.text import Text

from swift_megatron.check.display import Display
from swift_megatron.check.rehearsal import Rehearsal
from swift_megatron.check.script import Asked
from swift_megatron.data.formats.turns import REASONING_KEYS
from swift_megatron.envs.runner import Played
from swift_megatron.envs.session import Generation
from swift_megatron.reporting.terminal import literal
from swift_megatron.types import Completion, Tokens, common_prefix_length

_FORK_TOKENS = 24
_SHOWN_ERROR = 300


class EpisodeDisplay(Display):
    def announce(self, seconds: float) -> None:
        self._section(
            "Scripted episode of the first row (trained tokens are in <<...>>)",
            "A script speaks for the model. Your tools, environment or agent and your rewards are really called.",
            f"A call may take {seconds:g} s here at most (--call_timeout). --no_episode leaves the episode out.",
        )

    def episode(self, rehearsal: Rehearsal) -> None:
        lines: list[str] = []
        if played := rehearsal.played:
            self._indented(self._turns(played.session.generations, rehearsal.asked))
            lines += self._outcome(rehearsal, played)
        self._section("Outcome", *lines, *(f"Warning: {problem}" for problem in rehearsal.problems))

    def _turns(self, turns: Sequence[Generation], asked: Sequence[Asked]) -> Table:
        table = Table.grid(Column(style="cyan", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
        sequence = np.zeros(0, np.int32)
        for at, turn in enumerate(turns):
            context = turn.prompt.tokens
            kept = common_prefix_length(sequence, context)
            if kept < len(sequence):
                cause = _fork_cause(asked[at - 1], turns[at - 1], asked[at])
                before = self._text(sequence[kept : kept + _FORK_TOKENS])
                place = f"Turn {at + 1} keeps {kept:,} of the {len(sequence):,} tokens so far, because {cause}."
                table.add_row("fork", literal(f"{place} Before, they went on: {before!r}", "yellow"))
            if kept < len(context):
                table.add_row("context" if at else "prompt", literal(self._decoded(context[kept:])))
            table.add_row(f"turn {at + 1}", Text().join(self._marked(turn.output.tokens, turn.trained)))
            sequence = np.concatenate([context, turn.output.tokens])
        return table

    def _outcome(self, rehearsal: Rehearsal, played: Played) -> Iterator[str]:
        session, turns = played.session, played.session.generations
        yield f"{len(turns)} turn(s), {session.tool_calls} tool call(s), {session.tool_failures} failed"
        for number, turn in enumerate(turns, 1):
            if turn.reply.parse_error:
                yield f"Warning: turn {number} could not be parsed: {turn.reply.parse_error}"
            if turn.output.truncated:
                yield f"Warning: turn {number} was cut off at its limit of {len(turn.output.tokens):,} tokens."
        if session.limit == "--max_turns" and len(turns) == rehearsal.most_turns:
            yield f"The script stopped after {len(turns)} turns. In training the episode would go on."
        elif session.limit:
            yield f"The episode ended at {session.limit}."
        if played.outcome is None or (trajectory := played.trajectory) is None:
            yield f"Warning: the episode failed, and training would drop it: {played.failure}"
            return
        for message in played.outcome.messages[played.outcome.prompt_length :] if session.tool_failures else ():
            if message.get("role") == "tool" and "error" in (text := str(message.get("content")))[:_SHOWN_ERROR]:
                yield f"Warning: the tool {message.get('name', '')} gave {text[:_SHOWN_ERROR]}"
        values = (f"{name} {_reward(value)}" for name, value in rehearsal.rewards)
        yield f"Rewards: {', '.join([*values, *(f'{name} (not run)' for name in self.config.reward_model)]) or 'none'}"
        completion = Completion(trajectory.tokens, trajectory.trained.astype(np.float32), forks=trajectory.forks)
        sequences = [tokens for tokens, _ in completion.sequences(trajectory.prompt)]
        apart, shared, count = sum(map(len, sequences)), tree_size(sequences), self.config.num_generations
        yield f"{int(trajectory.trained.sum()):,} trained tokens in {len(sequences)} sequence(s)"
        yield f"Tokens of this episode: {apart:,} without sharing, {shared:,} with it"
        if count > 1:
            group = count * shared - (count - 1) * len(trajectory.prompt)
            yield f"Tokens of a group of {count} like it: {count * apart:,} without sharing, {group:,} with it"
        if not self.config.share_prompts:
            yield "Sharing is off in this run."


def tree_size(sequences: Sequence[Tokens]) -> int:
    """The nodes of their prefix tree. In sorted order, each shares the most with the one before it."""
    ordered = sorted(sequences, key=np.ndarray.tolist)
    return sum(map(len, ordered)) - sum(itertools.starmap(common_prefix_length, itertools.pairwise(ordered)))


def _fork_cause(before: Asked, turn: Generation, after: Asked) -> str:
    if list(before.tools) != list(after.tools):
        return "the plugin changed the tools"
    # A last assistant message is the one that the turn continued.
    history = before.messages[: len(before.messages) - (before.messages[-1].get("role") == "assistant")]
    for number, (old, new) in enumerate(itertools.zip_longest(history, after.messages[: len(history)]), 1):
        if old != new:
            return f"the plugin changed or removed message {number}"
    kept, said = next(iter(after.messages[len(history) :]), {}), turn.reply.message
    if kept.get("role") != "assistant":
        return "the plugin left out the model's last turn"
    content = str(kept.get("content") or "").strip()
    if content != turn.reply.text.strip():
        if content != str(said.get("content") or "").strip():
            return "the plugin changed the model's last turn"
        if any(map(said.get, REASONING_KEYS)) and not any(map(kept.get, REASONING_KEYS)):
            return "the plugin did not send back the reasoning of the model's last turn"
    return "the chat template rewrites earlier turns"


def _reward(value: float | None) -> str:
    return "none" if value is None or math.isnan(value) else f"{value:g}"
