"""Stages that `--pipeline_model_parallel_layout` makes uneven or leaves without layers."""

import pytest

from swift_megatron.errors import ConfigError
from swift_megatron.tasks.setup import Setup
from tests.layouts.matrix import OVERLAP, ROUTED
from tests.layouts.support import task_config, train_each
from tests.support.training import assert_same_run, make_config, train
from tests.verify.support import assert_agrees, run_verify

LORA = {"tuner_type": "lora", "lora_rank": 4}
RECOMPUTE = {"recompute_granularity": "full"}


def listed(text, pp=2, **flags):
    return {"pp": pp, "pipeline_model_parallel_layout": text, "micro_batch_size": 2} | flags


def case(name, task, family, layout, shared=None, dp=1, tier=pytest.mark.slow):
    return pytest.param(task, family, layout, shared or {}, dp, id=name, marks=tier)


CASES = [
    case("virtual", "sft", "llama", listed("E|ttt|t|L"), tier=pytest.mark.medium),
    case("a rank without weights", "dpo", "qwen3", listed("Et*4||L", 3, reference_pass="inline", **RECOMPUTE)),
    case("ranks without an adapter", "sft", "llama", listed("E|t*4|L", 3, **RECOMPUTE), LORA),
    case("overlap", "sft", "llama", listed("Et||ttt|L", **OVERLAP), dp=2),
    case("overlap with lora", "sft", "llama", listed("E|tt|tt|L", **OVERLAP), LORA, dp=2),
    case("experts", "sft", "qwen3_moe", listed("Et*4|L", tp=2, sp=True, ep=2), ROUTED),
    case("muon", "sft", "llama", listed("E|t*4||L", 4), {"optimizer": "muon", "muon_fp32_matmul_prec": "highest"}),
    case("frozen start", "sft", "llama", listed("E|tt||ttL"), {"freeze_parameters_ratio": 0.7}),
    case("scalar head", "rm", "llama", listed("E|t*4L")),
    case("ends", "kto", "llama", {"pp": 2, "vpp": 2, "account_for_loss_in_pipeline_split": True}),
]


@pytest.mark.parametrize(("task", "family", "layout", "shared", "dp"), CASES)
def test_equals_one_rank(task, family, layout, shared, dp, tiny_model, dataset, on_one_rank):
    model = tiny_model(family, num_hidden_layers=4)
    (actual,) = train_each([task_config(task, model, dataset, **shared, **layout)], dp)
    (expected,) = on_one_rank([task_config(task, model, dataset, **shared)])
    assert_same_run(actual, expected)


@pytest.mark.slow
def test_states_that_layers_share_cross_a_stage_without_layers(tiny_model, dataset, on_one_rank):
    model = tiny_model("gemma4_text")
    layers = Setup.prepare(make_config("sft", model, dataset("sft")), 1).source.architecture.num_layers
    (actual,) = train_each([task_config("sft", model, dataset, **listed(f"E|t*{layers - 1}||t||L"))])
    assert_same_run(actual, *on_one_rank([task_config("sft", model, dataset)]))


@pytest.mark.slow
def test_companions_of_other_depths_follow_the_layout(tiny_model, dataset, on_one_rank):
    model = tiny_model("llama", num_hidden_layers=4)
    others = {
        "ref_model": str(tiny_model("qwen3", 1, num_hidden_layers=7)),
        "critic_model": str(tiny_model("llama", 2, num_hidden_layers=1)),
    }
    (actual,) = train_each([task_config("ppo", model, dataset, **others, **listed("E|ttt|t|L"))])
    assert_same_run(actual, *on_one_rank([task_config("ppo", model, dataset, **others)]))


@pytest.mark.slow
@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("text", ["E|t*4L", "Et||ttt|L"])
def test_the_sampler_agrees_with_the_trainer(text, cuda, tiny_model, dataset):
    flags = listed(text, log_rollout_offpolicy_metrics=True, train_iters=2)
    config = make_config("grpo", tiny_model("llama", num_hidden_layers=4), dataset("grpo"), **flags)
    assert max(line["rollout_correction/log_ppl_abs_diff"] for line in train(config, cuda=cuda).lines) < 1e-4


@pytest.mark.slow
def test_a_teacher_of_another_depth_follows_the_layout(tiny_model, dataset):
    flags = {"teacher_model": str(tiny_model("qwen3", 1, num_hidden_layers=3)), "lmbda": 0.0}
    pipelined, alone = (
        train(make_config("gkd", tiny_model(), dataset("gkd"), **flags, **layout))
        for layout in (listed("E|ttt|t|L"), {})
    )
    assert_same_run(pipelined, alone)


@pytest.mark.slow
def test_verify_cuts_the_model_in_proportion(tiny_model, dataset):
    config = make_config("dpo", tiny_model(), dataset("dpo"), global_batch_size=4, **listed("E|ttt|t|L"))
    verdict = run_verify(config.replace(sync_ref_model=True), layers=2)
    assert_agrees(verdict)
    assert "in the proportions" in verdict.notes[1] and "reference stays fixed" in verdict.notes[2]


def test_the_layout_must_list_the_policys_layers(tiny_model, dataset):
    config = make_config("sft", tiny_model("llama", num_hidden_layers=4), dataset("sft"), **listed("Ett|tL"))
    with pytest.raises(ConfigError, match="lists 3 layers, but the model has 4"):
        Setup.prepare(config, 2)
