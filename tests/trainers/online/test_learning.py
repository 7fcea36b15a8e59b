"""The whole loop with the built-in sampler: rewards rise, and the sampler always has the trainer's weights."""

import pytest

from swift_megatron.utils.metrics import maximum
from tests.trainers.online.runs import run

slow = pytest.mark.slow
# A frozen random head leaves the layers little to gain.
LORA = {"tuner_type": "lora", "target_modules": ["all-linear", "lm_head"]}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
GRPO_LAYOUTS = [
    pytest.param(1, {}, id="one rank"),
    pytest.param(1, LORA, id="lora", marks=slow),
    pytest.param(1, {"tp": 2}, id="tp2", marks=slow),
    pytest.param(1, {"pp": 2}, id="pp2", marks=slow),
    pytest.param(2, {}, id="dp2", marks=slow),
    pytest.param(1, {"tp": 2, "sp": True, "cp": 2, **LORA, **RECOMPUTE}, id="tp2 sp cp2 lora recompute", marks=slow),
    pytest.param(1, {"pp": 2, "vpp": 2, "max_tokens_per_microbatch": 40}, id="pp2 vpp2 token budget", marks=slow),
    pytest.param(2, {"ep": 2, "overlap_grad_reduce": True, "overlap_param_gather": True}, id="ep2 overlap", marks=slow),
]


def log_the_largest_gap(trainer):
    correct = trainer.importance_weights

    def measured(batch, old):
        weights, metrics = correct(batch, old)
        return weights, metrics | {"largest_gap": maximum((old - batch.sampled).abs())}

    trainer.importance_weights = measured


def assert_learns_from_fresh_rollouts(trace):
    # A random model earns about 0.36.
    assert trace.lines[0]["reward"] < 0.5 and trace.evaluation["reward"] > 0.7
    assert max(line["largest_gap"] for line in [*trace.lines, trace.evaluation]) < 1e-4


@pytest.fixture
def flags(dataset):
    sizes = {"global_batch_size": 16, "micro_batch_size": 8, "max_completion_length": 4, "train_iters": 20}
    return sizes | {"lr": 1e-2, "val_dataset": [str(dataset("grpo", 8, 1))]}


@pytest.mark.parametrize(("dp", "layout"), GRPO_LAYOUTS)
@pytest.mark.medium
def test_grpo_raises_the_held_out_reward(dp, layout, flags, configure, tiny_model):
    model = tiny_model("qwen2_moe" if "ep" in layout else "llama", num_hidden_layers=4 if "vpp" in layout else 2)
    config = configure(model=model, beta=0.0, **flags | layout)
    assert_learns_from_fresh_rollouts(run(config, dp, log_the_largest_gap).trace)


@slow
@pytest.mark.parametrize("layout", [{"pp": 2}, LORA], ids=["pp2", "lora"])
def test_ppo_raises_the_held_out_reward(layout, flags, configure):
    config = configure("ppo", num_ppo_epochs=1, kl_coef=0.005, **flags | layout)
    trace = run(config, prepare=log_the_largest_gap).trace
    assert_learns_from_fresh_rollouts(trace)
    assert trace.evaluation["critic/values_mean"] > 0.4
