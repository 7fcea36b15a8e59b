"""What the report flags, and what it leaves alone."""

import json
import random
import re
from pathlib import Path

import pytest

from swift_megatron.config import TrainConfig
from swift_megatron.reporting.html import attention
from swift_megatron.reporting.html.runs import load_runs
from swift_megatron.reporting.jsonl import append_records
from tests.reporting.test_report import report, section

ENTROPY, GAP = "entropy/entropy_mean", "rollout_correction/k3_kl"
EQUAL, CUT = "frac_reward_zero_std", "completions/clipped_ratio"
# Each takes the share of the run that has passed.
HEALTHY = {
    "reward": lambda t: 0.3 + 0.5 * t,
    ENTROPY: lambda t: 1.2 - 0.9 * t,
    GAP: lambda t: 1e-4 + 1e-3 * t,
    EQUAL: lambda t: 0.2 + 0.35 * t,
    CUT: lambda t: 0.4 * max(0.2, 1 - 4 * t),
}
FAULTS = {
    "Entropy has collapsed": {ENTROPY: lambda t: 0.02 + 1.2 * (1 - t) ** 8},
    "Most groups give no signal": {EQUAL: lambda t: min(0.97, 0.2 + 2 * t)},
    "The sampler gap is growing": {GAP: lambda t: 1e-4 + 0.05 * t**2},
    "The sampler gap is large": {GAP: lambda t: 0.3},
    "Many answers are cut off": {CUT: lambda t: 0.05 + 0.6 * t},
}


def logged(folder, curves, steps=40, every=1, noise=0.0, **flags):
    folder.mkdir(exist_ok=True)
    (folder / "args.json").write_text(json.dumps(flags))
    generator = random.Random(steps + every)
    lines = (
        {"step": step, **{key: at(step / steps) * (1 + generator.uniform(-noise, noise)) for key, at in curves.items()}}
        for step in sorted({1, steps, *range(every, steps, every)})
    )
    append_records(folder / "logging.jsonl", lines)
    return folder


def found(folder, status="flagged"):
    return {each.title: each for each in attention.findings(load_runs([folder])[0]) if each.status == status}


@pytest.mark.parametrize(("steps", "every"), [(20, 1), (20, 5), (40, 1), (43, 5), (2000, 10)])
def test_a_noisy_healthy_run_passes_every_check(tmp_path, steps, every):
    run = logged(tmp_path, HEALTHY, steps, every, noise=0.4)
    assert not found(run) and len(found(run, "fine")) == 4


@pytest.mark.parametrize("title", FAULTS)
@pytest.mark.parametrize(("steps", "every"), [(20, 1), (43, 5), (2000, 10)])
def test_each_fault_raises_its_own_flag_alone(tmp_path, title, steps, every):
    (finding,) = found(logged(tmp_path, HEALTHY | FAULTS[title], steps, every, noise=0.03)).values()
    assert finding.title == title and next(iter(FAULTS[title])) in finding.evidence
    flags = [word.split()[0][2:] for word in finding.remedy.split("`")[1::2] if word.startswith("--")]
    assert flags and set(flags) <= set(TrainConfig.model_fields)


@pytest.mark.parametrize("steps", [1, 2, 9])
def test_a_very_short_run_is_not_judged(tmp_path, steps):
    run = logged(tmp_path, {"reward": lambda t: 0, ENTROPY: lambda t: 1 - t, GAP: abs, EQUAL: abs, CUT: abs}, steps)
    unchecked = found(run, "unchecked").values()
    assert not found(run) and len(unchecked) == 4 and all(f"the run has {steps}." in e.evidence for e in unchecked)


def test_one_spike_and_an_entropy_that_was_always_low_are_no_fault(tmp_path):
    assert not found(logged(tmp_path, HEALTHY | {GAP: lambda t: 5.0 if t == 1 else 1e-4, ENTROPY: lambda t: 0.05}))


def test_a_late_fault_in_a_long_run_is_not_averaged_away(tmp_path):
    run = logged(tmp_path, HEALTHY | {GAP: lambda t: 0.05 if t > 0.98 else 1e-4}, steps=5000, every=10)
    assert list(found(run)) == ["The sampler gap is growing"]


def test_a_line_counts_for_the_steps_that_it_covers(tmp_path):
    run = logged(tmp_path, {"reward": abs, CUT: lambda t: 1.0 if t == 1 else 0.1}, steps=21, every=10)
    assert "In steps 11 to 21, the length limit ended 18% " in found(run, "fine")["Cut-off answers"].evidence


def test_a_key_that_was_not_logged_is_named_with_its_flag_on_the_page_and_the_terminal(tmp_path, capsys):
    run = logged(tmp_path / "\x1b[31m", {"reward": abs, EQUAL: lambda t: 1, CUT: lambda t: 0})
    shown, printed = section(report(tmp_path, run), "needs-attention"), capsys.readouterr().out
    shown = re.sub("<.*?>", "", shown)
    for text in ("Most groups give no signal", "100%", "--log_entropy true", "--log_rollout_offpolicy_metrics true"):
        assert text in shown and text in printed
    assert "1 flagged, 1 fine, 2 not checked" in printed and "\x1b" not in printed


def test_sampled_log_probs_stand_in_for_the_entropy(tmp_path):
    curves = {"reward": abs, "rollout_correction/rollout_log_ppl": FAULTS["Entropy has collapsed"][ENTROPY]}
    assert list(found(logged(tmp_path, curves))) == ["Entropy has collapsed"]


@pytest.mark.parametrize("key", ["value_loss", "teacher_kl"])
def test_equal_rewards_are_no_fault_with_a_critic_or_a_teacher(tmp_path, key):
    assert not found(logged(tmp_path, HEALTHY | {EQUAL: lambda t: 1, key: abs}))


def test_no_remedy_is_a_flag_that_the_run_had(tmp_path):
    faults = {key: curve for fault in FAULTS.values() for key, curve in fault.items()}
    flags = {"dynamic_sample": True, "overlong_filter": True, "entropy_coef": 0.001}
    flags["rollout_importance_sampling_mode"] = "token_truncate"
    plain, tuned = (
        " ".join(each.remedy for each in found(logged(tmp_path / name, HEALTHY | faults, **own)).values())
        for name, own in (("plain", {}), ("tuned", flags))
    )
    for flag, value in flags.items():
        assert (typed := f"--{flag} {str(value).lower()}") in plain and typed not in tuned


@pytest.mark.parametrize(("cut", "total", "flagged"), [(5, 20, True), (4, 20, False), (19, 19, False)])
def test_cut_off_answers_of_the_last_evaluation(tmp_path, cut, total, flagged):
    append_records(tmp_path / "logging.jsonl", [{"step": 0, "eval_reward": 0.1}])
    rows = [{"step": 0, "row": n, "finish_reason": "length" if n < cut else "stop"} for n in range(total)]
    append_records(tmp_path / "eval_completions.jsonl", rows)
    assert [f"{cut} of {total}" in each.evidence for each in found(tmp_path).values()] == [True] * flagged


@pytest.mark.parametrize(
    ("losses", "flagged"), [([2, 1, 1.3], True), ([2, 1, 1.05], False), ([0.7, 0.001, 0.01], False), ([1, 2], False)]
)
def test_a_held_out_loss_that_has_risen(tmp_path, losses, flagged):
    append_records(tmp_path / "logging.jsonl", [{"step": n, "loss": 1, "eval_loss": x} for n, x in enumerate(losses)])
    assert list(found(tmp_path)) == ["The held-out loss has risen"] * flagged


def test_a_loss_that_is_not_finite(tmp_path):
    append_records(tmp_path / "logging.jsonl", [{"step": 1, "loss": 1}, {"step": 2, "loss": float("nan")}])
    assert "1 of 2 lines, first at step 2" in found(tmp_path)["The loss is not finite"].evidence


def test_the_manual_gives_the_thresholds():
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    a = attention
    for text in (
        f"at least {a.MIN_WINDOW} and at most {a.MAX_WINDOW} steps",
        f"below {a.COLLAPSED_ENTROPY} and below {a.COLLAPSED_SHARE:.0%} of",
        f"at least {a.NO_SIGNAL_SHARE:.0%}",
        f"at least {a.NOTABLE_GAP} and {a.GAP_GROWTH:g} times that of the start, or at least {a.LARGE_GAP}",
        f"at least {a.CUT_OFF_SHARE:.0%} of {a.MIN_EVALUATED} or more",
        f"{a.OVERFIT_SHARE:.0%} and {a.OVERFIT_RISE} above",
    ):
        assert text in manual
