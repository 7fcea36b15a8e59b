"""Loads a model's tokenizer, and the template of `--chat_template`."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.formats import text_template
from swift_megatron.data.chat.template import MARK, message
from swift_megatron.data.formats.turns import BadRow
from swift_megatron.errors import ConfigError, ModelError

_TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".json", ".txt")
_MAX_TEMPLATE_BYTES = 4 << 20


def load_tokenizer(config: TrainConfig, folder: Path) -> Any:
    """The tokenizer in a local model folder, with `--new_special_tokens` added."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=config.trust_remote_code)
    except Exception as error:  # transformers and tokenizers raise many types, bare Exception among them.
        cause = str(error).strip().partition("\n")[0]
        remedy = (
            "Pass --trust_remote_code true if you trust the code in this folder."
            if "trust_remote_code" in str(error)
            else "The folder needs the model's tokenizer.json and tokenizer_config.json."
        )
        raise ModelError(f"{folder}: the tokenizer cannot be loaded ({cause}). {remedy}") from error
    # Given only a config.json, transformers builds a tokenizer with an empty vocabulary.
    if not tokenizer.encode("a 1", add_special_tokens=False) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{folder}: no vocabulary found. Copy the model's tokenizer files into the folder.")
    if tokens := [
        token for value in config.new_special_tokens for token in text_or_file(value, "new_special_tokens").split()
    ]:
        tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
    return tokenizer


def use_chat_template(config: TrainConfig, tokenizer: Any, find_model: Callable[[str], Path]) -> None:
    """Give the tokenizer the template that `--chat_template` names, if it names one."""
    name = config.chat_template
    if name is None or not config.use_chat_template:
        return
    path = Path(name).expanduser()
    if os.path.isfile(path) or (path.suffix.lower() in _TEMPLATE_SUFFIXES and not os.path.isdir(path)):
        source = _read_template(path)
    elif "{%" in name or "{{" in name or not name:
        raise ConfigError("--chat_template takes a file or a model, not a template's text. Save the text in a file.")
    else:
        source = load_tokenizer(config, find_model(name)).chat_template
    default = source.get("default") if isinstance(source, dict) else source
    if not default or not isinstance(default, str):
        raise ConfigError(f"--chat_template {name} holds no chat template. Give a Jinja file or a chat model.")
    try:
        shows_turns = MARK in text_template(tokenizer, default).render([message("user", MARK)], generation_prompt=True)
    except BadRow as error:
        raise ConfigError(f"--chat_template {name} cannot render a user turn ({error.detail}). Repair it.") from None
    if not shows_turns:
        raise ConfigError(f"--chat_template {name} does not show the turns' text. Give a Jinja chat template.")
    tokenizer.chat_template = source


def _read_template(path: Path) -> Any:
    """A Jinja file, or the `chat_template` of a JSON file such as tokenizer_config.json."""
    if os.path.isfile(path) and path.stat().st_size > _MAX_TEMPLATE_BYTES:
        raise ConfigError(f"--chat_template {path} is over 4 MiB, too large for a template. Give a Jinja file.")
    text = _read_text(str(path), "chat_template")
    if path.suffix.lower() != ".json":
        return text
    try:
        source = json.loads(text)["chat_template"]
        return {each["name"]: each["template"] for each in source} if isinstance(source, list) else source
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def text_or_file(value: str, flag: str) -> str:
    """A flag's text, which may be given as the path of a .txt file."""
    return _read_text(value, flag) if value.endswith(".txt") else value


def _read_text(value: str, flag: str) -> str:
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"--{flag} {value}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"--{flag} {value}: this is not UTF-8 text. Save the file as UTF-8.") from error
