"""What the command lines of `megatron infer` and `megatron eval` share. Imports no torch."""

import copy
import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from swift_megatron.config import ParsedCommand, compat
from swift_megatron.config.command_line.arguments import Arguments, Words, one_word, to_value
from swift_megatron.config.command_line.help import Sections, help_text
from swift_megatron.config.command_line.parsing import parse_arguments
from swift_megatron.config.fields import Declaration, FlagGroup, declaration, flag
from swift_megatron.config.groups import Flags
from swift_megatron.config.groups.model import Dtype
from swift_megatron.config.groups.training import LayoutFlags
from swift_megatron.config.plugin_flags import FLAGS
from swift_megatron.config.tasks import ALL_TASKS, SUPERVISED
from swift_megatron.config.train_config import applies
from swift_megatron.config.wording import as_typed, invalid_value_message, nearest_flag
from swift_megatron.errors import ConfigError
from swift_megatron.inference.trained_model import TrainedModel

Group = TypeVar("Group", bound=FlagGroup)

_SPELLINGS = compat.RENAMED | {"mcore_model": "model", "mcore_adapter": "adapters", "ckpt_dir": "model"}
# The training commands' parser translates these, or notes that they have no effect.
_TRANSLATED = ("bf16", "fp16", "distributed_timeout_minutes", "use_hf")
_ACCEPTED = ("attention_backend", "attn_impl", "use_flash_attn", "model_type", "template", "agent_template", "moe_*")


class ModelChoice(FlagGroup):
    """Flags of training, in words for a model that has been trained."""

    title = "Model"

    model: str | None = flag(
        None, "A model's folder or hub id, an adapter, a checkpoint, or a run's folder for its newest checkpoint."
    )
    adapters: str | None = flag(None, "A LoRA checkpoint or PEFT adapter. Without --model, its own base is loaded.")
    torch_dtype: Dtype | None = flag(None, "Precision of the weights; unset means that of the model or of its run.")
    system: str | None = flag(
        None, "System prompt, or a .txt file that holds it. Unset means the checkpoint's --system, and '' none."
    )
    chat_template: str | None = flag(None, "A Jinja file or a model, whose chat template replaces the model's own.")


def training_flags(patterns: str) -> dict[str, FieldInfo]:
    """Those that match one of the patterns, which are separated by spaces."""
    fields = Flags.model_fields
    return {name: fields[name] for pattern in patterns.split() for name in fields if fnmatchcase(name, pattern)}


MODEL_SECTIONS: Sections = {
    ModelChoice.title: ModelChoice.model_fields
    | training_flags("use_chat_template enable_thinking preserve_thinking response_prefix")
    | training_flags("lora_dtype trust_remote_code rope_scaling max_model_len transformer_impl"),
    "Parallelism": {
        name: info for name, info in LayoutFlags.model_fields.items() if not name.startswith(("overlap", "recompute"))
    }
    | training_flags("ddp_timeout"),
}


@dataclass(frozen=True)
class CommandFlags:
    """The flags of one command.

    Attributes:
        without_effect: ms-swift's flags that change nothing here, each with the reason.
        advice: What to do in place of a flag that is refused.
        spellings: Other names of its flags.
    """

    command: str
    sections: Sections
    without_effect: Mapping[str, str]
    advice: Mapping[str, str]
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return any(name in section for section in self.sections.values())

    def help(self) -> str:
        # Whatever the task that a flag belongs to in training, this command takes it.
        sections = {
            title: {name: _for_every_task(info) for name, info in flags.items()}
            for title, flags in self.sections.items()
        }
        return help_text(("grpo",), min(shutil.get_terminal_size().columns, 120), sections)

    def checked(self, arguments: Arguments, *, has_plugins: bool = False) -> tuple[Words, list[str]]:
        """The given flags under their present names, and notes on those that are left out."""
        flags: Words = {}
        has_plugins |= "external_plugins" in arguments.flags
        notes = [f"--{name}: given more than once, so only the last counts." for name in arguments.repeated]
        for given, words in arguments.flags.items():
            name = _SPELLINGS.get(given, given)
            name = self.spellings.get(name) or _SPELLINGS.get(name, name)
            if name in self.without_effect:
                notes.append(f"--{given}: no effect: {self.without_effect[name]}.")
            elif name in self or _is_passed_on(name, has_plugins=has_plugins):
                if flags.setdefault(name, words) != words:
                    raise ConfigError(f"--{given} and another flag give --{name} different values. Keep one.")
            else:
                raise ConfigError(self._refusal(given, name))
        return flags, notes

    def _refusal(self, given: str, name: str) -> str:
        command = f"`megatron {self.command}`"
        for pattern, advice in self.advice.items():
            if fnmatchcase(name, pattern):
                return f"--{given} does not apply to {command}. {advice}."
        if name in FLAGS or name in compat.SPECIAL:
            return f"--{given} is a flag of training, and does not apply to {command}. Remove it."
        known = [each for section in self.sections.values() for each in section]
        if compat.TRL_NAMES.get(name) in known:
            return f"--{given} is a flag of TRL. The nearest here is --{compat.TRL_NAMES[name]}."
        return f"--{given} is not a flag of {command}.{nearest_flag(name, known) or ' See --help for the list.'}"


def _for_every_task(info: FieldInfo) -> FieldInfo:
    info = copy.copy(info)
    info.metadata = [Declaration(ALL_TASKS, declaration(info).rule)]
    return info


def _is_passed_on(name: str, *, has_plugins: bool) -> bool:
    if name in Flags.model_fields:
        return False
    may_be_plugins = has_plugins and name not in compat.SPECIAL
    return may_be_plugins or name in _TRANSLATED or any(fnmatchcase(name, pattern) for pattern in _ACCEPTED)


def take_group(group: type[Group], flags: Words) -> Group:
    """Takes the flags of a command's own group out of `flags`."""
    fields = group.model_fields
    values = {name: to_value(name, flags.pop(name), fields[name].annotation) for name in fields if name in flags}
    try:
        return group(**values)
    except ValidationError as error:
        raise ConfigError(invalid_value_message(str(error.errors()[0]["loc"][0]), error)) from None


def find_trained(flags: Words) -> TrainedModel:
    model, adapter = (one_word(name, flags[name]) if name in flags else None for name in ("model", "adapters"))
    return TrainedModel.find(model, adapter)


def as_words(value: Any) -> list[str]:
    return [each if isinstance(each, str) else json.dumps(each) for each in (value if type(value) is list else [value])]


def with_inherited(flags: Words, trained: TrainedModel, task: str) -> tuple[Words, list[str]]:
    """`flags` with the model's files and with what its training settles, and a note that says so."""
    given = {*flags, *["torch_dtype"] * bool(flags.keys() & {"bf16", "fp16"})}
    inherited = {
        name: as_words(value)
        for name, value in trained.flags.items()
        if name not in given and applies(name, task) and value != FLAGS[name].default
    }
    for file in inherited.get("system", ()):
        if file.endswith(".txt") and not Path(file).expanduser().is_file():
            raise ConfigError(
                f"{trained.name} was trained with the system prompt in {file}, which is not here. Give it as --system, "
                "or pass --system '' to go without."
            )
    flags = inherited | flags | {"model": [trained.model]}
    if trained.adapter:
        flags["adapters"] = [trained.adapter]
    if flags.get("system") == [""]:
        del flags["system"]
    shown = " ".join(f"--{as_typed([name, *words])}" for name, words in inherited.items())
    return flags, [f"From the run that trained {trained.name}: {shown}"] * bool(inherited)


def resolve(task: str, flags: Words) -> ParsedCommand:
    """As the training command of `task` would."""
    command = task if task in SUPERVISED else "rlhf"
    return parse_arguments(command, Arguments(flags | {"task": [task]}), needs_dataset=False)
