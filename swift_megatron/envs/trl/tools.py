"""Describes functions to the model and answers its calls, as TRL does."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial, update_wrapper
from typing import Any

from transformers.utils import get_json_schema

from swift_megatron.data.chat.template import Message
from swift_megatron.envs.session import Session
from swift_megatron.errors import ConfigError

Function = Callable[..., Any]


def tool_schema(function: Any, place: str, remedy: str = "") -> dict[str, Any]:
    if isinstance(function, type) or not callable(function) or not hasattr(function, "__name__"):
        raise ConfigError(f"{place} is not a function. Name one, or give a class to --environment_factory.")
    try:
        schema = get_json_schema(function)
    except Exception as error:  # Resolving type hints runs the plugin's expressions.
        raise ConfigError(
            f"{place} cannot be described to the model: {str(error).rstrip('.!')}. A tool needs a type hint for each "
            f"parameter, and a docstring that describes each under `Args:`.{remedy}"
        ) from error
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise ConfigError(
                f"{place} takes `{parameter.name}` by position only, but a model passes names. Change it."
            )
    return schema


def tool_name(schema: Mapping[str, Any]) -> Any:
    function = schema.get("function")
    return function.get("name") if isinstance(function, Mapping) else None


def refuse_duplicates(schemas: Sequence[Mapping[str, Any]], place: str) -> None:
    names = list(map(tool_name, schemas))
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{place} gives the model two tools called {repeated[0]}. Remove or rename one.")


async def answer_calls(
    session: Session,
    calls: Sequence[Mapping[str, Any]],
    functions: Mapping[str, Function],
    call: Callable[..., Awaitable[Any]],
) -> list[Message]:
    """A message for each call. Sync tools run in turn and come first; async ones then run together.

    `call(function, **arguments)` runs users' code.
    """

    async def answer(name: str, work: Function) -> Message:
        try:
            text = as_text(session, await call(work))
        except Exception as error:
            return failure(name, error)
        return {"role": "tool", "name": name, "content": session.observation(text)}

    def failure(name: str, error: Exception) -> Message:
        session.tool_failures += 1
        return {"role": "tool", "name": name, "content": session.observation(str({"error": str(error)}))}

    messages, later = [], []
    for name, arguments in ((each["function"]["name"], each["function"]["arguments"]) for each in calls):
        session.tool_calls += 1
        try:
            work = _bound(functions, name, arguments)
        except (TypeError, ValueError) as error:
            messages.append(failure(name, error))
            continue
        if inspect.iscoroutinefunction(work):
            later.append((name, work))
        else:
            messages.append(await answer(name, work))
    return messages + await asyncio.gather(*(answer(name, work) for name, work in later))


def _bound(functions: Mapping[str, Function], name: str, arguments: dict[str, Any]) -> Function:
    if name not in functions:
        raise ValueError(f"Tool {name} not found.")
    # A copy, because the same objects are in the conversation's history.
    work = update_wrapper(partial(functions[name], **copy.deepcopy(arguments)), functions[name], updated=())
    if inspect.iscoroutinefunction(work):
        work().close()  # Runs none of it. Wrong arguments fail here, so their error keeps its place in the order.
    return work


def as_text(session: Session, result: Any) -> str:
    """With marks for images. TRL takes a list as content parts. Any other list is text like any other value."""
    if (marked := session.dialogue.images.text_of(result)) is not None:
        return marked
    parts = result if isinstance(result, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts):
        return "".join(str(part["text"]) for part in parts)
    return str(result)
