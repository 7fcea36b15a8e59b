"""Trains on real ranks and brings back each step's log line and whole gradients."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.config.train_config import with_plugins
from swift_megatron.engine.gradients import full_gradients
from swift_megatron.models.weights.full_tensors import FullTensorGather
from swift_megatron.parallel.collectives import reduce_metrics
from swift_megatron.parallel.topology import join_ranks
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.dataset_metrics import evaluation_values
from swift_megatron.utils.metrics import MetricWindow, resolve
from tests.support.ranks import run_ranks

TOLERANCE = 1e-4
REWARDS = str(Path(__file__).with_name("rewards.py"))
_SHORT_NAMES = {
    "tp": "tensor_model_parallel_size",
    "sp": "sequence_parallel",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


def make_config(task, model, dataset, **flags):
    """Three fp32 steps of 8 rows in file order. Layout flags may be short: tp, sp, pp, vpp, cp, ep, etp."""
    defaults = {
        "torch_dtype": "float32",
        "global_batch_size": 8,
        "lr": 1e-3,
        "lr_decay_style": "constant",
        # Adam turns a rounding error in a gradient near 0 into a full-size update unless epsilon outweighs it.
        "adam_eps": 1e-4,
        "dataset_shuffle": False,
        "logging_steps": 1,
        "add_version": False,
        "report_to": [],
    }
    if "num_train_epochs" not in flags:
        defaults["train_iters"] = 3
    if flags.get("tuner_type") == "lora":
        defaults["lora_dropout"] = 0.0
    if task in ("grpo", "ppo"):
        defaults |= {"external_plugins": [REWARDS], "reward_funcs": ["low_ids"], "max_completion_length": 6}
        defaults["num_generations"] = 4
    if task == "gkd":
        # With the default seed, the first step takes the dataset's answers and the next two sample.
        defaults["max_completion_length"] = 6
    flags = {_SHORT_NAMES.get(name, name): value for name, value in flags.items()}
    return TrainConfig(task=task, model=str(model), dataset=[str(dataset)], **defaults | flags)


def ranks_needed(config, dp=1):
    dense = config.tensor_model_parallel_size * config.context_parallel_size * dp
    return config.pipeline_model_parallel_size * max(
        dense, config.expert_model_parallel_size * config.expert_tensor_parallel_size
    )


def start_trainer(config):
    """On a rank: a trainer with its weights loaded."""
    config = with_plugins(config)
    setup = Setup.prepare(config, dist.get_world_size())
    trainer = config.task_spec.trainer_class()(setup)
    trainer.load(join_ranks(setup.layout, 180), Path(config.output_dir))
    return trainer


def log_line(trainer, window):
    return evaluation_values(resolve(reduce_metrics(window.state(), trainer.topology.host)), trainer.custom_log)


@dataclass
class Trace:
    """Gradients and weights have Hugging Face or PEFT names; a critic's start with "critic."."""

    lines: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    initial: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    evaluation: dict = field(default_factory=dict)


def _named(role, tensors):
    return {name if role == "policy" else f"{role}.{name}": tensor.cpu() for name, tensor in tensors}


def weights_of(trainer):
    weights = {}
    for role, learner in trainer.learners.items():
        learner.sync_params()
        weights |= _named(
            role, FullTensorGather(learner.model.shards + learner.model.lora_shards, trainer.topology).stream()
        )
    return weights


def trace_on_rank(config, prepare=None):
    trainer = start_trainer(config)
    if prepare:
        prepare(trainer)
    trace = Trace(initial=weights_of(trainer))
    for role, learner in trainer.learners.items():

        def update(step, role=role, learner=learner, original=learner.update):
            trace.gradients[-1] |= _named(role, full_gradients(learner))
            return original(step)

        learner.update = update
    while trainer.step < trainer.total_steps:
        trace.gradients.append({})
        result = trainer.train_step()
        trace.lines.append(log_line(trainer, trainer.metrics) | {"grad_norm": result.grad_norm})
        trainer.metrics = MetricWindow()
    trace.evaluation = log_line(trainer, trainer.evaluate())
    trace.weights = weights_of(trainer)
    return trace if dist.get_rank() == 0 else None


def train(config, dp=1, prepare=None, cuda=False):
    """`prepare(trainer)`, a module-level function, runs on each rank before the first step."""
    return run_ranks(ranks_needed(config, dp), trace_on_rank, config, prepare, cuda=cuda)[0]


def assert_same_tensors(actual, expected, tolerance=TOLERANCE):
    """Each tensor's error is measured against its own norm. One that is all but zero is held to the largest's."""
    assert actual.keys() == expected.keys()
    largest = max(float(tensor.double().norm()) for tensor in expected.values())
    assert largest > 0
    for name, tensor in expected.items():
        error = float((actual[name].double() - tensor.double()).norm())
        assert error <= tolerance * max(float(tensor.double().norm()), 1e-3 * largest), name


def assert_same_run(actual, expected, tolerance=TOLERANCE):
    for line, expected_line in zip(
        [*actual.lines, actual.evaluation], [*expected.lines, expected.evaluation], strict=True
    ):
        assert line["loss"] == pytest.approx(expected_line["loss"], rel=tolerance, abs=1e-6) if line else True
        # Other metrics are differences of log-probs near 100, so they are compared absolutely too.
        assert line == pytest.approx(expected_line, rel=tolerance, abs=tolerance)
    for gradients, expected_gradients in zip(actual.gradients, expected.gradients, strict=True):
        assert_same_tensors(gradients, expected_gradients, tolerance)
    assert all(torch.isfinite(tensor).all() for tensor in actual.weights.values())
