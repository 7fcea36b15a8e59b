"""Runs GRPO or PPO on ranks and brings back the rollouts too, for an oracle to train on."""

import json
from dataclasses import dataclass

import pytest

from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.run import run_training
from tests.support.fixed_sampler import use_fixed_completions
from tests.support.ranks import run_ranks
from tests.support.training import (
    TOLERANCE,
    Trace,
    assert_same_tensors,
    make_config,
    ranks_needed,
    start_trainer,
    trace_on_rank,
)
from tests.trainers.online import rewards

# An oracle repeats these updates exactly, and they move ratios far enough to be clipped.
PLAIN_SGD = {"optimizer": "sgd", "sgd_momentum": 0.0, "weight_decay": 0.0, "clip_grad": 0.0, "lr": 0.03}


@dataclass
class Run:
    """`rollouts` holds the groups of each call to the sampler, the evaluation's last. `trace` is None beyond rank 0."""

    trace: Trace
    rollouts: list


def cases(names, quick):
    """Parameters of which all but `quick` are slow."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def online_config(task, model, dataset, **flags):
    defaults = {"external_plugins": [rewards.__file__], "reward_funcs": ["low_share"], "micro_batch_size": 4}
    return make_config(task, model, dataset, **defaults | flags)


def run_on_rank(config, prepare):
    rollouts = []

    def record(trainer):
        if prepare:
            prepare(trainer)
        sample = trainer.rollouts.sample

        def recorded(*arguments):
            rollouts.append(sample(*arguments))
            return rollouts[-1]

        trainer.rollouts.sample = recorded

    return Run(trace_on_rank(config, record), rollouts)


def run_everywhere(config, dp=1, prepare=use_fixed_completions):
    """Each rank's run. `prepare=None` leaves the built-in sampler in place."""
    return run_ranks(ranks_needed(config, dp), run_on_rank, config, prepare)


def run(config, dp=1, prepare=use_fixed_completions):
    return run_everywhere(config, dp, prepare)[0]


def _start_without_weights(config):
    def load_model(*_, **__):
        raise AssertionError("weights were about to load")

    BaseMegatronTrainer.load_model = load_model
    start_trainer(config)


def assert_refused_before_weights_load(config, error, message):
    with pytest.raises(error, match=message):
        run_ranks(1, _start_without_weights, config)


def assert_matches(trace, lines, gradients):
    """Every key of an oracle's `lines`, which end with the evaluation if there was one, and every gradient."""
    own = [*trace.lines, trace.evaluation] if trace.evaluation else trace.lines
    for line, expected in zip(own, lines, strict=True):
        assert {key: line.get(key) for key in expected} == pytest.approx(expected, rel=TOLERANCE, abs=1e-5)
    for actual, expected in zip(trace.gradients, gradients, strict=True):
        assert_same_tensors(actual, expected)


def assert_resumes_exactly(config, folder):
    """From the checkpoint of step 1 to the same losses and the same bytes of weights after step 3."""
    whole, resumed = folder / "whole", folder / "resumed"
    run_ranks(1, run_training, config.replace(save_steps=1, output_dir=str(whole)))
    start = {"resume_from_checkpoint": str(whole / "checkpoint-1"), "output_dir": str(resumed)}
    run_ranks(1, run_training, config.replace(save_steps=1, **start))

    def outcome(run):
        lines = map(json.loads, (run / "logging.jsonl").read_text().splitlines())
        steps = [(line["loss"], line["grad_norm"]) for line in lines if line["step"] > 1]
        return steps, (run / "checkpoint-3" / "model.safetensors").read_bytes()

    steps, weights = outcome(whole)
    assert len(steps) == 2 and all(grad_norm for _, grad_norm in steps)
    assert outcome(resumed) == (steps, weights)
