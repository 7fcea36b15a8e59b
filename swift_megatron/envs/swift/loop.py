"""The order in which a scheduler's hooks are called, unless it has a `run` of its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from swift_megatron.envs.swift.episode import EpisodeOver, SchedulerEpisode, SchedulerError, Turn
from swift_megatron.envs.swift.masks import carry_over, checked_mask, train_last_message
from swift_megatron.envs.swift.protocol import Messages, RolloutOutput
from swift_megatron.types import common_prefix_length


async def play_turns(scheduler: Any, request: Any, settings: Any) -> RolloutOutput:
    """Also sets which tokens of each turn are trained."""
    episode = SchedulerEpisode.current()
    # The base class of an installed ms-swift 3 lacks the async hooks.
    if start := getattr(scheduler, "on_trajectory_start", None):
        await episode.call(start, [request])
    on_turn_end, record = getattr(scheduler, "on_turn_end", None), _Record(episode)
    while True:
        try:
            turn = await episode.infer(request, settings)
        except EpisodeOver:
            if not record.ids:
                raise
            return record.output(episode.conversation)
        record.ids[turn] = turn.generation.output.tokens.tolist()
        _join(request.messages, turn.generation.reply.text)
        number = len(record.ids)
        arguments = request, turn.response.choices[0], number
        ended = (on_turn_end and await episode.call(on_turn_end, *arguments)) or {}
        if not isinstance(ended, Mapping):
            raise SchedulerError(f"on_turn_end must return a dict, not {type(ended).__name__}")
        record.read(ended, turn, request.messages)
        done = await episode.call(scheduler.check_finished, *arguments)
        if not ended.get("done") and number == episode.session.limits.max_turns:
            episode.session.limit = "--max_turns"
        if ended.get("done", done) or (scheduler.max_turns and number >= scheduler.max_turns):
            return record.output(request.messages)
        stepped = _step_result(await episode.call(scheduler.step, *arguments))
        request = stepped["infer_request"]
        record.read(stepped, turn, request.messages)


@dataclass
class _Record:
    """Attributes:
    ids: Each turn's tokens, as the scheduler left them.
    masked: The turns that it gave a mask.
    """

    episode: SchedulerEpisode
    ids: dict[Turn, list[int]] = field(default_factory=dict)
    masked: list[Turn] = field(default_factory=list)
    infos: dict[str, Any] = field(default_factory=dict)

    def read(self, result: Mapping[str, Any], turn: Turn, messages: Messages) -> None:
        """Take in what a hook returned, and bring the turn's message in line with it."""
        self.infos.update(result.get("rollout_infos") or {})
        generation, given, mask = turn.generation, result.get("response_token_ids"), result.get("response_loss_mask")
        sampled = generation.output.tokens.tolist()
        ids = sampled if given is None else self.episode.checked_ids(given)
        if mask is not None:
            self.masked.append(turn)
        if given is not None or mask is not None:
            ids, mask = self._without_opening(turn, ids, checked_mask(ids, mask))
            generation.trained[:] = carry_over([generation.output.tokens], [(ids, mask)])[0]
        said = (each for each in reversed(messages) if each["role"] == "assistant")
        message = next((each for each in said if each.get("content") is not None), {})
        text, content = generation.reply.text, message.get("content")
        if ids != sampled:
            self.ids[turn] = self._within_limit(turn, ids)
            message["content"] = self.episode.text_of(turn, self.ids[turn])
        elif (
            "infer_request" in result
            and self.ids[turn] == sampled
            and isinstance(content, str)
            and content.startswith(text)
        ):
            message["content"] = text + self.episode.session.observation(content[len(text) :])

    def output(self, messages: Messages) -> RolloutOutput:
        turns = list(self.ids)
        for turn in set(self.episode.turns) - set(turns):
            # A hook asked the model for it, as a judge perhaps.
            turn.generation.trained[:] = False
        if self.episode.last_round:
            train_last_message(turns, but=self.masked)
        output = RolloutOutput(turns[-1].response, messages, rollout_infos={**self.infos, "num_turns": len(turns)})
        lists = output.response_token_ids, output.response_loss_mask, output.rollout_logprobs
        for turn, ids in self.ids.items():
            generation = turn.generation
            if turn.first is None or not lists[0]:
                for each in lists:
                    each.append([])
            lists[0][-1] += ids
            lists[1][-1] += [*map(int, generation.trained), *[0] * len(ids)][: len(ids)]
            lists[2][-1] += generation.output.logprobs[generation.trained].tolist()
        return output

    def _without_opening(self, turn: Turn, ids: list[int], mask: list[int]) -> tuple[list[int], list[int]]:
        """ms-swift lets the ids begin with the template's opening, masked. Here the prompt has it."""
        text = "" if turn.first else turn.generation.prompt.opening
        opening = self.episode.tokenizer.encode(text, add_special_tokens=False) if text else []
        length = len(opening) if ids[: len(opening)] == opening and not any(mask[: len(opening)]) else 0
        return ids[length:], mask[length:]

    def _within_limit(self, turn: Turn, ids: list[int]) -> list[int]:
        """What follows the sampled tokens is an observation."""
        tokenizer = self.episode.tokenizer
        kept = common_prefix_length(turn.generation.output.tokens, np.array(ids, np.int32))
        added = tokenizer.decode(ids[kept:])
        if (cut := self.episode.session.observation(added)) == added:
            return ids
        return ids[:kept] + tokenizer.encode(cut, add_special_tokens=False)


def _join(messages: Messages, text: str) -> None:
    """`text` is the whole message, so it replaces one that the turn continued."""
    if messages[-1]["role"] == "assistant" and not messages[-1].get("content"):
        messages.pop()
    if messages[-1]["role"] == "assistant":
        messages[-1]["content"] = text
    else:
        messages.append({"role": "assistant", "content": text})


def _step_result(result: Any) -> Mapping[str, Any]:
    """Before ms-swift 3.8, `step` returned the request, alone or with its infos."""
    if isinstance(result, tuple) and len(result) == 2:
        result = {"infer_request": result[0], "rollout_infos": result[1]}
    elif hasattr(result, "messages"):
        result = {"infer_request": result}
    if not isinstance(result, Mapping) or not hasattr(result.get("infer_request"), "messages"):
        raise SchedulerError("step must return a dict with the next request under 'infer_request'")
    return result
