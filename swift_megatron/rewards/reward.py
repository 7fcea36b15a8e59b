"""One reward, ready to be called, and the checks on what it returns."""

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, SwiftMegatronError
from swift_megatron.rewards.registry import find_reward
from swift_megatron.rewards.reward_log import LOG_KEYWORDS, RewardLog


class BadResult(Exception):
    """A reward returned something unusable: for the completion at `index`, if the fault has a place."""

    def __init__(self, problem: str, index: int | None = None) -> None:
        super().__init__(problem)
        self.index = index


class Reward:
    """The reward that `--reward_funcs` calls `flag_name`.

    Attributes:
        name: Its class or function name.
        required: The columns and keywords of a row that it cannot be called without.
    """

    def __init__(self, flag_name: str, config: TrainConfig, tokenizer: Any) -> None:
        source = find_reward(flag_name)
        self.flag_name = flag_name = flag_name.strip("<>")
        self.convention = source.convention
        name = str(getattr(source.target, "__name__", ""))
        self.name = name if name.isidentifier() else flag_name
        try:
            is_class = isinstance(source.target, type)
            self._function = _construct(source.target, config, tokenizer) if is_class else source.target
            parameters = list(inspect.signature(self._function).parameters.values())
        except SwiftMegatronError:
            raise
        except (Exception, SystemExit) as error:
            raise ConfigError(
                f"The reward {flag_name} could not be set up: {type(error).__name__}: {error}. "
                f"It must be a function, or a class with __call__ that can be built with `args=`."
            ) from error
        self._takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        # ms-swift passes the completions by position, so that parameter may have any name.
        self._by_position = self.convention == "swift" and bool(named) and named[0].kind is not named[0].KEYWORD_ONLY
        named = named[1:] if self._by_position else named
        self._named = {parameter.name for parameter in named}
        self.required = [p.name for p in named if p.default is p.empty and p.name not in LOG_KEYWORDS]

    def __call__(self, keywords: Mapping[str, Any], log: RewardLog) -> Any:
        """The function's result, which for an async one is still to be awaited."""
        # Other rows of the dataset may have a column that no row of this batch has.
        given = {name: [None] * len(keywords["completions"]) for name in self.required} | dict(keywords)
        # ms-swift's classes expect nothing but columns in their **kwargs.
        given |= {k: v for k, v in log.keywords().items() if self.convention == "trl" or k in self._named}
        leading = [given.pop("completions")] if self._by_position else []
        return self._function(*leading, **{k: v for k, v in given.items() if self._takes_any or k in self._named})


def _construct(cls: Callable[..., Any], config: TrainConfig, tokenizer: Any) -> Callable[..., Any]:
    """ms-swift 4 passes the flags as `args`; version 3 passed each flag that the constructor names."""
    parameters = inspect.signature(cls).parameters
    offered = {**dict(config), "args": config, "tokenizer": tokenizer}
    keywords = {name: offered[name] for name in parameters if offered.get(name) is not None}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords["args"] = config
    return cls(**keywords)


def read_result(result: Any, count: int, log: RewardLog) -> list[float]:
    """`count` floats, with NaN for None."""
    for column, cells in log.extras.items():
        if len(cells) != count:
            raise ValueError(f"log_extra got {len(cells)} values of {column!r} for {count} completions")
    values = _from_array(result)
    if not isinstance(values, list | tuple):
        raise BadResult(f"returned {reprlib.repr(values)} instead of a list")
    if len(values) != count:
        raise BadResult(f"returned {len(values)} values for {count} completions")
    floats = []
    for index, value in enumerate(map(_from_array, values)):
        if value is not None and not isinstance(value, numbers.Real):
            raise BadResult(f"returned {reprlib.repr(value)}, which is not a number,", index)
        floats.append(math.nan if value is None else float(value))
        if math.isinf(floats[-1]):
            raise BadResult(f"returned {value}, which is not finite,", index)
    return floats


def _from_array(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
