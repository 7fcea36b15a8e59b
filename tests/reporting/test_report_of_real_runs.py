"""The report's flags, on what a trainer really logs with its default flags."""

import dataclasses
import itertools

import pytest

from swift_megatron.training.run import run_training
from tests.reporting.test_report_attention import found
from tests.support.ranks import run_ranks
from tests.trainers.online.runs import online_config

pytestmark = pytest.mark.medium


def _train(config, cooling):
    """The sampler's temperature falls by `cooling` in each rollout, and the trainer's does not."""
    from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler

    generate, rollouts = BuiltInSampler.generate, itertools.count()

    def drifting(self, requests, params):
        temperature = params.temperature * cooling ** next(rollouts)
        return generate(self, requests, dataclasses.replace(params, temperature=temperature))

    BuiltInSampler.generate = drifting
    return run_training(config)


@pytest.mark.parametrize(
    ("flags", "cooling", "expected"),
    [
        ({"lr": 1e-4}, 1, set()),
        ({"lr": 0.2}, 1, {"Entropy has collapsed", "Most groups give no signal"}),
        ({"lr": 0.2, "log_entropy": True}, 1, {"Entropy has collapsed", "Most groups give no signal"}),
        ({"lr": 1e-4}, 0.95, {"The sampler gap is growing"}),
    ],
    ids=["healthy", "collapsed", "collapsed by the exact entropy", "drifting sampler"],
)
def test_a_real_run_raises_the_flags_of_its_fault(flags, cooling, expected, tiny_model, dataset, tmp_path):
    short = {"train_iters": 24, "global_batch_size": 16, "micro_batch_size": 16, "max_completion_length": 4}
    short |= {"optimizer": "adam", "save_strategy": "no", "logging_steps": 2, "output_dir": str(tmp_path)}
    config = online_config("grpo", tiny_model("llama", num_hidden_layers=1), dataset("grpo"), **short | flags)
    (folder,) = run_ranks(1, _train, config, cooling)
    # A random model seldom ends an answer.
    assert found(folder).keys() - {"Many answers are cut off"} == expected
    assert not found(folder, "unchecked")
