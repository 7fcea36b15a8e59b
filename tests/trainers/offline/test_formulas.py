"""What TRL lacks or does otherwise, against formulas in float64. The template here has a trailing newline."""

import math

import pytest
import torch
from torch.nn.functional import logsigmoid

from tests.support.models import make_rows
from tests.trainers.offline.formulas import assert_first_step_is, load, log_ratios, sums_and_lengths
from tests.trainers.offline.runs import config_for, train_each

PAIRS, ANSWERS = make_rows("dpo", 8), make_rows("sft", 8)


@pytest.fixture(scope="module")
def traces(policy, reference, tmp_path_factory):
    cases = {
        "sft": ("sft", ANSWERS, {}),
        "fresh dpo": ("dpo", PAIRS, {}),
        "fresh kto": ("kto", make_rows("kto", 8), {}),
        "fresh inline kto": ("kto", make_rows("kto", 8), {"reference_pass": "inline"}),
        "smoothed": ("dpo", PAIRS, {"label_smoothing": 0.2, "ref_model": reference}),
        "reference_free": ("dpo", PAIRS, {"reference_free": True, "beta": 0.02, "loss_type": ["sigmoid", "aot"]}),
        "orpo": ("orpo", PAIRS, {"beta": 0.5}),
        "simpo": ("simpo", PAIRS, {"simpo_gamma": 0.7, "cpo_alpha": 0.0}),
        "cpo": ("cpo", PAIRS, {"cpo_alpha": 0.4}),
    }
    folder = tmp_path_factory.mktemp("formulas")
    return train_each(
        {
            name: config_for(task, policy, rows, folder, train_iters=1, micro_batch_size=2, **flags)
            for name, (task, rows, flags) in cases.items()
        }
    )


def test_sft_trains_the_answer_and_its_end_token_only(traces, policy):
    model = load(policy)
    sums, lengths = sums_and_lengths(model, ANSWERS, "completion")
    assert_first_step_is(traces["sft"], -sums.sum() / lengths.sum(), model)


@pytest.mark.parametrize(("name", "loss"), [("fresh dpo", math.log(2)), ("fresh kto", 0.5), ("fresh inline kto", 0.5)])
def test_a_fresh_run_starts_at_the_loss_of_no_preference(name, loss, traces):
    assert traces[name].lines[0]["loss"] == pytest.approx(loss, abs=1e-7)
    assert traces[name].lines[0]["grad_norm"] > 0


@pytest.mark.slow
def test_sigmoid_honours_label_smoothing(traces, policy, reference):
    model, frozen = load(policy), load(reference)
    margins = 0.1 * (log_ratios(model, frozen, PAIRS, "chosen") - log_ratios(model, frozen, PAIRS, "rejected"))
    assert_first_step_is(traces["smoothed"], (-0.8 * logsigmoid(margins) - 0.2 * logsigmoid(-margins)).mean(), model)


@pytest.mark.parametrize("name", ["reference_free", "orpo", "simpo", "cpo"])
def test_objectives_without_a_reference_follow_their_formulas(name, traces, policy):
    model = load(policy)
    (chosen, chosen_length), (rejected, rejected_length) = (
        sums_and_lengths(model, PAIRS, side) for side in ("chosen", "rejected")
    )
    nll = -chosen.sum() / chosen_length.sum()
    chosen_mean, rejected_mean = chosen / chosen_length, rejected / rejected_length
    log_odds_ratio = torch.logit(chosen_mean.exp()) - torch.logit(rejected_mean.exp())
    losses = {
        # Against a reference of zeros, sorting changes nothing, so aot is a second sigmoid loss.
        "reference_free": -2 * logsigmoid(0.02 * (chosen - rejected)).mean(),
        "orpo": nll - 0.5 * logsigmoid(log_odds_ratio).mean(),
        "simpo": -logsigmoid(2.0 * (chosen_mean - rejected_mean) - 0.7).mean(),
        "cpo": 0.4 * nll - logsigmoid(0.1 * (chosen - rejected)).mean(),
    }
    assert_first_step_is(traces[name], losses[name], model)
