import sys
import textwrap

import numpy as np
import pytest

from swift_megatron.config import TrainConfig
from swift_megatron.plugins import loader
from swift_megatron.rewards import orm_table, registry
from swift_megatron.rewards.built_in.functions import BUILT_IN
from swift_megatron.rewards.scorer import RewardScorer
from swift_megatron.types import CompletionOutput, Sample
from tests.support.tokenizer import tiny_tokenizer


@pytest.fixture(autouse=True)
def forget_plugins(monkeypatch):
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield
    orm_table.orms.clear()
    orm_table.orms.update(BUILT_IN)
    for name in [name for name in sys.modules if name.partition(".")[0] == "swift"]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<special>"], special_tokens=True)
    return tokenizer


@pytest.fixture
def scorer(tokenizer):
    def scorer(*names, **flags):
        config = TrainConfig(task="grpo", model="x", dataset=["a.jsonl"], reward_funcs=list(names), **flags)
        return RewardScorer(config, tokenizer)

    return scorer


@pytest.fixture
def score(tokenizer):
    """Scores texts as answers to rows 10, 11, ... A column's value of None means that the row lacks it."""

    def score(scorer, texts, truncated=False, **columns):
        samples, completions = [], []
        for index, text in enumerate(texts):
            turns = [{"role": "user", "content": "2+3?"}]
            own = {name: values[index] for name, values in columns.items() if values[index] is not None}
            samples.append(Sample(10 + index, np.ones(1, np.int32), columns={"messages": turns, "prompt": turns} | own))
            tokens = tokenizer.encode(text) + ([] if truncated else [tokenizer.eos_token_id])
            completions.append(
                CompletionOutput(np.array(tokens, np.int32), np.zeros(len(tokens), np.float32), truncated)
            )
        return scorer.score(samples, completions, step=3, total_steps=8)

    return score


@pytest.fixture
def plugin(tmp_path):
    def plugin(source, name="plugin.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return str(path)

    return plugin
