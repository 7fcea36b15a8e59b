"""From a training command to its config. Each flag is honoured, translated, noted as unused, or refused."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal

from pydantic import PositiveInt

from swift_megatron.config import compat
from swift_megatron.config.command_line.arguments import Arguments, Words, one_word, read_arguments, to_value
from swift_megatron.config.fields import declaration
from swift_megatron.config.peer_defaults import differing_defaults
from swift_megatron.config.plugin_flags import FLAGS, checked_value
from swift_megatron.config.tasks import SUPERVISED, TASKS, command_of, task_spec, unknown_task_message
from swift_megatron.config.train_config import (
    TrainConfig,
    applies,
    foreign_flag_message,
    load_plugins_for,
    needs_generation,
    require_inputs,
)
from swift_megatron.config.unused import unused_reason
from swift_megatron.config.wording import as_typed, unknown_flag_message
from swift_megatron.errors import ConfigError
from swift_megatron.plugins.loader import unloaded, with_plugins_if_needed

TRAINING_COMMANDS = (*SUPERVISED, "rlhf")

Outcome = Literal["honoured", "translated", "no effect", "ignored"]

# Flags that the config may overrule, and why.
_OVERRULED = {
    "tuner_type": "an adapter is given",
    "sequence_parallel": "--tensor_model_parallel_size is 1",
    "virtual_pipeline_model_parallel_size": "one chunk is an ordinary pipeline",
    "recompute_method": "--recompute_granularity is not full",
    "recompute_num_layers": "--recompute_granularity is not full",
    "use_distributed_optimizer": "Muon's state is always sharded",
    "muon_tp_mode": "matrices are orthogonalised whole, so that no layout changes the update",
    "train_iters": "--num_train_epochs wins",
    "num_train_epochs": "--streaming runs for --train_iters",
}


@dataclass(frozen=True)
class FlagResolution:
    """What became of one flag, named as the user spelled it."""

    flag: str
    outcome: Outcome
    detail: str = ""


@dataclass(frozen=True)
class ParsedCommand:
    """A config, and what became of each given flag."""

    config: TrainConfig
    resolutions: list[FlagResolution]

    @property
    def notes(self) -> list[str]:
        return self.flag_notes + differing_defaults(self.config)

    @property
    def flag_notes(self) -> list[str]:
        """One line for each flag that was not honoured as written; flags with the same outcome share a line."""
        flags: dict[tuple[str, str], list[str]] = {}
        for resolution in self.resolutions:
            if resolution.detail:
                flags.setdefault((resolution.outcome, resolution.detail), []).append(f"--{resolution.flag}")
        return [f"{', '.join(names)}: {outcome}: {detail}." for (outcome, detail), names in flags.items()]


def parse_train_args(command: str, argv: list[str]) -> ParsedCommand:
    """Resolve the arguments of `megatron <command>`, touching no model, data or network."""
    return parse_arguments(command, read_arguments(argv))


def parse_arguments(command: str, arguments: Arguments, *, needs_dataset: bool = True) -> ParsedCommand:
    parsed = with_plugins_if_needed(arguments.flags.get("external_plugins", []), lambda: _parse(command, arguments))
    if needs_dataset and not parsed.config.dataset:
        raise ConfigError("--dataset is missing. Give a data file, a folder or a hub id.")
    return parsed


def _parse(command: str, arguments: Arguments) -> ParsedCommand:
    resolver = _Resolver(command, arguments.flags)
    config = resolver.resolve()
    resolutions = [resolver.resolutions[name] for name in arguments.flags]
    resolutions += [
        FlagResolution(name, "ignored", "given more than once, so only the last counts") for name in arguments.repeated
    ]
    return ParsedCommand(config, resolutions)


class _Resolver:
    def __init__(self, command: str, flags: Words) -> None:
        self.flags, self.plugins = flags, flags.get("external_plugins", [])
        self.resolutions: dict[str, FlagResolution] = {}
        self.values: dict[str, Any] = {}
        # For each field, the flag that set it.
        self.spellings: dict[str, str] = {}
        self.task = self._task(command)

    def resolve(self) -> TrainConfig:
        # Unknown flags go first: after a misspelt --rlhf_type, every flag of that task would look foreign.
        for name, words in sorted(self.flags.items(), key=lambda flag: flag[0] in FLAGS):
            if name not in self.resolutions:
                self.resolutions[name] = self._take(name, words)
        self._resume_old_load()
        self._train_tower_beside_lora()
        config = TrainConfig(task=self.task, **self.values)
        require_inputs(config)
        for field, name in self.spellings.items():
            if needs_generation(field, config):
                raise ConfigError(foreign_flag_message(field, self.task, spelled=name))
            resolved = getattr(config, field)
            if field in _OVERRULED and resolved != checked_value(field, FLAGS[field].annotation, self.values[field]):
                self.resolutions[name] = FlagResolution(
                    name, "translated", f"--{field} {as_typed(resolved)}, as {_OVERRULED[field]}"
                )
            elif reason := unused_reason(field, config):
                self.resolutions[name] = FlagResolution(name, "no effect", reason)
        return config

    def _task(self, command: str) -> str:
        task = "dpo" if command == "rlhf" else command
        # A run's args.json says `task` where a user says `rlhf_type`.
        for name in ("task", "rlhf_type"):
            if name not in self.flags:
                continue
            task = one_word(name, self.flags[name])
            load_plugins_for(task, self.plugins)
            if task not in TASKS:
                _refuse_value("rlhf_type", task)
                # A missing file is reported when the run starts, so that --print_config works without it.
                if not unloaded(self.plugins):
                    raise ConfigError(unknown_task_message(task))
            if (task if task in SUPERVISED else "rlhf") != command:
                raise ConfigError(f"--{name} {task} does not apply to `megatron {command}`. Use `{command_of(task)}`.")
            self.resolutions[name] = FlagResolution(name, "honoured")
        return task

    def _take(self, name: str, words: list[str]) -> FlagResolution:
        field = compat.RENAMED.get(name, name)
        if task_spec(self.task).scalar_head and compat.REWARD_HEAD.get(name) == words:
            return FlagResolution(name, "honoured")
        if field in FLAGS:
            return self._set(name, field, words)
        if name in ("bf16", "fp16"):
            if _checked(name, words, bool):
                return self._set(name, "torch_dtype", [name])
            return FlagResolution(name, "no effect", "--torch_dtype, or else the model, sets the precision")
        if name == "distributed_timeout_minutes":
            return self._set(name, "ddp_timeout", [str(60 * _checked(name, words, PositiveInt))])
        if name == "use_hf":
            if _checked(name, words, bool):
                return FlagResolution(name, "honoured")
            return FlagResolution(name, "translated", "--use_hf true, as hub ids always mean Hugging Face")
        for accepted in compat.ACCEPTED:
            if field in accepted.flags:
                _checked(name, words, accepted.flags[field])
                return FlagResolution(name, "no effect", accepted.note)
        for feature in compat.UNSUPPORTED + (() if self._ignores_unknown else compat.SKIPPABLE):
            for pattern, off in feature.flags.items():
                if not fnmatchcase(name, pattern):
                    continue
                if (" ".join(words).lower() or "true") in off:
                    return FlagResolution(name, "no effect", "this value leaves an unsupported feature off")
                shown = [name] if name == "hub_token" else [name, *words]
                raise ConfigError(f"--{as_typed(shown)} is refused: {feature.reason}.")
        return self._unknown(name)

    def _set(self, name: str, field: str, given: list[str]) -> FlagResolution:
        text = " ".join(given).lower()
        if text in compat.ACCEPTED_BY_EVERY_TASK.get(field, ()) and (text == "none" or not applies(field, self.task)):
            return FlagResolution(name, "no effect", "this value asks for nothing")
        if not applies(field, self.task):
            raise ConfigError(foreign_flag_message(field, self.task, spelled=name))
        words = [compat.RESPELLED.get(field, {}).get(word, word) for word in given]
        for word in words:
            _refuse_value(field, word)
        value = to_value(name, words, FLAGS[field].annotation)
        if field == "report_to" and value == ["none"]:
            value = []
        if field in self.values and self.values[field] != value:
            raise ConfigError(f"--{self.spellings[field]} and --{name} give --{field} different values. Keep one.")
        self.values[field], self.spellings[field] = value, name
        if (field, words) == (name, given):
            return FlagResolution(name, "honoured")
        return FlagResolution(name, "translated", f"--{as_typed([field, *words])}")

    @property
    def _ignores_unknown(self) -> bool:
        return _checked("ignore_args_error", self.flags.get("ignore_args_error", ["false"]), bool)

    def _unknown(self, name: str) -> FlagResolution:
        # A plugin that is not loaded yet may declare it.
        if self._ignores_unknown and not any(path.exists() for path in unloaded(self.plugins)):
            return FlagResolution(name, "ignored", "unknown, and --ignore_args_error is on")
        known = [field for field in FLAGS if applies(field, self.task) and field != "task"]
        if "predict_with_generate" not in self.flags:
            base = task_spec(self.task).base_task
            known = [field for field in known if base not in declaration(FLAGS[field]).generation_only]
        known += [*compat.RENAMED, "bf16", "fp16", *(flag for accepted in compat.ACCEPTED for flag in accepted.flags)]
        if self.task not in SUPERVISED:
            known.append("rlhf_type")
        raise ConfigError(unknown_flag_message(name, known))

    def _train_tower_beside_lora(self) -> None:
        if (name := self.spellings.get("tuner_type")) and self.flags[name] == ["lora_llm"]:
            self.values.setdefault("lora_full_vit", True)
            detail = f"--tuner_type lora --lora_full_vit {as_typed(self.values['lora_full_vit'])}"
            self.resolutions[name] = FlagResolution(name, "translated", detail)

    def _resume_old_load(self) -> None:
        """In ms-swift 3.x --finetune was off unless given, so --load alone resumed a run."""
        for name in ("load", "adapter_load"):
            if name in self.flags and "finetune" not in self.flags:
                self.values["finetune"] = False
                detail = f"{self.resolutions[name].detail} --finetune false, which resumes that run, as in ms-swift 3.x"
                self.resolutions[name] = FlagResolution(name, "translated", detail)


def _refuse_value(name: str, word: str) -> None:
    if reason := compat.UNSUPPORTED_VALUES.get((name, word)):
        raise ConfigError(f"--{name} {word} is refused: {reason}.")


def _checked(name: str, words: list[str], annotation: Any) -> Any:
    return checked_value(name, annotation, to_value(name, words, annotation))
