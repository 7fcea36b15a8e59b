"""GKD on a teacher server's likeliest tokens is TRL's loss on the same tokens of the teacher's logits."""

import json
from contextlib import ExitStack

import pytest

from swift_megatron.errors import ConfigError
from tests.support.models import make_rows, write_rows
from tests.support.training import assert_same_tensors
from tests.trainers.gkd.runs import follow, train_each
from tests.trainers.online.mock_teacher import MockTeacher
from tests.trainers.online.runs import assert_refused_before_weights_load


def assert_follows_the_served_model(config, folder):
    ((trace, steps),) = train_each([config])
    assert {line["on_policy"] for line in trace.lines} == {0, 1}
    expected = follow(config.replace(teacher_model=str(folder), teacher_model_server=None), steps)
    for line, gradients, (loss, wanted) in zip(trace.lines, trace.gradients, expected, strict=True):
        assert line["loss"] == pytest.approx(loss, rel=1e-4)
        assert_same_tensors(gradients, wanted)


@pytest.fixture
def teacher(tiny_model):
    return tiny_model("qwen3", 1)


@pytest.fixture
def servers(teacher):
    with ExitStack() as stack:
        pair = [MockTeacher(teacher), MockTeacher(teacher)]
        for each in pair:
            stack.callback(each.stop)
        yield pair


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({}, id="one rank", marks=pytest.mark.medium),
        pytest.param({"tp": 2, "pp": 2, "cp": 2}, id="tp-pp-cp", marks=pytest.mark.slow),
    ],
)
def test_the_datasets_answers_and_the_students_go_to_the_server_of_their_tag(gkd, layout, teacher, servers, tmp_path):
    rows = [row | {"dataset": int(n % 4 == 0)} for n, row in enumerate(make_rows("gkd"))]
    listed = json.dumps([{"url": each.url, "tags": [tag]} for tag, each in enumerate(servers)])
    flags = {"teacher_model": None, "teacher_model_server": listed, "gkd_logits_topk": 6, "temperature": 1.3}
    assert_follows_the_served_model(gkd(rows=write_rows(tmp_path / "rows.jsonl", rows), **flags, **layout), teacher)
    # Each row once, after two probes.
    assert [len(each.bodies("/v1/completions")) - 2 for each in servers] == [18, 6]


def test_a_server_needs_a_top_k(gkd):
    with pytest.raises(ConfigError, match="as in --gkd_logits_topk"):
        gkd(teacher_model=None, teacher_model_server="http://127.0.0.1:1")


@pytest.mark.slow
def test_more_log_probs_than_the_server_gives_are_refused_before_weights_load(gkd, servers):
    config = gkd(teacher_model=None, teacher_model_server=servers[0].url, gkd_logits_topk=21)
    assert_refused_before_weights_load(config, ConfigError, "--max-logprobs 21")
