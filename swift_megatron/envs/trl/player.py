"""Plays an episode with `--tools` and `--environment_factory`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.data.chat.template import Message, Tools
from swift_megatron.data.images.for_plugins import as_in_trl
from swift_megatron.data.io.readers import place_of
from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Session
from swift_megatron.envs.trl.environments import EnvironmentPool
from swift_megatron.envs.trl.tools import Function, answer_calls, as_text, refuse_duplicates, tool_name, tool_schema
from swift_megatron.errors import ConfigError, DataError
from swift_megatron.plugins.loader import find_in_plugins
from swift_megatron.types import Sample


class ToolPlayer(Player):
    def __init__(self, config: TrainConfig, dialogues: Dialogues) -> None:
        functions = [find_in_plugins("--tools", name) for name in config.tools]
        self._schemas = [
            tool_schema(each, f"--tools {name}") for name, each in zip(config.tools, functions, strict=True)
        ]
        refuse_duplicates(self._schemas, "--tools")
        self._functions = dict(zip(map(tool_name, self._schemas), functions, strict=True))
        self._place = f"--environment_factory {config.environment_factory}"
        self._pools: dict[Any, EnvironmentPool] = {}
        self._by_column, self._image_processor = False, dialogues.image_processor
        if config.environment_factory:
            self._add_pools(find_in_plugins("--environment_factory", config.environment_factory))
        for own in [pool.schemas for pool in self._pools.values()] or [[]]:
            dialogues.check_tools(self._schemas + own)
        self._rewarding = list(dict.fromkeys(pool.kind for pool in self._pools.values() if pool.gives_reward))
        self.reward_names = [kind.__name__ for kind in self._rewarding]

    def check_row(self, sample: Sample) -> None:
        pool = self._pool(sample)
        for name in (name for name in (pool.required_columns if pool else ()) if name not in sample.columns):
            raise DataError(
                f"{self._place}: reset needs a `{name}` column, which {place_of(sample)} lacks. "
                f"Add the column, or give the parameter a default."
            )

    async def play(self, session: Session) -> Outcome:
        messages = session.prompt_messages()
        if not (pool := self._pool(session.sample)):
            return Outcome(*await _converse(session, messages, self._schemas, self._functions, session.call))
        environment = await pool.take(session)
        row = {name: value for name, value in session.row.items() if not (self._by_column and name == "environment")}
        messages = messages or [{"role": "user", "content": ""}]
        if self._image_processor and session.sample.images:
            row = as_in_trl(row, session.sample.images, self._image_processor)
        if (observation := await environment.reset(session, row)) is not None:
            images, last = session.dialogue.images, messages[-1]
            if (text := images.text_of(observation)) is None and not isinstance(observation, str | list):
                raise TypeError(
                    f"{pool.kind.__name__}.reset must return text or None, or else images, "
                    f"not {type(observation).__name__}"
                )
            text = text or as_text(session, observation)
            last["content"] = (images.text_of(last["content"]) or last["content"]) + session.observation(text)
        schemas, functions = self._schemas + pool.schemas, self._functions | pool.tools(environment)
        call = partial(environment.call, session)
        messages, prompt_length = await _converse(session, messages, schemas, functions, call)
        reward = await call(environment.instance.get_reward) if pool.gives_reward else None
        environment.ready = True
        rewards = [reward if kind is pool.kind else None for kind in self._rewarding]
        return Outcome(messages, prompt_length, rewards, environment=environment.instance)

    async def close(self) -> None:
        for pool in self._pools.values():
            await pool.close()

    def _add_pools(self, given: Any) -> None:
        self._by_column = isinstance(given, Mapping)
        if self._by_column and not given:
            raise ConfigError(
                f"{self._place} is an empty dict. Add a class for each value of the `environment` column."
            )
        for name, factory in given.items() if self._by_column else [(None, given)]:
            place = f"{self._place}[{name!r}]" if self._by_column else self._place
            pool = self._pools[name] = EnvironmentPool(factory, place)
            refuse_duplicates(self._schemas + pool.schemas, f"With --tools, {place}")

    def _pool(self, sample: Sample) -> EnvironmentPool | None:
        if not self._by_column:
            return self._pools.get(None)
        name = sample.columns.get("environment")
        if name not in list(self._pools):
            has = "none" if name is None else repr(name)
            raise DataError(
                f"{self._place} is a dict, so each row's `environment` column must be one of "
                f"{', '.join(map(str, self._pools))}, but {place_of(sample)} has {has}."
            )
        return self._pools[name]


async def _converse(
    session: Session,
    messages: list[Message],
    schemas: Tools,
    functions: Mapping[str, Function],
    call: Callable[..., Awaitable[Any]],
) -> tuple[list[Message], int]:
    """The conversation, once a turn calls no tool or a limit ends it, and how many of its messages are the prompt."""
    schemas = [*schemas, *(each for each in session.dialogue.row_tools if tool_name(each) not in list(functions))]
    reply = (await session.generate(messages, schemas)).reply
    if messages[-1]["role"] == "assistant":
        messages = messages[:-1]  # The reply has continued it.
    prompt_length = len(messages)
    messages = [*messages, reply.message]
    while calls := messages[-1].get("tool_calls"):
        if len(session.generations) == session.limits.max_turns:
            session.limit = "--max_turns"
            break
        results = await answer_calls(session, calls, functions, call)
        try:
            reply = (await session.generate(messages + results, schemas)).reply
        except LimitReached:
            session.rolled_back = True
            break
        messages += [*results, reply.message]
    return messages, prompt_length
