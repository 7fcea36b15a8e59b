"""What runs on the ranks. Starting ranks costs more than training, so one set runs several configs in turn."""

import functools
from pathlib import Path

from tests.models.support import assert_replicas_identical
from tests.support.fixed_sampler import use_fixed_completions
from tests.support.models import save_tiny_model
from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, trace_on_rank

ONLINE = ("grpo", "ppo", "gkd")
_TASK_FLAGS = {"grpo": {"beta": 0.1, "log_entropy": True}, "ppo": {"num_ppo_epochs": 2, "log_entropy": True}}


@functools.cache
def _teacher_of(model):
    """Of another width, depth and vocabulary. It lies beside the student, so every layout has the same one."""
    folder = Path(f"{model}-teacher")
    return str(save_tiny_model(folder, "qwen3", 1, hidden_size=48, num_hidden_layers=6, vocab_size=400))


def task_config(task, model, dataset, **flags):
    """Three steps, and three validation rows, which fill no batch."""
    if task in ONLINE:
        flags = {name: value for name, value in flags.items() if not name.startswith("packing")}
    defaults = {"val_dataset": [str(dataset(task, 3, 1))]} | _TASK_FLAGS.get(task, {})
    if task == "gkd":
        defaults |= {"teacher_model": _teacher_of(model), "sft_alpha": 0.5}
    return make_config(task, model, dataset(task), **defaults | flags)


def _trace(config, change):
    trainers = []

    def prepare(trainer):
        trainers.append(trainer)
        if config.task in ONLINE:
            use_fixed_completions(trainer)
        if change:
            change(trainer)

    trace = trace_on_rank(config, prepare)
    assert_replicas_identical(trainers[0])
    return trace


def _trace_each(configs, change):
    return [_trace(config, change) for config in configs]


def train_each(configs, dp=1, change=None, cuda=False):
    """A trace for each config, on fixed completions. `change(trainer)` runs on each rank before the first step."""
    return run_ranks(ranks_needed(configs[0], dp), _trace_each, configs, change, cuda=cuda)[0]


def evaluate_between_steps(trainer):
    train_step = trainer.train_step

    def step():
        if trainer.step == 1:
            trainer.evaluate()
        return train_step()

    trainer.train_step = step
