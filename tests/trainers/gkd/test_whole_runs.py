"""Resuming, episodes, vLLM and `megatron verify`."""

import functools
import json

import numpy as np
import pytest
import torch

from swift_megatron.trainers.distillation.mixed_source import is_on_policy
from tests.checkpoint.support import SMALL, errors_of, log, resumable, run
from tests.checkpoint.test_resume import check_resumes
from tests.rollout.multi_turn import plugin
from tests.rollout.vllm.mock_server import MockServer
from tests.rollout.vllm.test_offload import train_on_rank
from tests.support.models import make_rows, write_rows
from tests.support.ranks import run_ranks
from tests.support.training import assert_same_run
from tests.trainers.gkd.runs import TEACHER, train_each
from tests.trainers.gkd.test_against_trl import assert_follows_trl
from tests.verify.support import assert_agrees, compared, run_verify

medium, slow = pytest.mark.medium, pytest.mark.slow


def hinted(folder):
    rows = [row | {"teacher_prompt": "abc" * (n % 3)} for n, row in enumerate(make_rows("gkd", 20))]
    return write_rows(folder / "hinted.jsonl", rows)


def test_lmbda_is_the_share_of_steps_that_sample():
    for lmbda in (0, 0.2, 1):
        assert np.mean([is_on_policy(7, step, lmbda) for step in range(2000)]) == pytest.approx(lmbda, abs=0.03)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"steps_per_generation": 2, "sft_alpha": 0.3}, marks=medium, id="within a rollout"),
        pytest.param({"seq_kd": True, "pp": 2, "tuner_type": "lora"}, marks=slow, id="seq_kd"),
    ],
)
def test_a_run_stopped_twice_ends_bit_identical(tiny_model, tmp_path, flags):
    model, rows = tiny_model(**SMALL), hinted(tmp_path)
    flags = flags | {"teacher_model": str(tiny_model("qwen3", 1, **TEACHER)), "log_completions": True}
    whole = check_resumes(lambda folder: resumable("gkd", model, rows, folder, **flags), tmp_path, [(1, 3)])
    assert {line["on_policy"] for line in log(whole)} == {0, 1}
    completions = list(map(json.loads, (whole / "completions.jsonl").read_text().splitlines()))
    assert {row.get("author") for row in completions} == ({None, "teacher"} if "seq_kd" in flags else {None})
    assert not any(key in row for row in [*completions, *log(whole)] for key in ("reward", "advantage"))


@slow
def test_a_resume_with_another_teacher_is_refused(gkd, tiny_model, tmp_path):
    config = gkd(output_dir=str(tmp_path), train_iters=1, resume_from_checkpoint="auto")
    run(config)
    (error,) = errors_of(config.replace(train_iters=2, teacher_model=str(tiny_model("qwen3", 2, **TEACHER))))
    assert "saved with another teacher model" in error


@pytest.mark.parametrize(
    "layout", [pytest.param({}, marks=medium, id="one rank"), pytest.param({"pp": 2, "cp": 2}, marks=slow, id="pp-cp")]
)
def test_in_episodes_only_the_students_own_tokens_count(gkd, layout):
    episodes = {"external_plugins": [plugin.__file__], "tools": ["add"], "completion_length_limit_scope": "per_round"}
    config = gkd(train_iters=2, **episodes, **layout)
    player = plugin.Interview(failing=[2], unmasked=[4])
    ((trace, steps),) = train_each([config], change=functools.partial(plugin.play_with, player))
    assert [line["on_policy"] for line in trace.lines] == [0, 1]
    played = [each.completions[0] for each in steps[1]]
    assert len(played) == 7 and any(each.forks for each in played)
    for each in played:
        assert np.count_nonzero(each.weights) in (0, each.values["sampled_length"]) and not each.weights.all()
    assert_follows_trl(config, trace, steps)


@medium
def test_a_vllm_server_gets_weights_only_in_the_steps_that_sample(gkd, tmp_path):
    server = MockServer()
    server.model_config["max_model_len"] = 64
    try:
        config = gkd(use_vllm=True, vllm_server_base_url=[server.url], output_dir=str(tmp_path), train_iters=2)
        ((trace, steps),) = train_each([config])
    finally:
        server.stop()
    assert len(server.bodies("/collective_rpc")) == 1
    assert sorted(each["prompt"] for each in server.bodies("/v1/completions")) == sorted(
        each.prompt.tolist() for each in steps[1]
    )
    assert_follows_trl(config, trace, steps)


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("tuner", ["full", "lora"])
def test_offloading_the_teacher_beside_a_colocated_vllm_changes_no_bit(gkd, tuner):
    config = gkd(use_vllm=True, sleep_level=1, lmbda=1, train_iters=2, tuner_type=tuner)
    offloading = config.replace(offload_teacher_model=True, offload_model=True, offload_optimizer=True)
    (_, plain), (_, offloaded) = (
        run_ranks(1, train_on_rank, each, cuda="emulated")[0] for each in (config, offloading)
    )
    torch.testing.assert_close(offloaded, plain, rtol=0, atol=0)


@slow
def test_the_built_in_samplers_answers_are_the_same_in_another_layout(gkd):
    configs = [gkd(seq_kd=True, **layout) for layout in ({}, {"tp": 2})]
    (one, _), (split, _) = train_each(configs[:1])[0], train_each(configs[1:], dp=2)[0]
    assert_same_run(split, one)


@slow
@pytest.mark.parametrize("flags", [{"tp": 2, "sft_alpha": 0.5}, {"teacher_model": None, "gkd_logits_topk": 4}], ids=str)
def test_verify_agrees_with_transformers(gkd, tmp_path, flags):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"teacher_prompt": "abc"} for row in make_rows("gkd")])
    verdict = run_verify(gkd(rows=rows, optimizer="adam", lr=1e-3, **flags))
    assert_agrees(verdict)
    assert {("gradients", "transformers"), ("loss", "transformers")} <= compared(verdict)
    assert not any("random rewards" in note for note in verdict.notes)
