"""Builds, reuses and closes the environments of `--environment_factory`."""

import asyncio
import contextlib
import heapq
import inspect
import itertools
from collections.abc import Mapping
from functools import partial, wraps
from typing import Any

from swift_megatron.envs.session import Session
from swift_megatron.envs.trl.tools import Function, tool_schema
from swift_megatron.envs.worker import Worker
from swift_megatron.errors import ConfigError
from swift_megatron.utils.background import in_background

_HOOKS = ("reset", "get_reward")
_CONTEXT_MANAGERS = {"__aenter__": "__aexit__", "__enter__": "__exit__"}


class Environment:
    """One instance, with the thread that its sync methods run on, whichever episode calls them.

    Attributes:
        ready: Whether it played its episode to the end.
        interrupted: Whether a call was given up, and so may still be running.
    """

    def __init__(self, number: int) -> None:
        self.number, self.ready = number, False
        self.instance: Any = None
        self.close: Function | None = None
        self.interrupted = False
        self._worker = Worker()

    async def call(self, session: Session, function: Function, /, **arguments: Any) -> Any:
        return await session.call(self._on_own_thread(function), **arguments)

    async def build(self, session: Session, factory: Function) -> None:
        @wraps(factory, updated=())
        def construct() -> Any:
            instance = factory()
            if self.interrupted:  # Its episode has given up waiting.
                _discard(instance)
            return instance

        self.instance = await self.call(session, construct)
        self.close = _close_method(self.instance)
        if context := _context(self.instance):
            await self.call(session, context[0])
            self.close = context[1]

    async def reset(self, session: Session, row: Mapping[str, Any]) -> Any:
        """Our rows have columns that TRL's lack, such as `messages`, so it gets only those that it can take."""
        parameters = inspect.signature(self.instance.reset).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            row = {name: value for name, value in row.items() if name in parameters}
        return await self.call(session, self.instance.reset, **row)

    async def end(self) -> None:
        try:
            if self.close:
                await self._on_own_thread(self.close)()
        finally:
            self._worker.close()

    def _on_own_thread(self, function: Function) -> Function:
        @wraps(function, updated=())
        async def run(**arguments: Any) -> Any:
            try:
                return await self._worker.call(partial(function, **arguments))
            except asyncio.CancelledError:
                self.interrupted = True
                raise

        return run


class EnvironmentPool:
    """One factory's instances. As in TRL, one is built once and reset for many episodes, unless it can be closed.

    Attributes:
        kind: Their class.
        schemas: Of their public methods.
        required_columns: Those that `reset` cannot be called without.
    """

    def __init__(self, factory: Any, place: str) -> None:
        if not callable(factory):
            raise ConfigError(f"{place} must be a class, a function that returns an environment, or a dict of those.")
        try:
            probe = factory()
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"{place} could not be built: {type(error).__name__}: {error}. It is called with no arguments; "
                f"a row's columns go to `reset`."
            ) from error
        try:
            self.kind, self._methods = type(probe), self._tool_names(probe, place)
            self.schemas = [
                tool_schema(getattr(probe, name), f"{place}: the method {name}", " Start its name with _ to hide it.")
                for name in self._methods
            ]
            self.required_columns = [
                each.name
                for each in inspect.signature(probe.reset).parameters.values()
                if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            ]
            self.gives_reward = callable(getattr(probe, "get_reward", None))
            if self.gives_reward and not _takes_nothing(probe.get_reward):
                raise ConfigError(f"{place}: get_reward must take no arguments. Keep what it needs on `self`.")
        finally:
            _discard(probe)
        self._factory, self._numbers = factory, itertools.count()
        # The oldest goes out first, so that the order in which episodes end does not decide who gets which.
        self._idle: list[tuple[int, Environment]] = []

    async def take(self, session: Session) -> Environment:
        """An instance that is closed, or comes back, when the session closes."""
        environment = heapq.heappop(self._idle)[1] if self._idle else Environment(next(self._numbers))
        environment.ready = False
        session.on_close(partial(self._give_back, environment))
        if environment.instance is None:
            await environment.build(session, self._factory)
        return environment

    def tools(self, environment: Environment) -> dict[str, Function]:
        return {
            schema["function"]["name"]: getattr(environment.instance, method)
            for schema, method in zip(self.schemas, self._methods, strict=True)
        }

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop()[1].end()

    async def _give_back(self, environment: Environment) -> None:
        if environment.ready and not environment.interrupted and not environment.close:
            heapq.heappush(self._idle, (environment.number, environment))
        else:
            await environment.end()

    @staticmethod
    def _tool_names(probe: Any, place: str) -> list[str]:
        if not callable(getattr(probe, "reset", None)):
            raise ConfigError(
                f"{place} gives a {type(probe).__name__}, which has no `reset` method. Add `def reset(self, **row)`."
            )
        # From the class, because looking through an instance would evaluate its properties.
        methods = [name for name, _ in inspect.getmembers(type(probe), inspect.isfunction)]
        return [name for name in methods if not name.startswith("_") and name not in (*_HOOKS, *_closers(probe))]


def _takes_nothing(method: Function) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return False
    except ValueError:  # A built-in method, which has no signature.
        pass
    return True


def _closers(instance: Any) -> list[str]:
    """A `close(door)` is a tool."""
    methods = {name: getattr(instance, name, None) for name in ("aclose", "close")}
    return [name for name, method in methods.items() if callable(method) and _takes_nothing(method)]


def _close_method(instance: Any) -> Function | None:
    return next((getattr(instance, name) for name in _closers(instance)), None)


def _context(instance: Any) -> tuple[Function, Function] | None:
    for enter, leave in _CONTEXT_MANAGERS.items():
        if hasattr(instance, enter) and hasattr(instance, leave):
            return getattr(instance, enter), partial(getattr(instance, leave), None, None, None)
    return None


def _discard(instance: Any) -> None:
    """Close one that was never reset, which its author may not have foreseen."""
    context = _context(instance)
    if close := _close_method(instance) or (context[1] if context else None):
        with contextlib.suppress(Exception):
            if inspect.iscoroutine(closing := close()):
                in_background(partial(asyncio.run, closing)).result()
