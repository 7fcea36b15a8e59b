"""A stopped run ends where an unbroken one does."""

import math
import shutil

import pytest
import torch

from tests.checkpoint.support import (
    SMALL,
    assert_identical,
    assert_same_checkpoint,
    hf_tensors,
    log,
    resumable,
    run,
    state,
    stored_tensors,
)
from tests.support.training import assert_same_tensors

LORA = {"tuner_type": "lora"}
slow = pytest.mark.slow


def case(task, *marks, family="llama", dp=1, **flags):
    words = [task, family, f"dp{dp}", *(f"{name}={value}" for name, value in flags.items())]
    return pytest.param(task, family, dp, flags, marks=marks, id="-".join(words))


def check_resumes(make, tmp_path, stops, dp=1):
    whole = run(make(tmp_path / "whole"), dp=dp)
    for index, steps in enumerate(stops):
        config = make(tmp_path / f"broken{index}")
        for step in (*steps, None):
            broken = run(config, step, dp)
        assert_same_checkpoint(broken / "checkpoint-6", whole / "checkpoint-6")
        assert log(broken) == [pytest.approx(line, rel=1e-12, abs=1e-15) for line in log(whole)]
        # Equal weights mean something only if the steps after the last stop moved them.
        before, after = hf_tensors(broken / f"checkpoint-{steps[-1]}"), hf_tensors(whole / "checkpoint-6")
        assert any(not torch.equal(before[name], after[name]) for name in after)
    return whole


@pytest.mark.parametrize(
    ("task", "family", "dp", "flags"),
    [
        case("sft", slow, dp=2, torch_dtype="bfloat16"),
        case("dpo", async_save=True, save_steps=2, **LORA),
        case("grpo", slow, steps_per_generation=2),
        case("ppo", slow, num_ppo_epochs=2, critic_warmup_steps=1),
        case("kto", slow, pp=2, tp=2, sp=True),
        case("sft", slow, torch_dtype="float16"),
        case("sft", slow, dp=2, optimizer="sgd", torch_dtype="bfloat16", use_distributed_optimizer=False),
        case("sft", slow, dp=2, overlap_grad_reduce=True, overlap_param_gather=True, async_save=True, save_steps=2),
        case("sft", slow, use_precision_aware_optimizer=True, exp_avg_dtype="bf16", exp_avg_sq_dtype="bf16"),
        case("sft", slow, family="qwen2_moe", dp=2, ep=2, moe_aux_loss_coeff=0.01),
        case("sft", slow, streaming=True),
        case("sft", slow, dp=2, torch_dtype="bfloat16", lora_dtype="float32", modules_to_save=["lm_head"], **LORA),
        case("dpo", slow, precompute_ref_log_probs=True),
        case("ppo", slow, num_ppo_epochs=2, pp=2, **LORA),
        case("rm", slow, **LORA),
        *(case(task, slow) for task in ("rm", "orpo", "simpo", "cpo")),
    ],
)
def test_a_run_stopped_twice_ends_bit_identical(tiny_model, dataset, tmp_path, task, family, dp, flags):
    """Steps 1 and 3 end between updates on one rollout, step 3 crosses an epoch, and the stop cuts a log window."""
    model, rows = tiny_model(family, **SMALL), dataset(task, 20)
    whole = check_resumes(
        lambda folder: resumable(task, model, rows, folder, logging_steps=2, **flags), tmp_path, [(1, 3)], dp
    )
    assert [line["step"] for line in log(whole)] == [1, 2, 4, 6]
    roles = {key.partition("/")[0] for key in stored_tensors(whole / "checkpoint-6")}
    assert roles == ({"policy", "critic"} if task == "ppo" else {"policy"})


@slow
@pytest.mark.parametrize("tuner", ["full", "lora"])
@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "grpo"])
def test_stopping_mid_epoch_at_its_end_or_twice_changes_nothing(model, dataset, tmp_path, task, tuner):
    # Three steps make an epoch: a GRPO step of 8 completions takes 2 prompts.
    rows = dataset(task, 6 if task == "grpo" else 24)
    check_resumes(
        lambda folder: resumable(task, model, rows, folder, tuner_type=tuner, num_train_epochs=2),
        tmp_path,
        [(2,), (3,), (1, 4)],
    )
    assert state(tmp_path / "broken1/checkpoint-3")["trainer"]["position"] == (6 if task == "grpo" else 24)


@pytest.mark.parametrize(
    ("task", "family", "dp", "flags"),
    [
        case("sft", family="qwen2"),
        case("sft", slow, family="qwen3_moe"),
        case("sft", slow, **LORA),
        *(case(task, slow, **flags) for task in ("dpo", "kto") for flags in ({}, LORA)),
    ],
)
@pytest.mark.medium
def test_the_layout_may_change_at_each_resume(tiny_model, dataset, tmp_path, task, family, dp, flags):
    model, rows = tiny_model(family, **SMALL), dataset(task, 20)
    # Dropout draws other masks in another layout.
    flags = flags | {"lora_dropout": 0.0} if flags else {}
    whole = run(resumable(task, model, rows, tmp_path / "whole", **flags))
    experts = {"ep": 2} if "moe" in family else {}
    for stop, dp, layout in (
        (1, 1, {"tp": 2, "sp": True}),
        (3, 2, experts),
        (None, 1, {"pp": 2, "use_distributed_optimizer": False}),
    ):
        broken = run(resumable(task, model, rows, tmp_path / "broken", **flags | layout), stop, dp)
    for line, expected in zip(log(broken), log(whole), strict=True):
        assert [line["loss"], line["grad_norm"]] == pytest.approx([expected["loss"], expected["grad_norm"]], rel=1e-4)
    assert_same_tensors(hf_tensors(broken / "checkpoint-6"), hf_tensors(whole / "checkpoint-6"))


def test_the_reference_stays_the_original_model_when_only_the_checkpoint_is_named(model, dataset, tmp_path):
    rows = dataset("dpo", 20)
    whole = run(resumable("dpo", model, rows, tmp_path / "whole", train_iters=3, save_steps=2))
    checkpoint = str(whole / "checkpoint-2")
    flags = {"mcore_model": checkpoint, "finetune": False, "resume_from_checkpoint": None, "train_iters": 3}
    resumed = run(resumable("dpo", checkpoint, rows, tmp_path / "resumed", **flags))
    assert_same_checkpoint(resumed / "checkpoint-3", whole / "checkpoint-3")
    assert log(resumed) == log(whole)
    # A reference that had moved to the checkpoint would put the resumed step back at ln 2.
    assert log(whole)[0]["loss"] == pytest.approx(math.log(2))
    assert abs(log(resumed)[2]["loss"] - math.log(2)) > 1e-3


@slow
def test_the_reference_stays_the_starting_adapter_with_trained_embeddings(model, dataset, tmp_path):
    flags = {"modules_to_save": ["embed_tokens"], "lora_rank": 4, "save_safetensors": False, **LORA}
    start = run(resumable("sft", model, dataset("sft", 20), tmp_path / "sft", train_iters=3, **flags))
    rows, flags = dataset("dpo", 20), {"train_iters": 3, "save_steps": 2, "resume_from_checkpoint": None}
    whole = run(resumable("dpo", model, rows, tmp_path / "whole", mcore_adapter=str(start), **flags))
    flags |= {"mcore_adapter": str(whole / "checkpoint-2"), "finetune": False}
    resumed = run(resumable("dpo", model, rows, tmp_path / "resumed", **flags))
    assert_same_checkpoint(resumed / "checkpoint-3", whole / "checkpoint-3")
    assert log(resumed) == log(whole)


@pytest.mark.parametrize("how", ["finetune", "no_load_optim"])
@pytest.mark.medium
def test_master_weights_follow_a_load_of_weights_alone(sft, tmp_path, how):
    flags = {"torch_dtype": "bfloat16", "lr": 1e-2}
    first = run(sft(tmp_path / "first", train_iters=2, no_save_optim=True, **flags)) / "checkpoint-2"
    assert all("/weights/" in key for key in stored_tensors(first))
    if how == "finetune":
        flags |= {"mcore_model": str(shutil.copytree(first, tmp_path / "shards")), "train_iters": 1}
        (tmp_path / "shards/model.safetensors").unlink()
    else:
        flags |= {"resume_from_checkpoint": str(first), "no_load_optim": True, "train_iters": 3}
    second = run(sft(tmp_path / "second", **flags | {"lr": 0.0}))
    assert_identical(hf_tensors(second / f"checkpoint-{flags['train_iters']}"), hf_tensors(first))
