"""Loads a model's tokenizer."""

from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, ModelError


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
    # Given only a config.json, transformers builds a tokenizer that has no words.
    if not tokenizer.encode("a 1", add_special_tokens=False) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"{folder}: no vocabulary found. Copy the model's tokenizer files into the folder.")
    if tokens := [
        token for value in config.new_special_tokens for token in text_or_file(value, "new_special_tokens").split()
    ]:
        tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
    return tokenizer


def text_or_file(value: str, flag: str) -> str:
    """A flag's text, which may be given as the path of a .txt file."""
    if not value.endswith(".txt"):
        return value
    try:
        return Path(value).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"--{flag} {value}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"--{flag} {value}: this is not UTF-8 text. Save the file as UTF-8.") from error
