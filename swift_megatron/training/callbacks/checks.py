"""Refuses, before any weights load, a callback that could not work."""

import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.training.callbacks.stateful import StatefulCallbacks

_PACKAGE = Path(__file__).parents[2]
FIRED = (
    *("on_init_end", "on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end"),
    *("on_log", "on_evaluate", "on_save", "on_epoch_end", "on_train_end"),
)


def instantiate(callbacks: Sequence[Any], config: TrainConfig) -> list[TrainerCallback]:
    if not isinstance(callbacks, list | tuple):
        raise ConfigError(f"callbacks must be a list, not {type(callbacks).__name__}. Write callbacks=[...].")
    return [_checked(f"callbacks[{index}]", callback, config) for index, callback in enumerate(callbacks)]


def overridden_events(callback: TrainerCallback) -> list[str]:
    inherited = {name: method for name, method in vars(TrainerCallback).items() if name.startswith("on_")}
    return [name for name in inherited if getattr(getattr(callback, name), "__func__", None) is not inherited[name]]


def describe(error: BaseException) -> str:
    """For an error in a user's code, with the line of the callback that it came through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE)]
    place = "".join(f" ({frame.filename}, line {frame.lineno})" for frame in own[:1])
    return f"{type(error).__name__}{place}: {str(error).rstrip('.')}."


def _checked(place: str, given: Any, config: TrainConfig) -> TrainerCallback:
    kind = given if isinstance(given, type) else type(given)
    if not issubclass(kind, TrainerCallback):
        raise ConfigError(f"{place} is of type {kind.__name__}. Give a subclass of transformers' TrainerCallback.")
    name = f"{place}, {kind.__name__},"
    try:
        callback: TrainerCallback = given() if given is kind else given
    except Exception as error:
        raise ConfigError(f"{name} could not be made without arguments: {describe(error)} Give an instance.") from error
    if unfired := [event for event in overridden_events(callback) if event not in FIRED]:
        remedy = f"Move that code to one of {', '.join(FIRED)}"
        if kind.__module__.startswith(("transformers.", "trl.")):
            remedy = "Leave it out: a run has its own progress bar, and report_to names its dashboards"
        raise ConfigError(f"{name} overrides {' and '.join(unfired)}, which this trainer never calls. {remedy}.")
    if isinstance(callback, EarlyStoppingCallback) and not config.watched_metric:
        raise ConfigError(f"{name} needs metric_for_best_model, such as 'loss', and validation rows. Set them.")
    try:
        StatefulCallbacks([callback]).export(callback)
    except Exception as error:
        raise ConfigError(f"{name} must give a dict of JSON values from state(): {describe(error)}") from error
    return callback
