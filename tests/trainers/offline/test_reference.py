"""Which model the reference is, in every mode and under LoRA."""

import math

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.models import make_rows
from tests.support.training import assert_same_run
from tests.trainers.offline.formulas import load, sums_and_lengths
from tests.trainers.offline.probes import reference_only_weights
from tests.trainers.offline.runs import config_for, on_ranks, train_each

ROWS = make_rows("dpo", 4)
# Every step sees the same rows, and moves the policy far.
FAST = {"global_batch_size": 4, "micro_batch_size": 2, "lr": 1e-2}
EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def adapters(policy, tmp_path_factory):
    """Adapters that PEFT wrote. The second has an embedding of its own."""
    folders = []
    for seed, saved in enumerate((None, ["embed_tokens"])):
        torch.manual_seed(seed)
        options = LoraConfig(r=4 + seed, target_modules="all-linear", init_lora_weights=False, modules_to_save=saved)
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(policy), options)
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "modules_to_save" in name:
                    parameter.add_(0.05 * torch.randn_like(parameter))
        folders.append(str(tmp_path_factory.mktemp("adapter")))
        model.save_pretrained(folders[-1])
    return folders


@pytest.fixture(scope="module")
def lora_cases(adapters):
    """Flags, the adapter that the reference must carry, and whether the policy starts as the reference."""
    plain, with_embedding = adapters
    return {
        "new adapter": ({}, None, True),
        "trainable embedding": ({"modules_to_save": ["word_embeddings"]}, None, True),
        "starting adapter": ({"adapters": [plain]}, plain, True),
        "starting adapter with an embedding": ({"adapters": [with_embedding]}, with_embedding, True),
        "ref_adapters": ({"adapters": [plain], "ref_adapters": [with_embedding]}, with_embedding, False),
    }


def lora_configs(cases, policy, folder, **layout):
    return {
        name: config_for("dpo", policy, ROWS, folder, tuner_type="lora", **FAST, **flags, **layout)
        for name, (flags, *_) in cases.items()
    }


def assert_reference_is(trace, model):
    for side in ("chosen", "rejected"):
        expected = sums_and_lengths(model, ROWS, side)[0].mean().item()
        implied = [line[f"logps/{side}"] - line[f"rewards/{side}"] / 0.1 for line in trace.lines]
        assert implied == pytest.approx([expected] * len(implied), rel=1e-5)
    assert abs(trace.lines[-1]["rewards/margins"] - trace.lines[0]["rewards/margins"]) > 0.01


@pytest.mark.parametrize(
    "layout",
    [{}, pytest.param({"reference_pass": "inline", "pp": 2}, marks=pytest.mark.slow)],
    ids=["sweep", "inline-pp2"],
)
@pytest.mark.slow
def test_under_lora_the_reference_stays_the_model_that_the_run_started_from(layout, lora_cases, policy, tmp_path):
    traces = train_each(lora_configs(lora_cases, policy, tmp_path, **layout))
    for name, (_, adapter, starts_as_reference) in lora_cases.items():
        assert_reference_is(traces[name], PeftModel.from_pretrained(load(policy), adapter) if adapter else load(policy))
        assert (traces[name].lines[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)) == starts_as_reference, name


def test_under_lora_the_reference_holds_no_second_copy_of_a_frozen_weight(lora_cases, policy, tmp_path):
    own = on_ranks(reference_only_weights, lora_configs(lora_cases, policy, tmp_path))[0]
    assert own["new adapter"] == set()
    assert own["trainable embedding"] == {EMBEDDING}
    assert own["starting adapter"] and all(".lora_" in name for name in own["starting adapter"])
    assert {name for name in own["starting adapter with an embedding"] if ".lora_" not in name} == {EMBEDDING}


@pytest.mark.parametrize("task", ["dpo", pytest.param("kto", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_each_virtual_stage_runs_its_own_chunk_of_the_reference(task, policy, reference, tmp_path):
    configs = {
        mode: config_for(task, policy, make_rows(task, 4), tmp_path, ref_model=reference, reference_pass=mode, **FAST)
        for mode in ("sweep", "inline")
    }
    interleaved = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2, "lr": 1e-3}
    traces = train_each({mode: config.replace(**interleaved) for mode, config in configs.items()})
    for mode, alone in train_each({mode: config.replace(lr=1e-3) for mode, config in configs.items()}).items():
        assert_same_run(traces[mode], alone)
        if task == "dpo":
            assert_reference_is(traces[mode], load(reference))
