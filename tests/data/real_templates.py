"""Published chat templates, each on a small tokenizer that has the template's control tokens."""

import importlib.util
import re
from datetime import date
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from tokenizers import AddedToken

from swift_megatron.data.tokenize.encoder import RowEncoder
from tests.data.conftest import make_config
from tests.support.tokenizer import tiny_tokenizer

TRL = Path(importlib.util.find_spec("trl").submodule_search_locations[0], "chat_templates")
OUTSIDE = next((path for up in Path(__file__).parents if (path := up / "shared" / "templates").is_dir()), None)
PATHS = {path.stem: path for folder in (TRL, OUTSIDE) if folder for path in sorted(folder.glob("*.jinja"))}
EOS = "</s>"
_CONTROL = re.compile(
    r"<\|[\w▁:]+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]|\[\|\w+\|\]|<(?:start|end)_of_\w+>|<\|\w+>|<\w+\|>|</?assistant>"
)


def real_tokenizer(name):
    """As for a base model, EOS is not the template's end of turn unless the template writes `eos_token`."""
    if name not in PATHS:
        pytest.skip(f"the template {name} is not here")
    source = PATHS[name].read_text(encoding="utf-8")
    tokenizer = tiny_tokenizer(source)
    controls = [EOS, "<s>", *sorted(set(_CONTROL.findall(source)))]
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in controls], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.bos_token, tokenizer.eos_token = "<s>", EOS
    return tokenizer


def encode(tokenizer, row, kind="completion", max_length=10**6, **flags):
    return RowEncoder(make_config(kind, **flags), tokenizer, kind, max_length).encode(row)


def text_of(tokenizer, messages, **arguments):
    """transformers' render, on the day that training gives a template."""
    with mock.patch("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: date(2024, 7, 26))):
        return tokenizer.apply_chat_template(messages, tokenize=False, **arguments)


def prompt_of(tokenizer, messages, **arguments):
    return text_of(tokenizer, messages, add_generation_prompt=True, **arguments)
