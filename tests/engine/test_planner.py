import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.engine.batching.planner import plan_step


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    sizes=st.lists(st.integers(1, 120), max_size=40),
    ranks=st.integers(1, 5),
    micro_batch_size=st.integers(1, 4),
    budget=st.none() | st.integers(20, 200),
    multiple_of=st.integers(1, 4),
)
def test_every_unit_is_placed_once_within_budget_and_ranks_have_equal_counts(
    sizes, ranks, micro_batch_size, budget, multiple_of
):
    flags = {"ranks": ranks, "micro_batch_size": micro_batch_size, "max_tokens": budget, "multiple_of": multiple_of}
    plan = plan_step(sizes, **flags)
    batches = [batch for rank in plan.micro_batches for batch in rank]
    (count,) = {len(rank) for rank in plan.micro_batches}

    assert len(plan.micro_batches) == ranks and count >= 1 and count % multiple_of == 0
    assert sorted(pack_group for batch in batches for pack_group in batch) == list(range(len(sizes)))
    for batch in batches:
        if budget is None:
            assert len(batch) <= micro_batch_size
        else:
            assert len(batch) == 1 or sum(sizes[pack_group] for pack_group in batch) <= budget
    assert plan == plan_step(np.array(sizes, np.int32), **flags)


def test_runs_are_dealt_in_turn_and_short_ranks_get_filler():
    assert plan_step([1] * 5, ranks=2, micro_batch_size=2).micro_batches == (((0, 1), (4,)), ((2, 3), ()))


def test_an_empty_step_is_all_filler():
    assert plan_step([], ranks=2, micro_batch_size=1, max_tokens=8, multiple_of=2).micro_batches == (((), ()),) * 2


def test_work_that_fits_one_micro_batch_is_still_shared_by_the_ranks():
    plan = plan_step([10] * 4, ranks=2, micro_batch_size=1, max_tokens=1000)
    assert [[len(batch) for batch in rank] for rank in plan.micro_batches] == [[2], [2]]


@pytest.mark.parametrize("count", [200, 10_000])
def test_a_budget_gives_nearly_full_micro_batches_and_balanced_ranks(count):
    sizes = np.random.default_rng(0).integers(20, 1500, count)
    plan = plan_step(sizes, ranks=8, micro_batch_size=1, max_tokens=4096)
    loads = [sum(sizes[pack_group] for batch in rank for pack_group in batch) for rank in plan.micro_batches]

    assert len(plan.micro_batches[0]) <= np.ceil(1.01 * sizes.sum() / (8 * 4096))
    assert max(loads) <= 1.02 * np.mean(loads)
