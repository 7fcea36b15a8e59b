"""Reading flags from a command line and from a YAML or JSON file. What they mean is decided elsewhere."""

import json
import re
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from swift_megatron.config.fields import container_of
from swift_megatron.config.train_config import TrainConfig
from swift_megatron.config.wording import as_typed
from swift_megatron.errors import ConfigError

# Each flag with the words that follow it.
Words = dict[str, list[str]]

MAX_FILE_BYTES = 1 << 20
_MAX_DEPTH, _MAX_TOKENS = 32, 50_000
_OPENING = (
    *(yaml.FlowSequenceStartToken, yaml.FlowMappingStartToken),
    *(yaml.BlockSequenceStartToken, yaml.BlockMappingStartToken),
)
_CLOSING = (yaml.FlowSequenceEndToken, yaml.FlowMappingEndToken, yaml.BlockEndToken)
# YAML reads 1:30:00 as a number, at a cost that grows with the square of its length.
_BASE_60 = re.compile(r"[-+\d:_.]{1000,}")
_FLAG = re.compile(r"--([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)


@dataclass
class Arguments:
    """A file's flags, overridden by the command line's, and the file's `ENV` map."""

    flags: Words = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    repeated: list[str] = field(default_factory=list)


def read_arguments(argv: list[str]) -> Arguments:
    arguments = Arguments()
    if argv and argv[0].lower().endswith((".yaml", ".yml", ".json")) and not argv[0].startswith("--"):
        arguments, argv = _read_file(Path(argv[0])), argv[1:]
    typed: Words = {}
    words: list[str] | None = None
    for word in argv:
        if match := _FLAG.fullmatch(word):
            name = match[1].replace("-", "_")
            if name in typed:
                arguments.repeated.append(name)
            words = typed[name] = [] if match[2] is None else [match[2]]
        elif words is None:
            raise ConfigError(
                f"{as_typed(word)} is not a flag. Flags start with --, and only a .yaml or .json file may come first."
            )
        else:
            words.append(word)
    arguments.flags |= typed
    return arguments


def to_value(name: str, words: list[str], annotation: Any) -> Any:
    """Give a flag's words the shape of its type. pydantic converts and checks what is inside."""
    options = typing.get_args(annotation)
    # Free text stays literal: a system prompt may well be "None".
    if type(None) in options and str not in options and [word.lower() for word in words] in (["none"], ["null"]):
        return None
    if container_of(annotation) is list:
        return words
    if bool in (annotation, *options) and not words:
        return True
    word = one_word(name, words)
    if container_of(annotation) is dict:
        try:
            return json.loads(word)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"""--{name} takes a JSON object, such as '{{"a": "b"}}': {error}.""") from None
    # pydantic converts no text for a Literal of numbers.
    return next((option for option in options if isinstance(option, int) and json.dumps(option) == word), word)


def one_word(name: str, words: list[str]) -> str:
    if not words:
        raise ConfigError(f"--{name} needs a value.")
    if len(words) > 1:
        raise ConfigError(
            f"--{name} takes one value but got {len(words)}: {as_typed(words)}. "
            "Quote a value that has spaces, and start each flag with --."
        )
    return words[0]


def _read_file(path: Path) -> Arguments:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over 1 MiB, too large for a file of flags. Give data with --dataset.")
        text = path.read_text(encoding="utf-8-sig")
        content = json.loads(text) if path.suffix.lower() == ".json" else _read_yaml(text)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"Cannot read the flags in {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} must map flag names to values, such as `lr: 1e-5`.")
    env = content.pop("ENV", None) or {}
    if not isinstance(env, dict) or any(isinstance(value, list | dict) for value in env.values()):
        raise ConfigError(f"ENV in {path} must map variable names to values, such as `NPROC_PER_NODE: 2`.")
    if "task" in content:
        # A run's args.json spells out every default; dropping them lets the command line change what they follow.
        earlier = TrainConfig.model_validate(content)
        content = {name: value for name, value in earlier if name == "task" or not earlier.is_default(name)}
        content |= {name: "none" for name in earlier.model_extra or () if content.get(name, "") is None}
    flags = {
        name.replace("-", "_"): [_word(path, name, item) for item in (value if isinstance(value, list) else [value])]
        for name, value in content.items()
        if value is not None
    }
    return Arguments(flags, {name: _word(path, name, value) for name, value in env.items()})


def _read_yaml(text: str) -> Any:
    """Scalars stay as written, since YAML would make `no` a boolean and `007` a number."""
    _refuse_costly_yaml(text)
    literal, typed = yaml.load(text, yaml.BaseLoader), yaml.safe_load(text)
    if not isinstance(typed, dict):
        return typed
    for name, value in typed.items():
        if value is None or (isinstance(value, dict) and name not in ("ENV", "columns")):
            literal[str(name)] = value
    return literal


def _refuse_costly_yaml(text: str) -> None:
    """Before parsing, since each of these takes the parser time out of all proportion to the file's size."""
    depth = 0
    for count, token in enumerate(yaml.scan(text)):
        depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
        if isinstance(token, yaml.AliasToken):
            raise ValueError("aliases (*name) are not supported; write the value out.")
        if depth > _MAX_DEPTH:
            raise ValueError(f"line {token.start_mark.line + 1} is nested more than {_MAX_DEPTH} deep.")
        if count > _MAX_TOKENS:
            raise ValueError("it has too many entries for a file of flags. Give data with --dataset.")
        if isinstance(token, yaml.ScalarToken) and _BASE_60.fullmatch(token.value):
            raise ValueError(f"line {token.start_mark.line + 1} has a number that is too long.")


def _word(path: Path, name: str, value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"{name} in {path} must hold only JSON values: {error}.") from None
