"""The one flat configuration of a training run."""

from collections.abc import Callable, Mapping
from os import PathLike, fspath
from typing import Any, Self, get_origin

from pydantic import ValidationError, model_validator

from swift_megatron.config import compat
from swift_megatron.config.conflicts import conflicts
from swift_megatron.config.fields import FlagGroup, declaration
from swift_megatron.config.groups.data import DataFlags
from swift_megatron.config.groups.model import LoraFlags, ModelFlags, RunFlags
from swift_megatron.config.groups.objectives import KtoFlags, ObjectiveFlags, PreferenceFlags
from swift_megatron.config.groups.online import GrpoFlags, PolicyFlags, PpoFlags, RewardFlags, SamplingFlags
from swift_megatron.config.groups.training import (
    CheckpointFlags,
    LayoutFlags,
    LoggingFlags,
    OptimizerFlags,
    ScheduleFlags,
)
from swift_megatron.config.groups.vllm import VllmFlags
from swift_megatron.config.tasks import command_of, flag_task
from swift_megatron.config.wording import invalid_value_message, unknown_flag_message
from swift_megatron.errors import ConfigError

# Each pair says one thing in two ways, so changing one of them unsets the other.
_ALTERNATIVES = ({"num_train_epochs", "train_iters"}, {"generation_batch_size", "steps_per_generation"})


class TrainConfig(
    # pydantic collects fields from the last base to the first, and a default may use only earlier fields.
    VllmFlags,
    PpoFlags,
    GrpoFlags,
    PolicyFlags,
    RewardFlags,
    SamplingFlags,
    KtoFlags,
    PreferenceFlags,
    ObjectiveFlags,
    LoggingFlags,
    LayoutFlags,
    OptimizerFlags,
    ScheduleFlags,
    CheckpointFlags,
    DataFlags,
    LoraFlags,
    ModelFlags,
    RunFlags,
):
    """Every flag of a run, with the defaults of its task filled in. Bad values raise `ConfigError`.

    Exactly one of `num_train_epochs` and `train_iters` is set.
    """

    def replace(self, **changes: Any) -> Self:
        """A validated copy with `changes`. Defaults that follow from a changed flag are worked out again."""
        given = self.model_dump(exclude_unset=True)
        if "generation_batch_size" in given:
            # It was worked out from the batch sizes, which may be about to change.
            given.pop("steps_per_generation", None)
        for pair in _ALTERNATIVES:
            if pair & changes.keys():
                given = {name: value for name, value in given.items() if name not in pair}
        return self.model_validate(given | changes)

    def is_default(self, name: str) -> bool:
        """Whether a flag has the value that it would have if left out."""
        default = type(self).model_fields[name].get_default(call_default_factory=True, validated_data=vars(self))
        return bool(getattr(self, name) == default)

    @model_validator(mode="wrap")
    @classmethod
    def _resolve(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, Mapping):
            return validate(given)
        values = {name: _as_on_the_command_line(name, value) for name, value in given.items()}
        values = {name: value for name, value in values.items() if value is not None or not _is_derived(name)}
        try:
            config = validate(values)
        except ValidationError as error:
            raise ConfigError(_describe(error)) from None
        implied = _implied(config)
        if implied:
            # Validation fills the instance under construction, so the second pass replaces the first.
            config = validate(values | implied)
        for name in cls.model_fields:
            if not applies(name, config.task) and not config.is_default(name):
                raise ConfigError(foreign_flag_message(name, config.task, spelled=name))
        for message in conflicts(config):
            raise ConfigError(message)
        return config


GROUPS = tuple(base for base in reversed(TrainConfig.__bases__) if issubclass(base, FlagGroup))


def applies(name: str, task: str) -> bool:
    return flag_task(task) in declaration(TrainConfig.model_fields[name]).tasks


def foreign_flag_message(name: str, task: str, spelled: str) -> str:
    tasks = ", ".join(declaration(TrainConfig.model_fields[name]).tasks)
    return f"--{spelled} does not apply to `{command_of(task)}`; it is a flag of {tasks}. Remove it."


def _as_on_the_command_line(name: str, value: Any) -> Any:
    """What the command line accepts, Python may give too: a path, a lone item for a list, and other spellings."""
    if name not in TrainConfig.model_fields:
        return value
    if get_origin(TrainConfig.model_fields[name].annotation) is list and isinstance(value, str | PathLike):
        value = [value]
    if isinstance(value, list | tuple):
        items = [fspath(item) if isinstance(item, PathLike) else item for item in value]
        return [] if name == "report_to" and items == ["none"] else items
    if name in compat.RESPELLED and value is not None:
        word = str(value).lower() if isinstance(value, bool) else str(value).removeprefix("torch.")
        word = compat.RESPELLED[name].get(word, word)
        return None if (name, word) == ("torch_dtype", "none") else word
    return fspath(value) if isinstance(value, PathLike) else value


def _is_derived(name: str) -> bool:
    return name in TrainConfig.model_fields and declaration(TrainConfig.model_fields[name]).rule is not None


def _implied(c: TrainConfig) -> dict[str, Any]:
    """The flags that other flags overrule."""
    implied: dict[str, Any] = {}
    if c.tuner_type == "full" and (c.adapters or c.mcore_adapter or c.ref_adapters or c.mcore_ref_adapter):
        implied["tuner_type"] = "lora"
    if c.sequence_parallel and c.tensor_model_parallel_size == 1:
        implied["sequence_parallel"] = False
    if c.virtual_pipeline_model_parallel_size == 1:
        implied["virtual_pipeline_model_parallel_size"] = None
    if c.recompute_granularity == "none" and (c.recompute_method or c.recompute_num_layers):
        implied |= {"recompute_method": None, "recompute_num_layers": None}
    if c.recompute_granularity == "selective" and c.recompute_num_layers:
        implied["recompute_num_layers"] = None
    if c.train_iters and c.num_train_epochs:
        implied["num_train_epochs" if c.streaming else "train_iters"] = None
    if "generation_batch_size" in c.model_fields_set and "steps_per_generation" not in c.model_fields_set:
        implied["steps_per_generation"] = max(1, c.generation_batch_size // c.global_batch_size)
    return implied


def _describe(error: ValidationError) -> str:
    first = error.errors()[0]
    name = str(first["loc"][0])
    if first["type"] == "extra_forbidden":
        if name in compat.RENAMED:
            return f"--{name} is an older name. In a TrainConfig it is {compat.RENAMED[name]}."
        return unknown_flag_message(name, TrainConfig.model_fields)
    if first["type"] == "missing":
        return f"--{name} is missing."
    return invalid_value_message(name, error)
