"""An evaluation samples the same completions, and so has the same pass rates, in every layout."""

import pytest

from tests.rollout.asynchronous.support import lines, run
from tests.trainers.generation.support import GENERATE, SAMPLES, assert_log_follows_from_samples, configure

LAYOUTS = {
    "dp": {"dp": 2, "micro_batch_size": 1},
    "tp-sp": {"tp": 2, "sp": True, "sampler_max_sequences": 3},
    "pp-vpp": {"pp": 2, "vpp": 2, "micro_batch_size": 2},
    "cp": {"cp": 2},
    "ep": {"ep": 2},
}
TASKS = {"dpo": {"reference_pass": "inline"}, "grpo": {"eval_temperature": 1.2}}


@pytest.fixture(scope="module")
def run_each_task(tiny_model, dataset, tmp_path_factory):
    def train(dp=1, **layout):
        model, common = (
            tiny_model("qwen2_moe", num_hidden_layers=4),
            GENERATE | {"num_generations_eval": 4, "train_iters": 1},
        )
        configs = [
            configure(
                task,
                model,
                dataset(task),
                [dataset(task, 7, 1)],
                tmp_path_factory.mktemp(task),
                **common | flags | layout,
            )
            for task, flags in TASKS.items()
        ]
        run(*configs, dp=dp)
        return configs

    return train


@pytest.fixture(scope="module")
def on_one(run_each_task):
    return run_each_task()


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_pass_rates_are_those_of_one_rank(layout, run_each_task, on_one):
    for config, expected in zip(run_each_task(**LAYOUTS[layout]), on_one, strict=True):
        assert_log_follows_from_samples(config)
        assert lines(config, SAMPLES) == lines(expected, SAMPLES)
        [line], [expected_line] = lines(config), lines(expected)
        assert 0 < line["eval_pass@1"] < line["eval_pass@4"]
        for key in ("eval_pass@1", "eval_pass@4", "eval_reward"):
            assert line[key] == expected_line[key]
