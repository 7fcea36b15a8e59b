"""Users' scripts. Each runs on a rank of its own, so that nothing stays registered in the tests' process."""

import json

import swift_megatron
from swift_megatron.errors import SwiftMegatronError
from tests.support.training import make_config


def train_with_registered_reward(config):
    swift_megatron.register_reward("prompt_length", lambda prompts, **_: [len(each[0]["content"]) for each in prompts])
    return swift_megatron.train(config)


def train_registered_family(config):
    family = swift_megatron.ModelFamily(sliding_window=True)
    swift_megatron.register_model_family("ministral", family)
    return swift_megatron.train(config)


def log_of(folder):
    return [json.loads(line) for line in (folder / "logging.jsonl").read_text().splitlines()]


def outcome(config, *args, **kwargs):
    """The lines of the run's log, or the message that refused it."""
    try:
        return log_of(swift_megatron.train(config, *args, **kwargs))
    except SwiftMegatronError as error:
        return str(error)


def bare(task, model, folder, **flags):
    """Without data and without rewards. `model` may be empty."""
    config = make_config(task, model or "unused", "unused", output_dir=str(folder), save_strategy="no")
    rewards = {"reward_funcs": [], "external_plugins": []} if task == "grpo" else {}
    return config.replace(model=model or None, dataset=[], **rewards | flags)


def column(lines, key="loss"):
    assert not isinstance(lines, str), lines
    return [line[key] for line in lines if key in line]
