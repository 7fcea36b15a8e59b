"""The diagnostics on inputs that no healthy run gives, split as ranks and micro-batches would split them."""

import numpy as np
import pytest
import torch

from swift_megatron.algorithms.rollout_correction import Mismatch, with_effective_sample_size
from swift_megatron.algorithms.sequences import Sequences
from swift_megatron.utils.metrics import MetricWindow, merge, resolve
from tests.trainers.online import oracle

MODES = [None, "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
CAP = 1.3
# The sequences in each micro-batch of three ranks.
UNEVEN = [[[0, 1, 2], [3, 4], [5]], [[6], []], [[]]]


def make_pairs(kind):
    rng = np.random.default_rng(0)
    trainer = [-rng.exponential(2.0, length) for length in (1, 3, 9, 27, 2, 5, 400)]
    sampler = [each + rng.normal(0, 0.5, len(each)) for each in trainer]
    if kind == "empty sequence":
        trainer[1] = sampler[1] = np.zeros(0)
    if kind == "not finite":
        sampler[2][3], trainer[3][0], sampler[3][5], sampler[4][:] = np.nan, np.nan, -np.inf, np.nan
    if kind == "extreme":
        sampler[0][0], trainer[1][0], trainer[4][:], sampler[6][7] = -100.0, -100.0, -80.0, -3e4
    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    return [(torch.tensor(p).to(dtype), torch.tensor(q).to(dtype)) for p, q in zip(trainer, sampler, strict=True)]


def mismatch_of(pairs):
    trainer, sampler = (torch.cat([pair[side] for pair in pairs] or [torch.zeros(0)]) for side in (0, 1))
    return Mismatch.of(trainer.requires_grad_(), sampler, Sequences.of([len(p) for p, _ in pairs]))


def logged(pairs, ranks, mode):
    windows = [MetricWindow() for _ in ranks]
    for window, batches in zip(windows, ranks, strict=True):
        for batch in batches:
            mismatch = mismatch_of([pairs[index] for index in batch])
            window.add(mismatch.diagnostics() | (mismatch.correction(mode, CAP)[1] if mode else {}))
    return with_effective_sample_size(resolve(merge(window.state() for window in windows)))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["plain", "empty sequence", "not finite", "extreme", "bf16"])
def test_diagnostics_match_float64_however_the_sequences_are_split(kind, mode):
    pairs = make_pairs(kind)
    expected = oracle.diagnostics([(p.double().numpy(), q.double().numpy()) for p, q in pairs], mode, CAP)
    assert len(expected) == (16 if mode else 13)
    for ranks in (UNEVEN, [[range(len(pairs))]]):
        assert logged(pairs, ranks, mode) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("mode", MODES)
def test_nothing_is_logged_when_no_token_has_both_log_probs(mode):
    unknown = [(torch.zeros(3), torch.full((3,), torch.nan))]
    assert logged(unknown, [[[0]], [[]]], mode) == {}


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("kind", ["not finite", "extreme"])
def test_weights_are_finite_and_carry_no_gradient(kind, mode):
    weights, _ = mismatch_of(make_pairs(kind)).correction(mode, CAP)
    assert weights.isfinite().all() and not weights.requires_grad
