"""Every trainer gives one rank's losses, metrics and gradients in every layout. `-m slow` runs the whole matrix."""

import contextlib
import math

import pytest
import torch

from tests.layouts import matrix
from tests.layouts.support import evaluate_between_steps, task_config, train_each
from tests.support.training import assert_same_run

# While the policy is its reference.
FIRST_LOSS = {"dpo": math.log(2), "kto": 0.5}


@contextlib.contextmanager
def naming(task):
    try:
        yield
    except AssertionError as error:
        error.add_note(f"In {task}")
        raise


def assert_row_matches(row, tasks, tiny_model, dataset, on_one_rank, cuda=False):
    model = tiny_model(row.family) if row.layers == 4 else tiny_model(row.family, num_hidden_layers=row.layers)
    configs = [task_config(task, model, dataset, **row.flags) for task in tasks]
    change = evaluate_between_steps if row.flags.get("overlap_param_gather") else None
    traces = train_each(configs, row.dp, change, cuda)
    baselines = on_one_rank([task_config(task, model, dataset, **row.one_rank_flags) for task in tasks])
    for task, trace, baseline in zip(tasks, traces, baselines, strict=True):
        with naming(task):
            torch.testing.assert_close(trace.initial, baseline.initial, rtol=0, atol=0)
            assert len(trace.lines) == 3 and trace.evaluation
            assert_same_run(trace, baseline)
            if task in FIRST_LOSS:
                assert trace.lines[0]["loss"] == pytest.approx(FIRST_LOSS[task], abs=1e-5)


def test_the_matrix_covers_every_pair_of_options():
    rows = [set(row.options.split()) for row in matrix.ROWS]
    assert all(map(matrix.can_work, rows))
    assert matrix.pairs_in(rows) == matrix.possible_pairs()
    for task in matrix.EVERY_TASK:
        assert all(any(row.has(option) and task in row.tasks for row in matrix.ROWS) for option in matrix.OPTIONS)


@pytest.mark.parametrize(
    ("row", "tasks"), list(zip(matrix.QUICK, [("dpo", "grpo"), ("sft", "kto"), ("sft", "dpo")], strict=True)), ids=str
)
def test_a_few_layouts_match_one_rank(row, tasks, tiny_model, dataset, on_one_rank):
    assert_row_matches(row, tasks, tiny_model, dataset, on_one_rank)


@pytest.mark.slow
@pytest.mark.parametrize("row", matrix.ROWS, ids=str)
def test_layout_matches_one_rank(row, tiny_model, dataset, on_one_rank):
    assert_row_matches(row, row.tasks, tiny_model, dataset, on_one_rank)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("row", [matrix.Row("", "llama", tasks=matrix.EVERY_TASK), *matrix.ROWS], ids=str)
def test_layout_on_cuda_matches_one_cpu_rank(row, tiny_model, dataset, on_one_rank):
    assert_row_matches(row, row.tasks, tiny_model, dataset, on_one_rank, cuda=True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 2])
def test_micro_batches_match_one_batch_of_eight(size, tiny_model, dataset, on_one_rank):
    row = matrix.Row("", "llama", {"micro_batch_size": size})
    assert_row_matches(row, row.tasks, tiny_model, dataset, on_one_rank)


@pytest.mark.slow
@pytest.mark.parametrize(
    "row", [matrix.QUICK[0], matrix.Row("pp vpp cp ep lora", "qwen2_moe", shared=matrix.ROUTED)], ids=str
)
def test_inline_passes_use_the_reference_chunk_of_each_virtual_stage(row, tiny_model, dataset, on_one_rank):
    # Another model as the reference, so that no chunk of the policy can stand in for it.
    flags = {"reference_pass": "inline", "ref_model": str(tiny_model(row.family, 1)), "micro_batch_size": 2}
    layout, one_rank = (
        [task_config(task, tiny_model(row.family), dataset, **own | flags) for task in ("dpo", "kto")]
        for own in (row.flags, row.one_rank_flags)
    )
    for trace, baseline in zip(train_each(layout), on_one_rank(one_rank), strict=True):
        assert abs(trace.lines[0]["rewards/chosen"]) > 0.01
        assert_same_run(trace, baseline)
