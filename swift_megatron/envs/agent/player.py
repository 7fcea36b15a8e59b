"""Plays an episode with `--agent`."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import wraps
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.agent.endpoint import Endpoint
from swift_megatron.envs.agent.recorder import Recorder
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Session
from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import find_in_plugins


class AgentPlayer(Player):
    def __init__(self, config: TrainConfig, dialogues: Dialogues) -> None:
        self._name = str(config.agent)
        self._agent = find_in_plugins("--agent", self._name)
        _check(self._agent, self._name)
        self._tokenizer, self._endpoint = dialogues.tokenizer, Endpoint(Path(config.model).name)
        self.reward_names = [self._name]

    async def open(self) -> None:
        await self._endpoint.open()

    async def play(self, session: Session) -> Outcome:
        recorder = Recorder(session, self._tokenizer)
        async with self._endpoint.serving(recorder) as key:
            try:
                result = await _run_apart(session, self._agent, session.row, self._endpoint.base_url, key)
            except Exception:
                if not recorder.limited:
                    raise
                result = None
        messages, prompt_length = recorder.transcript()
        if session.generations and not messages:
            raise RuntimeError(f"{self._name} returned without waiting for any answer")
        return Outcome(messages, prompt_length, [result])

    async def close(self) -> None:
        await self._endpoint.close()


def _check(agent: Any, name: str) -> None:
    wanted = "It must be a function (row, base_url, api_key) that returns a reward or None."
    if isinstance(agent, type) or not callable(agent):
        raise ConfigError(f"--agent {name} is not a function. {wanted}")
    if inspect.isgeneratorfunction(agent) or inspect.isasyncgenfunction(agent):
        raise ConfigError(f"--agent {name} yields. {wanted}")
    try:
        inspect.signature(agent).bind("row", "base_url", "api_key")
    except (TypeError, ValueError) as error:
        raise ConfigError(f"--agent {name} cannot be called: {error}. {wanted}") from None


async def _run_apart(session: Session, agent: Callable[..., Any], *arguments: Any) -> Any:
    """On the episode's thread, and an async agent on its own loop there, so that one which blocks holds up no other."""
    cancelled: Future[None] = Future()

    async def finish(running: Awaitable[Any]) -> Any:
        task, loop = asyncio.ensure_future(running), asyncio.get_running_loop()

        def cancel(_: Any) -> None:
            with contextlib.suppress(RuntimeError):  # Its loop has closed meanwhile.
                loop.call_soon_threadsafe(task.cancel)

        cancelled.add_done_callback(cancel)
        return await task

    @wraps(agent, updated=())
    def run() -> Any:
        result = agent(*arguments)
        try:
            return asyncio.run(finish(result)) if inspect.isawaitable(result) else result
        except asyncio.CancelledError as error:
            raise RuntimeError("the agent was cancelled") from error

    try:
        return await session.call_untimed(run)
    except asyncio.CancelledError:
        cancelled.set_result(None)
        raise
