"""Scores completions with every reward in `--reward_funcs`."""

import asyncio
import contextlib
import inspect
import time
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray

from swift_megatron.config import TrainConfig
from swift_megatron.data.io.readers import place_of
from swift_megatron.errors import ConfigError, DataError, RunError
from swift_megatron.rewards.keywords import Keywords, RewardInput, TrainerState
from swift_megatron.rewards.registry import Convention
from swift_megatron.rewards.reward import BadResult, Reward, read_result
from swift_megatron.rewards.reward_log import RewardLog
from swift_megatron.rewards.watchdog import BrokenOff, Watchdog
from swift_megatron.types import ID_COLUMNS, RESPONSE_PREFIX, CompletionOutput, Sample, Transcript

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# How long a failed run may spend on finding the row to blame.
_SEARCH_SECONDS = 3.0
_LISTED_ROWS = 8
# All that a reward can raise, short of an interrupt.
_FAILURES = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)
_CALLERS = (__file__, contextlib.__file__, inspect.getfile(Watchdog))
_CALLED_AS = {"trl": "a function, as in TRL", "swift": "a class in `orms`, as in ms-swift"}


class _Failure(Exception):
    def __init__(self, reward: Reward, error: BaseException) -> None:
        self.reward = reward
        self.error = error


class RewardScorer:
    """The run's reward functions. Load the plugins before building it.

    Attributes:
        names: Each reward's name in the logs, in the order of `--reward_funcs`.
        log: What the rewards reported in the last call of `score`.
    """

    def __init__(
        self, config: TrainConfig, tokenizer: "PreTrainedTokenizerBase", stop_signal: Callable[[], int] = lambda: 0
    ) -> None:
        self.log = RewardLog()
        self._stop_signal = stop_signal
        self.watchdog = Watchdog(config.reward_timeout, stop_signal)
        self._keywords = Keywords(
            tokenizer, scheduled=bool(config.multi_turn_scheduler), environments=bool(config.environment_factory)
        )
        self._plays_episodes = config.plays_episodes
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
        nothing = CompletionOutput(np.zeros(0, np.int32), np.zeros(0, np.float32), truncated=False)
        blank = RewardInput(sample, nothing, Transcript([], 0, (nothing.tokens,)) if self._plays_episodes else None)
        given = {kind: self._keywords.build(kind, [blank], TrainerState(0, 0)) for kind in get_args(Convention)}
        for reward in self._rewards:
            for name in (name for name in reward.required if name not in given[reward.convention]):
                needs = f"The reward {reward.flag_name} needs"
                if name == "environments" and name not in given["trl"]:
                    raise ConfigError(f"{needs} `environments`. Give --environment_factory, or remove the parameter.")
                for kind in (kind for kind in given if name in given[kind]):
                    raise ConfigError(
                        f"{needs} `{name}`, which a reward gets only if it is {_CALLED_AS[kind]}. Write it that "
                        f"way, or use one of {', '.join(given[reward.convention])}."
                    )
                columns = ", ".join(column for column in sample.columns if column not in (RESPONSE_PREFIX, *ID_COLUMNS))
                columns = f"only {columns}" if columns else "none"
                raise DataError(
                    f"{needs} a `{name}` column, but {place_of(sample)} has {columns}. Add it, or "
                    f"""rename a column with --columns '{{"<your column>": "{name}"}}'."""
                )

    def score(
        self,
        samples: Sequence[Sample],
        completions: Sequence[CompletionOutput],
        *,
        step: int,
        total_steps: int,
        transcripts: Sequence[Transcript] = (),
    ) -> NDArray[np.float64]:
        """[completions, rewards] unweighted values, NaN where a reward gave None. `samples[i]` is i's row.

        Raises:
            BrokenOff: A reward outlasted `--reward_timeout`, or a stop signal.
        """
        self.log = RewardLog()
        inputs = [RewardInput(*each) for each in zip_longest(samples, completions, transcripts)]
        if not inputs or not self._rewards:
            return np.zeros((len(inputs), len(self._rewards)))
        state = TrainerState(step, total_steps)
        try:
            return np.column_stack(self._run(self._rewards, inputs, state))
        except _Failure as failure:
            raise RunError(self._describe(failure, inputs, state)) from failure.error

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        # One loop for the whole run, because a reward's client sessions are tied to the loop that opened them.
        loop = asyncio.new_event_loop()
        weakref.finalize(self, loop.close)
        return loop

    def _run(self, rewards: Sequence[Reward], inputs: Sequence[RewardInput], state: TrainerState) -> list[list[float]]:
        """Call the plain rewards in turn, on this thread, then await the async ones together."""
        values: dict[Reward, list[float]] = {}
        pending: dict[Reward, Awaitable[Any]] = {}
        logs = {reward: RewardLog() for reward in rewards}
        try:
            for reward in rewards:
                keywords = self._keywords.build(reward.convention, inputs, state)
                with _blaming(reward):
                    result = self.watchdog.run(partial(reward, keywords, logs[reward]), [reward.name])
                    if inspect.isawaitable(result):
                        pending[reward] = result
                    else:
                        values[reward] = read_result(result, len(inputs), logs[reward])
        except BaseException:
            for coroutine in filter(inspect.iscoroutine, pending.values()):
                coroutine.close()
            raise
        if pending:
            values |= self._await_all(pending, len(inputs), logs)
        for reward in rewards:
            self.log.absorb(logs[reward], self.names[self._rewards.index(reward)])
        return [values[reward] for reward in rewards]

    def _await_all(
        self, pending: Mapping[Reward, Awaitable[Any]], count: int, logs: Mapping[Reward, RewardLog]
    ) -> dict[Reward, list[float]]:
        """Await the rewards concurrently. The first failure cancels the others."""
        running = [reward.name for reward in pending]

        async def finish(reward: Reward) -> list[float]:
            with _blaming(reward):
                values = read_result(await pending[reward], count, logs[reward])
            running.remove(reward.name)
            return values

        tasks = {reward: self._loop.create_task(finish(reward)) for reward in pending}
        try:
            first_failure = asyncio.wait(tasks.values(), return_when=asyncio.FIRST_EXCEPTION)
            self.watchdog.run(partial(self._loop.run_until_complete, first_failure), running)
            return {reward: task.result() for reward, task in tasks.items() if task.done()}
        except SystemExit as error:
            # From a task that a reward started, it leaves the loop without passing through the reward.
            raise _Failure(next(reward for reward in pending if reward.name in running), error) from error
        finally:
            for task in tasks.values():
                task.add_done_callback(lambda done: done.cancelled() or done.exception())
                task.cancel()
            with contextlib.suppress(BrokenOff, SystemExit):
                self._loop.run_until_complete(asyncio.wait(tasks.values(), timeout=1))

    def _describe(self, failure: _Failure, inputs: Sequence[RewardInput], state: TrainerState) -> str:
        reward, error = failure.reward, failure.error
        title = reward.name if reward.name == reward.flag_name else f"{reward.name} (--reward_funcs {reward.flag_name})"
        place = _place(self._blame(failure, inputs, state))
        if isinstance(error, BadResult):
            return f"The reward {title} {error} on {place}. It must return one finite number or None per completion."
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename not in _CALLERS]
        own = [frame for frame in frames if frame.filename != inspect.getfile(Reward)] or frames
        origin = f" ({own[0].filename}, line {own[0].lineno})" if own else ""
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, SystemExit):
            cause = f"it tried to exit the process with SystemExit({error.code!r})"
        return (
            f"The reward {title} failed on {place}: {cause}{origin}. "
            f"Fix it, or have it return None for a completion that it cannot score."
        )

    def _blame(self, failure: _Failure, inputs: Sequence[RewardInput], state: TrainerState) -> list[Sample]:
        """The first row that fails in the same way when it is scored alone, or else all rows of the batch."""
        if isinstance(failure.error, BadResult) and failure.error.index is not None:
            return [inputs[failure.error.index].sample]
        deadline = time.monotonic() + _SEARCH_SECONDS
        for each in () if self._stop_signal() else inputs:
            try:
                self._run([failure.reward], [each], state)
            except _Failure as alone:
                if type(alone.error) is type(failure.error):
                    return [each.sample]
            except BrokenOff:
                break
            if time.monotonic() > deadline:
                break
        return list({each.sample.row: each.sample for each in inputs}.values())


def _place(samples: Sequence[Sample]) -> str:
    listed = "; ".join(map(place_of, samples[:_LISTED_ROWS])) + ("; ..." if len(samples) > _LISTED_ROWS else "")
    return listed if len(samples) == 1 else f"the batch of {listed}"


@contextlib.contextmanager
def _blaming(reward: Reward) -> Iterator[None]:
    try:
        yield
    except _FAILURES as error:
        raise _Failure(reward, error) from error
