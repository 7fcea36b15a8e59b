"""What worked under the first release (commit 3ce9ed3) gives the same results today.

The stored files are a promise. If a test here fails, mend the code; never write them again.
"""

import json

import pytest

from tests.checkpoint.support import hf_tensors
from tests.released.cases import BUILT_IN, LAST_STEP, MID_ROLLOUT, PROGRAM, SAVED_STEP, STORED, logs_of, resume
from tests.released.flags import resolved
from tests.support.training import TOLERANCE, assert_same_tensors

_MEASURED = ("time", "second", "speed", "memory")


def stored(name):
    return [json.loads(line) for line in (STORED / f"{name}.jsonl").read_text().splitlines()]


DEFAULTS = {each["task"]: each for each in stored("defaults")}
# The only two that were changed on purpose; docs/gpu.md and docs/vllm.md say why.
CHANGED_DEFAULTS = {"fp8_recipe": "tensorwise", "vllm_gpu_memory_utilization": 0.0}


def assert_logged_as_before(case, lines):
    """A log key may be added, but none may go. Times and memory need only be there."""
    for line, expected in zip(lines, [each["log"] for each in stored("logs") if each["case"] == case], strict=True):
        assert not expected.keys() - line.keys(), case
        assert line["iteration"] == expected["iteration"]
        keys = [key for key in expected if key != "iteration" and not any(word in key for word in _MEASURED)]
        assert {key: line[key] for key in keys} == pytest.approx(
            {key: expected[key] for key in keys}, rel=TOLERANCE, abs=1e-5
        ), f"{case}, step {expected['step']}"


def assert_resumes(case, folder, **layout):
    lines, checkpoint = resume(case, folder, **layout)
    assert [line["step"] for line in lines] == list(range(SAVED_STEP + 1, LAST_STEP + 1))
    assert_logged_as_before(f"resumed-{case}", lines)
    assert_same_tensors(hf_tensors(checkpoint), hf_tensors(STORED / case))


@pytest.mark.slow
def test_a_program_that_uses_every_public_name_gives_the_same_numbers(tmp_path):
    for case, lines in logs_of(PROGRAM, tmp_path).items():
        assert_logged_as_before(case, lines)


@pytest.mark.slow
def test_every_task_logs_the_same_keys_and_numbers(tmp_path):
    for case, lines in logs_of(BUILT_IN, tmp_path).items():
        assert_logged_as_before(case, lines)


@pytest.mark.parametrize("case", MID_ROLLOUT)
def test_a_checkpoint_from_the_middle_of_a_rollout_resumes(case, tmp_path):
    assert_resumes(case, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", MID_ROLLOUT)
@pytest.mark.parametrize(
    "layout", [{"pipeline_model_parallel_size": 2}, {"tensor_model_parallel_size": 2}], ids=["PP2-DP2", "TP2-DP2"]
)
def test_it_resumes_in_another_layout(case, layout, tmp_path):
    assert_resumes(case, tmp_path, world=4, **layout)


def assert_resolves_as_before(task, arguments, sets):
    expected = DEFAULTS[task] | {name: new for name, new in CHANGED_DEFAULTS.items() if name in DEFAULTS[task]} | sets
    if (name := arguments.split(" ")[0].removeprefix("--")) in CHANGED_DEFAULTS:
        expected[name] = sets.get(name, DEFAULTS[task][name])
    config = resolved(task, arguments)
    assert {name: config[name] for name in expected} == expected, f"{task} {arguments}"


@pytest.mark.parametrize("task", DEFAULTS)
def test_every_flag_has_the_same_default(task):
    assert_resolves_as_before(task, "", {})


@pytest.mark.slow
def test_every_flag_and_value_is_accepted_and_sets_the_same():
    for line in stored("flags"):
        for task in line["tasks"].split():
            assert_resolves_as_before(task, line["arguments"], line["sets"])
