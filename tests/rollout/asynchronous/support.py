import json
import os
from pathlib import Path

from swift_megatron.errors import SwiftMegatronError
from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.support.training import ranks_needed

PLUGIN = str(Path(__file__).with_name("plugin.py"))
MULTI_TURN = {"gym_env": "slow", "max_turns": 3}


def _in_turn(runs, prepare):
    if prepare:
        prepare()
    errors = []
    for config, environment in runs:
        os.environ.update(environment)
        try:
            run_training(config)
            errors.append(None)
        except SwiftMegatronError as error:
            errors.append(str(error))
        for name in environment:
            del os.environ[name]
    return errors


def errors_of(*runs, dp=1, prepare=None, cuda=False):
    """Runs each config, or (config, environment variables), in turn on the same ranks. None stands for success."""
    runs = [each if isinstance(each, tuple) else (each, {}) for each in runs]
    first, *others = run_ranks(ranks_needed(runs[0][0], dp), _in_turn, runs, prepare, cuda=cuda)
    assert others == [first] * len(others)
    return first


def run(*runs, **options):
    assert errors_of(*runs, **options) == [None] * len(runs)


def last(config):
    return Path(config.output_dir, f"checkpoint-{config.train_iters}")


def lines(config, name="logging.jsonl"):
    return [json.loads(line) for line in Path(config.output_dir, name).read_text().splitlines()]


def logged(config, key):
    return [line[key] for line in lines(config) if key in line]


def trained_prompts(config):
    return [str(row["prompt"]) for row in lines(config, "completions.jsonl")[:: config.num_generations]]
