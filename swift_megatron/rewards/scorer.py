"""Scores completions with every reward in `--reward_funcs`."""

import asyncio
import inspect
import time
import traceback
import weakref
from collections.abc import Awaitable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from swift_megatron.config import TrainConfig
from swift_megatron.errors import DataError, RunError
from swift_megatron.rewards.keywords import Answer, Keywords, TrainerState
from swift_megatron.rewards.reward import BadResult, Reward, read_result
from swift_megatron.types import Completion, Sample

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# How long a failed run may spend on finding the row to blame.
_SEARCH_SECONDS = 3.0
_LISTED_ROWS = 8


class _Failure(Exception):
    def __init__(self, reward: Reward, error: Exception) -> None:
        self.reward = reward
        self.error = error


class RewardScorer:
    """The run's reward functions. Load the plugins before building it.

    Attributes:
        names: Each reward's name in the logs, in the order of `--reward_funcs`.
    """

    def __init__(self, config: TrainConfig, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._keywords = Keywords(tokenizer)
        self._rewards = [Reward(name, config, tokenizer) for name in config.reward_funcs]
        self.names: list[str] = []
        for reward in self._rewards:
            name, copies = reward.name, 1
            while name in self.names:
                copies += 1
                name = f"{reward.name}_{copies}"
            self.names.append(name)

    def check_columns(self, sample: Sample) -> None:
        """Refuse a reward that requires a column which `sample` lacks."""
        blank = Answer(sample, Completion(np.zeros(0, np.int32), np.zeros(0, np.float32), truncated=False))
        for reward in self._rewards:
            given = self._keywords.build(reward.convention, [blank], TrainerState(0, 0))
            for name in reward.required:
                if name not in given:
                    raise DataError(
                        f"The reward {reward.flag_name} needs a `{name}` column, but dataset row {sample.row} has "
                        f"only {', '.join(sample.columns)}. Add it, or rename a column with "
                        f"""--columns '{{"<your column>": "{name}"}}'."""
                    )

    def score(
        self, samples: Sequence[Sample], completions: Sequence[Completion], *, step: int, total_steps: int
    ) -> NDArray[np.float64]:
        """[completions, rewards] unweighted values, NaN where a reward gave None. `samples[i]` is i's row."""
        answers = [Answer(sample, completion) for sample, completion in zip(samples, completions, strict=True)]
        if not answers or not self._rewards:
            return np.zeros((len(answers), len(self._rewards)))
        state = TrainerState(step, total_steps)
        try:
            return np.column_stack(self._run(self._rewards, answers, state))
        except _Failure as failure:
            raise RunError(self._describe(failure, answers, state)) from failure.error

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        # One loop for the whole run, because a reward's client sessions are tied to the loop that opened them.
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _run(self, rewards: Sequence[Reward], answers: Sequence[Answer], state: TrainerState) -> list[list[float]]:
        """Call the plain rewards in turn, on this thread, then await the async ones together."""
        values: dict[Reward, list[float]] = {}
        pending: dict[Reward, Awaitable[Any]] = {}
        for reward in rewards:
            keywords = self._keywords.build(reward.convention, answers, state)
            try:
                result = reward(keywords)
                if inspect.isawaitable(result):
                    pending[reward] = result
                else:
                    values[reward] = read_result(result, len(answers))
            except Exception as error:
                for coroutine in filter(inspect.iscoroutine, pending.values()):
                    coroutine.close()
                raise _Failure(reward, error) from error
        if pending:
            values |= self._loop.run_until_complete(_await_all(pending, len(answers)))
        return [values[reward] for reward in rewards]

    def _describe(self, failure: _Failure, answers: Sequence[Answer], state: TrainerState) -> str:
        reward, error = failure.reward, failure.error
        title = reward.name if reward.name == reward.flag_name else f"{reward.name} (--reward_funcs {reward.flag_name})"
        rows = self._blame(failure, answers, state)
        listed = ", ".join(map(str, rows[:_LISTED_ROWS])) + (", ..." if len(rows) > _LISTED_ROWS else "")
        place = f"dataset row {listed}" if len(rows) == 1 else f"the batch of dataset rows {listed}"
        if isinstance(error, BadResult):
            return f"The reward {title} {error} on {place}. It must return one finite number or None per completion."
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        own = [frame for frame in frames if frame.filename != inspect.getfile(Reward)] or frames
        origin = f" ({own[0].filename}, line {own[0].lineno})" if own else ""
        return (
            f"The reward {title} failed on {place}: {type(error).__name__}: {error}{origin}. "
            f"Fix it, or have it return None for a completion that it cannot score."
        )

    def _blame(self, failure: _Failure, answers: Sequence[Answer], state: TrainerState) -> list[int]:
        """The first row that fails in the same way when it is scored alone, or else all rows of the batch."""
        if isinstance(failure.error, BadResult) and failure.error.index is not None:
            return [answers[failure.error.index].sample.row]
        deadline = time.monotonic() + _SEARCH_SECONDS
        for answer in answers:
            try:
                self._run([failure.reward], [answer], state)
            except _Failure as alone:
                if type(alone.error) is type(failure.error):
                    return [answer.sample.row]
            if time.monotonic() > deadline:
                break
        return list(dict.fromkeys(answer.sample.row for answer in answers))


async def _await_all(pending: Mapping[Reward, Awaitable[Any]], count: int) -> dict[Reward, list[float]]:
    """Await the rewards concurrently. The first failure cancels the others."""

    async def finish(reward: Reward) -> list[float]:
        try:
            return read_result(await pending[reward], count)
        except Exception as error:
            raise _Failure(reward, error) from error

    try:
        async with asyncio.TaskGroup() as group:
            tasks = {reward: group.create_task(finish(reward)) for reward in pending}
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return {reward: task.result() for reward, task in tasks.items()}
