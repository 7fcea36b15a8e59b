import json

import pytest

from swift_megatron.config import TrainConfig
from swift_megatron.data.prepare import prepare_data
from tests.support.tokenizer import tiny_tokenizer

TASKS = {"text": "pt", "completion": "sft", "pair": "dpo", "labelled": "kto", "prompt": "grpo"}


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIFT_MEGATRON_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("SWIFT_MEGATRON_LAUNCH_ID", raising=False)


@pytest.fixture(scope="session")
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def write(tmp_path):
    """Writes rows as JSONL, or text and bytes as they are."""

    def write(content, name="rows.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return write


def make_config(kind="completion", dataset=("rows.jsonl",), **flags):
    if kind == "prompt":
        flags["reward_funcs"] = ["format"]
    if flags.get("streaming"):
        flags["train_iters"] = 1
    return TrainConfig(**{"task": TASKS[kind], "model": "model", "dataset": list(dataset)} | flags)


@pytest.fixture
def prepare(write, tokenizer):
    """Prepares a list of rows, or the datasets that a string or a tuple names."""

    def prepare(data, kind="completion", *, tokenizer=tokenizer, max_length=4096, **flags):
        names = [write(data)] if isinstance(data, list) else [data] if isinstance(data, str) else data
        return prepare_data(make_config(kind, names, **flags), tokenizer, kind, max_length)

    return prepare
