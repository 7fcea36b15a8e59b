"""Every objective still logs the numbers that are stored for it."""

import pytest

from tests.curves.cases import CASES, MODELS, curves, stored_curves
from tests.support.training import TOLERANCE

QUICK = {"dense": ["sft", "grpo-bnpo-reused"]}


def assert_unchanged(kind, cases, folder):
    stored = stored_curves(kind)
    for case, lines in curves(kind, cases, folder).items():
        assert len(lines) == 6 and "eval_loss" in lines[-1]
        for line, expected in zip(lines, stored[case], strict=True):
            # A log key may be added, but none may go.
            kept = {key: line.get(key) for key in expected}
            assert kept == pytest.approx(expected, rel=TOLERANCE, abs=1e-5), f"{case}, step {expected['step']}"


@pytest.mark.parametrize("kind", QUICK)
def test_a_few_curves_are_unchanged(kind, tmp_path):
    assert_unchanged(kind, QUICK[kind], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_the_other_curves_are_unchanged(kind, tmp_path):
    assert_unchanged(kind, [case for case in CASES if case not in QUICK.get(kind, ())], tmp_path)
