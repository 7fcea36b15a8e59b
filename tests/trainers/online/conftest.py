import functools
import json

import pytest

from tests.trainers.online.mock_teacher import MockTeacher
from tests.trainers.online.runs import online_config


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model("llama", num_hidden_layers=2)


@pytest.fixture
def configure(model, dataset):
    """`configure(task, **flags)` for the two-layer model and 24 prompts."""

    def build(task="grpo", model=model, rows=None, **flags):
        return online_config(task, model, rows or dataset("grpo"), **flags)

    return build


@pytest.fixture(scope="session")
def reward_model(tiny_model, tmp_path_factory):
    """`reward_model(other_tokenizer, template)` is the folder of a random model with a scalar head."""

    @functools.cache
    def build(other_tokenizer=False, template=None):
        import torch
        import transformers

        source, folder = tiny_model("llama", seed=5, num_hidden_layers=2), tmp_path_factory.mktemp("scorer")
        torch.manual_seed(5)
        transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=1).save_pretrained(folder)
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
        tokenizer.chat_template = template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
        if other_tokenizer:
            stored = json.loads((folder / "tokenizer.json").read_text())
            tokens = [token for token, index in stored["model"]["vocab"].items() if index > 2]
            stored["model"]["vocab"] |= {token: index for index, token in enumerate(reversed(tokens), 3)}
            (folder / "tokenizer.json").write_text(json.dumps(stored))
        return folder

    return build


@pytest.fixture(scope="session")
def teacher(tiny_model):
    return tiny_model("qwen2", seed=7, num_hidden_layers=4)


@pytest.fixture
def serve():
    """`serve(folder, **limits)` starts a `MockTeacher`."""
    started = []

    def start(folder, **limits):
        started.append(MockTeacher(folder, **limits))
        return started[-1]

    yield start
    for each in started:
        each.stop()
