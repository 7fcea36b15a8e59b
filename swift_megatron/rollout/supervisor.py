"""Watches episodes from a thread on every rank: says what they wait for, and lets any rank stop them on all."""

import time
from collections import Counter
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch.distributed as dist

from swift_megatron.envs.event_loop import EventLoop
from swift_megatron.envs.faults import describe
from swift_megatron.envs.runner import EpisodeRunner
from swift_megatron.errors import SwiftMegatronError, printable
from swift_megatron.parallel.stop_requests import AbandonedStep, pending_signal
from swift_megatron.rewards.watchdog import NOTE_SECONDS, STOP_GRACE_SECONDS
from swift_megatron.utils.background import in_background

T = TypeVar("T")
# Why the run stops, and the signal that asked for it or 0.
_Verdict = tuple[str, int]

# How long a run that is stopping waits for its environments to close.
CLOSE_SECONDS = 10.0
_STALL_SECONDS = 1.0
_POLL_SECONDS = 0.1
_BROKEN_OFF = "The episodes were broken off."


class Supervisor:
    """The threads meet at each poll, so no rank waits long in a collective, however slow another's tools are."""

    def __init__(self, runner: EpisodeRunner) -> None:
        self._runner = runner
        self._group: Any = None
        self._opened = False
        self._shutdown: tuple[Future[None], float] | None = None
        self._named: set[str] = set()

    def join(self, timeout_seconds: int) -> None:
        """Collective. The main thread is busy sampling, so these threads need a group of their own."""
        if dist.get_world_size() > 1:
            self._group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))

    async def open_player(self) -> None:
        if not self._opened:
            self._opened = True
            await self._runner.player.open()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """On the episodes' event loop, where it is watched only during a `run`."""
        return self._loop.start(work)

    def run(self, work: Coroutine[Any, Any, T], serve: Callable[[Future[Any]], object] = Future.result) -> T:
        """Collective. Runs `work` on the event loop, and `serve` here until every rank's work is done.

        Raises:
            AbandonedStep: On all ranks, with their environments closed, after a stop signal or a failure of `work`.
        """
        working, broken = self._loop.start(work), Future[BaseException]()
        watching = in_background(lambda: self._watch(working, broken))
        try:
            serve(watching)
        except BaseException as error:
            # Perhaps only this rank knows. The others close their environments before the launcher ends them.
            broken.set_result(error)
            wait([watching], CLOSE_SECONDS + 1)
            if not isinstance(error, AbandonedStep) or not watching.result():
                raise
        if verdict := watching.result():
            raise AbandonedStep(*verdict)
        return working.result()

    def shut_down(self) -> None:
        """On this rank alone, and within `CLOSE_SECONDS`: end all episodes, and close environments and the player."""
        if not self._opened:
            return
        first = self._shutdown is None
        self._shutdown = self._shutdown or (self._loop.start(self._close()), time.monotonic() + CLOSE_SECONDS)
        closing, deadline = self._shutdown
        wait([closing], max(0, deadline - time.monotonic()))
        if first and not closing.done():
            _say(f"Warning: gave up closing the environments after {CLOSE_SECONDS:g} s. Some may still be open.")
        elif first and (error := closing.exception()):
            _say(f"Warning: closing the environments failed: {describe(error)}")

    @cached_property
    def _loop(self) -> EventLoop:
        return EventLoop()

    async def _close(self) -> None:
        await self._runner.abandon()
        await self._runner.player.close()

    def _watch(self, working: Future[Any], broken: Future[BaseException]) -> _Verdict | None:
        next_note, stop_at = NOTE_SECONDS, None
        while True:
            wait([working], _POLL_SECONDS)
            done, verdict = working.done(), None
            if number := pending_signal():
                stop_at = stop_at or time.monotonic() + STOP_GRACE_SECONDS
            error = broken.result() if broken.done() else _error_of(working) if done else None
            if isinstance(error, AbandonedStep) and error.stop_signal:
                verdict = _BROKEN_OFF, error.stop_signal
            elif error:
                # Ctrl-C also reaches the processes that a player has started.
                verdict = _failure(error), number
            elif stop_at and time.monotonic() >= stop_at:
                verdict = _BROKEN_OFF, number
            elif not done:
                verdict = self._check_for_stall()
                if waits := self._waits(next_note):
                    next_note *= 2
                    _say(f"Waiting for {waits}; {self._time_limits()}")
            states = self._gather((done, verdict))
            if verdicts := [each for _, each in states if each]:
                cause, number = verdicts[0]
                # Only a rank that plays knows what its episodes wait for.
                waits = self._waits(_STALL_SECONDS) if number else ""
                working.cancel()
                self.shut_down()
                waits = next(filter(None, self._gather(waits)), "")
                return cause + (f" They were waiting for {waits}." if waits else ""), number
            if all(done for done, _ in states):
                return None

    def _gather(self, item: T) -> list[T]:
        items = [item] * (self._group.size() if self._group else 1)
        if self._group:
            dist.all_gather_object(items, item, self._group)
        return items

    def _waits(self, at_least: float) -> str:
        """The calls that episodes wait for, if one has lasted that many seconds."""
        waits = [each for session in self._runner.sessions.copy() if (each := session.waiting_for())]
        if not waits or (longest := max(seconds for _, seconds in waits)) < at_least:
            return ""
        names = Counter(name for name, _ in waits).most_common(3)
        return f"{', '.join(f'{name} in {count} episode(s)' for name, count in names)} ({longest:.0f} s so far)"

    def _time_limits(self) -> str:
        limits = self._runner.limits
        flags = {"--tool_timeout": limits.tool_timeout, "--episode_timeout": limits.episode_timeout}
        return ", ".join(f"{flag} is {f'{value:g}' if value else 'not set'}" for flag, value in flags.items())

    def _check_for_stall(self) -> _Verdict | None:
        stall, limits = self._loop.stall(), self._runner.limits
        if stall is None or stall.seconds < _STALL_SECONDS:
            return None
        fault = f"The async function {stall.function} blocks ({stall.place}), which holds up every episode"
        remedy = "Await what it waits for, or define it without `async`, so that it runs on a thread."
        if stall.function not in self._named:
            self._named.add(stall.function)
            _say(f"Warning: {fault}. {remedy}")
        # No time-out can fire on a loop that stands still.
        if (limit := limits.tool_timeout or limits.episode_timeout) and stall.own_seconds > limit:
            return f"{fault}, and has done so for {stall.own_seconds:.0f} s. {remedy}", 0
        return None


def _error_of(finished: Future[Any]) -> BaseException | None:
    return RuntimeError("a plugin cancelled their tasks") if finished.cancelled() else finished.exception()


def _failure(error: BaseException) -> str:
    return str(error) if isinstance(error, SwiftMegatronError) else f"No episode can be played: {describe(error)}."


def _say(text: str) -> None:
    print(printable(text), flush=True)
