"""The one flat configuration of a training run."""

from collections.abc import Callable, Mapping
from os import PathLike, fspath
from pathlib import PurePath
from typing import Any, Self

from pydantic import ConfigDict, PrivateAttr, ValidationError, model_validator

from swift_megatron.config import compat
from swift_megatron.config.conflicts import cannot_generate, conflicts, missing_inputs
from swift_megatron.config.fields import container_of, declaration
from swift_megatron.config.groups import Flags
from swift_megatron.config.plugin_flags import FLAGS, PLUGIN_FLAGS, checked_value
from swift_megatron.config.tasks import TASKS, command_of, task_spec
from swift_megatron.config.trl_defaults import trl_defaults
from swift_megatron.config.wording import invalid_value_message, unknown_flag_message
from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import load_plugins, unloaded, with_plugins_if_needed

# Each pair says one thing in two ways, so changing one of them unsets the other.
_ALTERNATIVES = ({"num_train_epochs", "train_iters"}, {"generation_batch_size", "steps_per_generation"})
# The flags that Python may give a model that is already loaded.
LOADABLE = ("model", "ref_model", "teacher_model")
# For other flags, the argument of `train` that takes objects.
_ARGUMENTS = {"dataset": "train_dataset", "val_dataset": "eval_dataset", "reward_funcs": "reward_funcs"}


class TrainConfig(Flags):
    """Every flag of a run, with the defaults of its task filled in. Bad values raise `ConfigError`.

    Exactly one of `num_train_epochs` and `train_iters` is set.
    """

    # The extra fields are the flags that plugins declare.
    model_config = ConfigDict(extra="allow")
    _loaded_models: dict[str, Any] = PrivateAttr(default_factory=dict)

    @property
    def loaded_models(self) -> Mapping[str, Any]:
        """The objects behind the flags that were given one. Such a flag holds a name in angle brackets."""
        return self._loaded_models

    @classmethod
    def with_trl_defaults(cls, task: str, **flags: Any) -> Self:
        """For `"dpo"` and `"grpo"`: a config in which the flags that are left out have TRL's defaults."""
        defaults = trl_defaults(task, counts_steps=bool(flags.get("train_iters")))
        return cls.model_validate(defaults | flags | {"task": task})

    def replace(self, **changes: Any) -> Self:
        """A validated copy with `changes`. Defaults that follow from a changed flag are worked out again."""
        given = self.model_dump(exclude_unset=True) | self._loaded_models
        if "generation_batch_size" in given:
            # It was worked out from the batch sizes, which may be about to change.
            given.pop("steps_per_generation", None)
        for pair in _ALTERNATIVES:
            if pair & changes.keys():
                given = {name: value for name, value in given.items() if name not in pair}
        return self.model_validate(given | changes)

    def is_default(self, name: str) -> bool:
        """Whether a flag has the value that it would have if left out."""
        default = FLAGS[name].get_default(call_default_factory=True, validated_data=vars(self))
        return bool(getattr(self, name) == default)

    @model_validator(mode="wrap")
    @classmethod
    def _resolve(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(given, Mapping):
            return validate(given)
        plugins = _as_on_the_command_line("external_plugins", given.get("external_plugins"))
        if not (isinstance(plugins, list) and all(isinstance(path, str) for path in plugins)):
            plugins = []
        load_plugins_for(str(given.get("task")), plugins)
        loaded = {name: given[name] for name in LOADABLE if hasattr(given.get(name), "state_dict")}
        named = {**given, **{name: f"<{_name_of(model)}>" for name, model in loaded.items()}}
        config = with_plugins_if_needed(plugins, lambda: cls._checked(named, validate))
        config._loaded_models = loaded
        return config

    @classmethod
    def _checked(cls, given: Mapping[str, Any], validate: Callable[[Any], Self]) -> Self:
        values = {name: _as_on_the_command_line(name, value) for name, value in given.items()}
        values = {name: value for name, value in values.items() if value is not None or not _is_derived(name)}
        for name in values:
            if name in compat.RENAMED:
                raise ConfigError(f"--{name} is an older name. In a TrainConfig it is {compat.RENAMED[name]}.")
            if name in _ARGUMENTS and _holds_objects(values[name]):
                raise ConfigError(f"A TrainConfig's {name} takes names. Give objects to train() as {_ARGUMENTS[name]}.")
            if name not in FLAGS:
                raise ConfigError(unknown_flag_message(str(name), FLAGS))
        for name, info in PLUGIN_FLAGS.items():
            if name in values or applies(name, str(values.get("task"))):
                values[name] = checked_value(name, info.annotation, values.get(name, info.default))
        try:
            config = validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name, missing = str(first["loc"][0]), first["type"] == "missing"
            raise ConfigError(f"--{name} is missing." if missing else invalid_value_message(name, error)) from None
        implied = _implied(config)
        if implied:
            # Validation fills the instance under construction, so the second pass replaces the first.
            config = validate(values | implied)
        for name, _ in config:
            if (not applies(name, config.task) or needs_generation(name, config)) and not config.is_default(name):
                raise ConfigError(foreign_flag_message(name, config.task, spelled=name))
        for message in conflicts(config):
            raise ConfigError(message)
        return config


def require_inputs(config: TrainConfig) -> None:
    for message in missing_inputs(config):
        raise ConfigError(message)


def load_plugins_for(task: str, plugins: list[str]) -> None:
    """The flags of a task that is not built in are known only once its plugin has registered it."""
    if task not in TASKS:
        load_plugins([str(path) for path in unloaded(plugins) if path.exists()])


def with_plugins(config: TrainConfig) -> TrainConfig:
    """Load the run's plugins, and take in the tasks and flags that were registered after `config` was made."""
    load_plugins(config.external_plugins)
    return config.replace() if config.external_plugins or PLUGIN_FLAGS else config


def applies(name: str, task: str) -> bool:
    return not {task, task_spec(task).base_task}.isdisjoint(declaration(FLAGS[name]).tasks)


def needs_generation(name: str, config: TrainConfig) -> bool:
    """Whether the task would read the flag only under a `--predict_with_generate` that is off."""
    tasks = declaration(FLAGS[name]).generation_only
    return not config.predict_with_generate and task_spec(config.task).base_task in tasks


def foreign_flag_message(name: str, task: str, spelled: str) -> str:
    declared = declaration(FLAGS[name])
    tasks = ", ".join(each for each in declared.tasks if each not in declared.generation_only)
    message = f"--{spelled} does not apply to `{command_of(task)}`; it is a flag of {tasks}. Remove it"
    if not declared.generation_only:
        return f"{message}."
    if cause := cannot_generate(task_spec(task)):
        return f"{message}. This task cannot evaluate by generation either: {cause}."
    return f"{message}, or add --predict_with_generate true to use it in evaluation."


def _as_on_the_command_line(name: str, value: Any) -> Any:
    """What the command line accepts, Python may give too: a path, a lone item for a list, and other spellings."""
    if name not in FLAGS:
        return value
    if container_of(FLAGS[name].annotation) is list and isinstance(value, str | PathLike):
        value = [value]
    if name in ("system", "new_special_tokens"):
        for path in value if isinstance(value, list | tuple) else [value]:
            if isinstance(path, PathLike) and not fspath(path).endswith(".txt"):
                raise ConfigError(f"{name} reads only a .txt file, and {path} is none. Give the file's text instead.")
    if isinstance(value, list | tuple):
        items = [fspath(item) if isinstance(item, PathLike) else item for item in value]
        return [] if name == "report_to" and items == ["none"] else items
    if name in compat.RESPELLED and value is not None:
        word = str(value).lower() if isinstance(value, bool) else str(value).removeprefix("torch.")
        word = compat.RESPELLED[name].get(word, word)
        return None if (name, word) == ("torch_dtype", "none") else word
    return fspath(value) if isinstance(value, PathLike) else value


def _name_of(model: Any) -> str:
    return PurePath(getattr(model, "name_or_path", None) or type(model).__name__).name


def _holds_objects(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return not all(isinstance(each, str | int | float | None) for each in items)


def _is_derived(name: str) -> bool:
    return name in FLAGS and declaration(FLAGS[name]).rule is not None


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
    if c.uses_muon and not c.use_distributed_optimizer:
        implied["use_distributed_optimizer"] = True
    if c.muon_tp_mode != "duplicated":
        implied["muon_tp_mode"] = "duplicated"
    if c.train_iters and c.num_train_epochs:
        implied["num_train_epochs" if c.streaming else "train_iters"] = None
    if "generation_batch_size" in c.model_fields_set and "steps_per_generation" not in c.model_fields_set:
        implied["steps_per_generation"] = max(1, c.generation_batch_size // c.global_batch_size)
    if c.plays_episodes and "loss_scale" not in c.model_fields_set:
        implied["loss_scale"] = "default"
    return implied
