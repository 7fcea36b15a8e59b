"""The trainer under router replay, with experts that it would not have chosen."""

import json

import numpy as np
import pytest

from swift_megatron.errors import ConfigError, RunError
from tests.support.episodes import comparable
from tests.support.fixed_sampler import use_fixed_completions
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run, assert_same_tensors, ranks_needed, start_trainer
from tests.trainers.online.runs import PLAIN_SGD, assert_refused_before_weights_load, online_config
from tests.trainers.router_replay.forcing import force_experts, grpo_in_float64
from tests.trainers.router_replay.watching import watch

medium, slow = pytest.mark.medium, pytest.mark.slow
MISMATCH = "router_replay/mismatch"
FULL = {"recompute_granularity": "full"}
LAYOUTS = {
    "ep2-pp2": {"ep": 2, "pp": 2},
    "tp2-sp-recompute": {"tp": 2, "sp": True} | FULL,
    "cp2": {"cp": 2},
    "vpp2-recompute": {"pp": 2, "vpp": 2, "micro_batch_size": 2} | FULL,
    "unshared-selective": {"share_prompts": False, "recompute_granularity": "selective"},
    "token-budget": {"max_tokens_per_microbatch": 64},
}


@pytest.fixture
def configure(tiny_model, dataset):
    def build(mode="R3", task="grpo", family="qwen3_moe", options=None, **flags):
        defaults = PLAIN_SGD | {"router_replay_mode": mode, "train_iters": 2}
        defaults |= {"beta": 0.0, "loss_type": ["grpo"], "scale_rewards": "none"} if task == "grpo" else {}
        return online_config(task, tiny_model(family, **options or {}), dataset("grpo"), **defaults | flags)

    return build


def assert_first_step_equals_float64(config, run):
    gradients, differing = grpo_in_float64(config, [each for each in run.episodes if each[0] == 0])
    assert differing > 0.3
    assert run.trace.lines[0][MISMATCH] == pytest.approx(differing, abs=2e-3)
    assert_same_tensors(run.trace.gradients[0], gradients)


@medium
def test_ep2_pp2_equals_one_rank_and_float64(configure):
    one, split = watch(configure(), force_experts), watch(configure(**LAYOUTS["ep2-pp2"]), force_experts)

    assert_first_step_equals_float64(configure(), split)
    assert_same_run(comparable(split.trace), comparable(one.trace))
    assert split.passes["training"] == one.passes["training"]
    assert any(len(choices) == 2 for choices in split.passes["training"].values()), "a prompt was routed in two ways"
    # Layer 1 is dense, so the first stage has one router and the second two. A replica has half of the samples.
    assert [{(each.dtype, each.shape[1]) for each in held} for held in split.held] == [
        {(np.dtype(np.uint8), layers)} for layers in (1, 1, 2, 2)
    ]


@slow
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "ep2-pp2"])
def test_every_layout_equals_one_rank(layout, configure):
    flags = {"moe_aux_loss_coeff": 0.1, "num_iterations": 2}
    one, split = (watch(configure(**flags, **each), force_experts) for each in ({}, LAYOUTS[layout]))

    assert_same_run(comparable(split.trace), comparable(one.trace))
    assert split.passes["training"] == one.passes["training"]


@slow
@pytest.mark.parametrize("family", ["qwen2_moe", "deepseek_v3", "minimax_m2", "gpt_oss", "gemma4_text-moe"])
def test_every_kind_of_router_weighs_forced_experts_as_transformers_does(family, configure):
    config = configure(family=family, train_iters=1)
    assert_first_step_equals_float64(config, watch(config, force_experts))


@slow
def test_more_than_256_experts_travel_as_int16(configure):
    options = {"num_experts": 320, "num_hidden_layers": 1}
    config = configure(options=options, train_iters=1)
    run = watch(config, force_experts)

    assert {each.dtype for each in run.held[0]} == {np.dtype(np.int16)}
    assert max(each.max() for each in run.held[0]) > 255
    assert_first_step_equals_float64(config, run)


@slow
def test_reference_and_critic_route_freely(configure):
    flags = {"task": "ppo", "num_ppo_epochs": 1, "train_iters": 1}
    run, free = watch(configure(**flags), force_experts), watch(configure("disabled", **flags), use_fixed_completions)

    assert run.passes["reference"] == free.passes["reference"] and run.passes["critic"] == free.passes["critic"]
    assert run.passes["training"] == run.passes["scoring"] != free.passes["training"]


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(FULL, marks=medium),
        pytest.param({"tp": 2, "sp": True, "cp": 2}, marks=slow),
        pytest.param({"ep": 2, "pp": 2, "vpp": 2, "micro_batch_size": 2}, marks=slow),
    ],
)
def test_r2_keeps_the_old_policys_experts_while_the_routers_move(flags, configure):
    run = watch(configure("R2", num_iterations=2, lr=0.5, **flags), use_fixed_completions)

    old = {key[1:]: choices for key, choices in run.passes["scoring"].items()}
    for step in (0, 1):
        assert {key[1:]: choices for key, choices in run.passes["training"].items() if key[0] == step} == old
    assert run.trace.lines[0][MISMATCH] == 0 and run.trace.lines[1][MISMATCH] > 0.02


def _first_step_then_state(config, prepare):
    trainer = start_trainer(config)
    prepare(trainer)
    trainer.train_step()
    return json.dumps(trainer.state_dict())


class Resuming:
    """Takes up a trainer's state. The weights are the first ones, which the experts must not depend on."""

    def __init__(self, state):
        self.state = state

    def __call__(self, trainer):
        trainer.load_state_dict(self.state)


@slow
@pytest.mark.parametrize(("mode", "prepare"), [("R3", force_experts), ("R2", use_fixed_completions)])
def test_an_unfinished_rollout_keeps_its_experts_in_another_layout(mode, prepare, configure):
    flags = {"num_iterations": 2, "lr": 0.5}
    saving = configure(mode, **flags, **LAYOUTS["vpp2-recompute"], ep=2)
    state = json.loads(run_ranks(ranks_needed(saving), _first_step_then_state, saving, prepare)[0])
    unbroken = watch(configure(mode, **flags), prepare)
    # Another model, so that free routing cannot pass.
    other = configure(mode, options={"seed": 1}, **flags, tp=2, sp=True)

    resumed = watch(other, Resuming(state))
    assert resumed.passes["training"] == {key: each for key, each in unbroken.passes["training"].items() if key[0] == 1}
    assert resumed.trace.lines[0][MISMATCH] > 0.3
    del state["rollout_experts"]
    assert MISMATCH not in watch(other, Resuming(state)).trace.lines[0], (
        "an older checkpoint's rollout is routed freely"
    )


@slow
def test_a_sampler_that_gives_no_experts_stops_r3(configure):
    with pytest.raises(RunError, match="came without them"):
        watch(configure(), use_fixed_completions)


@slow
@pytest.mark.parametrize(("family", "cause"), [("llama", "has none"), ("olmoe", "runs on transformers' layers")])
def test_models_without_megatrons_experts_are_refused(family, cause, configure):
    options = {"num_experts": 4, "num_experts_per_tok": 2} if family == "olmoe" else {}
    assert_refused_before_weights_load(configure(family=family, options=options), ConfigError, cause)


@slow
def test_queued_rollouts_keep_their_experts_in_another_layout(configure):
    flags = {"async_generate": True}
    saving = configure(**flags, ep=2)
    state = json.loads(run_ranks(ranks_needed(saving), _first_step_then_state, saving, force_experts)[0])
    unbroken = watch(saving, force_experts)

    resumed = watch(configure(**flags, pp=2), Resuming(state))
    assert resumed.passes["training"] == {key: each for key, each in unbroken.passes["training"].items() if key[0] == 1}
    assert resumed.trace.lines[0][MISMATCH] > 0.3
