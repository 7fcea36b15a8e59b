"""Whole runs of `run_training` on real ranks, with ways to interrupt them, and readers for what they leave."""

import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from swift_megatron.errors import SwiftMegatronError
from swift_megatron.models.files.manifest import Manifest
from swift_megatron.models.files.shard_files import Shards
from swift_megatron.parallel.stop_requests import StoppedError
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed

SMALL = {"num_hidden_layers": 2}


def resumable(task, model, rows, folder, **flags):
    """Six shuffled steps of 8, with a learning rate that changes at each and dropout wherever there is LoRA."""
    defaults = {"dataset_shuffle": True, "lr_decay_style": "cosine", "lr_warmup_iters": 1}
    defaults |= {"resume_from_checkpoint": "auto", "output_dir": str(folder)}
    if "num_train_epochs" not in flags:
        defaults["train_iters"] = 6
    if flags.get("tuner_type") == "lora":
        defaults |= {"lora_dropout": 0.1, "merge_lora": False}
    return make_config(task, model, rows, **defaults | flags)


def run_on_rank(config, stop_after=None, prepare=None):
    """With `stop_after`, the last rank alone gets SIGTERM during that step."""
    step = BaseMegatronTrainer.train_step

    def interrupted(trainer):
        if trainer.step + 1 == stop_after and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer)

    BaseMegatronTrainer.train_step = interrupted
    if prepare:
        prepare()
    try:
        run_training(config)
    except StoppedError as error:
        assert stop_after and f"after step {stop_after} of" in str(error)
    else:
        assert stop_after is None
    finally:
        BaseMegatronTrainer.train_step = step


def run(config, stop_after=None, dp=1, prepare=None):
    run_ranks(ranks_needed(config, dp), run_on_rank, config, stop_after, prepare)
    return Path(config.output_dir)


def _errors_on_rank(configs):
    errors = []
    for config in configs:
        try:
            run_training(config)
            errors.append(None)
        except SwiftMegatronError as error:
            errors.append(f"exit {error.exit_code}: {error}")
    return errors


def errors_of(*configs):
    """Each command's exit status and message, or None. They run in turn, on one rank."""
    return run_ranks(1, _errors_on_rank, configs)[0]


def stored_tensors(checkpoint):
    """Every whole tensor in the shards: weights, master weights and moments, of every model."""
    shards, tensors = Shards(Manifest.read(checkpoint)), {}
    for key, shape in shards.shapes.items():
        tensors[key] = torch.empty(shape, dtype=shards.dtypes[key])
        shards.read_into(tensors[key], key, (0,) * len(shape))
    return tensors


def hf_tensors(folder):
    tensors = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert tensors
    return tensors


def assert_identical(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


def assert_same_checkpoint(actual, expected):
    assert_identical(hf_tensors(actual), hf_tensors(expected))
    assert_identical(stored_tensors(actual), stored_tensors(expected))
    for key in ("trainer", "optimizers"):
        assert json.dumps(state(actual)[key]) == json.dumps(state(expected)[key])


def state(checkpoint):
    return json.loads((checkpoint / "run_state.json").read_text())


def log(folder):
    """The lines of a run, less their times and memory."""
    clocked = ("iteration", "time", "second", "speed", "memory")
    lines = map(json.loads, (folder / "logging.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not any(word in key for word in clocked)} for line in lines]


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.is_dir())


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
