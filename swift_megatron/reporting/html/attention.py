"""The checks of a run's log. They give plain text, for the page and for the terminal; docs/report.md has the rules."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from swift_megatron.reporting.formatting import format_number
from swift_megatron.reporting.html.runs import Curve, Run

# A check reads a quarter of the run at its end, and a trend as much at its start, but within these numbers of steps.
MIN_WINDOW, MAX_WINDOW = 10, 100
COLLAPSED_ENTROPY, COLLAPSED_SHARE = 0.1, 0.25
NO_SIGNAL_SHARE = 0.8
NOTABLE_GAP, GAP_GROWTH, LARGE_GAP = 0.01, 3.0, 0.1
CUT_OFF_SHARE, MIN_EVALUATED = 0.25, 20
OVERFIT_SHARE, OVERFIT_RISE = 0.1, 0.05

_GAP, _CUT_OFF = "rollout_correction/k3_kl", "completions/clipped_ratio"
# Minus the mean log-prob of sampled tokens estimates the entropy.
_ENTROPIES = ("entropy/entropy_mean", "rollout_correction/rollout_log_ppl")


@dataclass(frozen=True)
class Finding:
    """Backticks mark keys and flags. Only what is flagged has a remedy."""

    status: Literal["flagged", "fine", "unchecked"]
    title: str
    evidence: str
    remedy: str = ""


@dataclass(frozen=True)
class _Window:
    """Neighbouring lines of one key, which together cover the steps from `after` + 1 on."""

    after: int
    points: Curve

    @property
    def steps(self) -> str:
        return f"steps {self.after + 1:,} to {self.points[-1][0]:,}"

    @property
    def median(self) -> float:
        return statistics.median(value for _, value in self.points)

    @property
    def mean(self) -> float:
        """A line holds the mean since the line before, so it counts once for each of those steps."""
        steps, values = zip(*self.points, strict=True)
        return statistics.fmean(values, [later - earlier for earlier, later in pairwise([self.after, *steps])])


def findings(run: Run) -> list[Finding]:
    """Of the checks that apply to this kind of run."""
    checks: list[Callable[[Run], Iterator[Finding]]] = [_not_finite]
    if "reward" in run.curves:
        checks += [_entropy, _signal, _sampler_gap, _cut_off_in_training]
    elif "jsd_loss" not in run.curves:
        checks.append(_overfitting)
    # A cut-off answer is misjudged only where there is a judge.
    if "eval_reward" in run.curves:
        checks.append(_cut_off_in_evaluation)
    return [finding for check in checks for finding in check(run)]


def _entropy(run: Run) -> Iterator[Finding]:
    key = next((key for key in _ENTROPIES if run.finite(key)), _ENTROPIES[0])
    if unchecked := _cannot_check(run, "Entropy", key, "--log_entropy true", trend=True):
        yield unchecked
        return
    # The highest early value, since a collapse may be over within the first window.
    step, start = max(_start(run, key).points, key=lambda point: point[1])
    end = _end(run, key)
    evidence = (
        f"`{key}` went from {format_number(start)} at step {step:,} to {format_number(end.median)} in {end.steps}."
    )
    if end.median >= min(COLLAPSED_ENTROPY, COLLAPSED_SHARE * start):
        yield Finding("fine", "Entropy", evidence)
        return
    bonus = "raise `--entropy_coef`" if run.flags.get("entropy_coef") else "add `--entropy_coef 0.001`"
    remedy = (
        "The policy gives nearly the same answer every time, so it no longer finds better ones. Unless it has solved "
        f"the task, go back to an earlier checkpoint and lower `--lr`, {bonus}, or raise `--beta`."
    )
    yield Finding("flagged", "Entropy has collapsed", evidence, remedy)


def _signal(run: Run) -> Iterator[Finding]:
    key, title = "frac_reward_zero_std", "Signal in groups"
    if "value_loss" in run.curves or "teacher_kl" in run.curves:
        return  # A critic or a teacher gives a signal whatever the other answers score.
    if unchecked := _cannot_check(run, title, key, "--num_generations 2"):
        yield unchecked
        return
    end = _end(run, key)
    evidence = f"In {end.steps}, {end.mean:.0%} of the groups gave all their completions the same reward (`{key}`)."
    if end.mean < NO_SIGNAL_SHARE:
        yield Finding("fine", title, evidence)
        return
    if rewards := run.finite("reward"):
        first, last = format_number(rewards[0][1]), format_number(_end(run, "reward").mean)
        evidence += f" The mean reward was {last} there, and {first} at step {rewards[0][0]:,}."
    resample = "" if run.flags.get("dynamic_sample") else " `--dynamic_sample true` replaces such groups."
    remedy = (
        "Such groups have no advantage, so they teach nothing. If their reward is high, the prompts are solved: stop, "
        "or add harder ones. If it is low, check the reward on the completions, give partial credit, or raise "
        f"`--num_generations`.{resample}"
    )
    yield Finding("flagged", "Most groups give no signal", evidence, remedy)


def _sampler_gap(run: Run) -> Iterator[Finding]:
    if unchecked := _cannot_check(run, "Sampler gap", _GAP, "--log_rollout_offpolicy_metrics true", trend=True):
        yield unchecked
        return
    start, end = _start(run, _GAP), _end(run, _GAP)
    evidence = (
        f"`{_GAP}` went from {format_number(start.median)} in {start.steps} "
        f"to {format_number(end.median)} in {end.steps}."
    )
    growing = end.median >= max(NOTABLE_GAP, GAP_GROWTH * start.median)
    if not growing and end.median < LARGE_GAP:
        yield Finding("fine", "Sampler gap", evidence)
        return
    flags = run.flags
    filtered = flags.get("top_k", -1) not in (-1, 0) or flags.get("top_p", 1) != 1
    filtered |= flags.get("repetition_penalty", 1) != 1
    advice = {
        "Lower `--max_staleness`.": flags.get("async_generate") and flags.get("max_staleness") not in (0, 1),
        "Drop `--top_k`, `--top_p` and `--repetition_penalty`, which vLLM's log-probs include.": filtered
        and flags.get("use_vllm"),
        "Correct for the gap with `--rollout_importance_sampling_mode token_truncate`.": not flags.get(
            "rollout_importance_sampling_mode"
        ),
        "Check with `megatron verify` that the sampler gets the trainer's weights, and try a lower `--lr`.": True,
    }
    remedy = "The completions come from another distribution than the one being trained, which biases the gradient. "
    remedy += " ".join(sentence for sentence, applies in advice.items() if applies)
    yield Finding("flagged", f"The sampler gap is {'growing' if growing else 'large'}", evidence, remedy)


def _cut_off_in_training(run: Run) -> Iterator[Finding]:
    if unchecked := _cannot_check(run, "Cut-off answers", _CUT_OFF, None):
        yield unchecked
        return
    end = _end(run, _CUT_OFF)
    evidence = f"In {end.steps}, the length limit ended {end.mean:.0%} of the completions (`{_CUT_OFF}`)."
    if end.mean < CUT_OFF_SHARE:
        yield Finding("fine", "Cut-off answers", evidence)
        return
    masking = "" if run.flags.get("overlong_filter") else " `--overlong_filter true` leaves them out of the loss."
    remedy = f"They are rewarded as if they had finished. {_raise_limit(run)}, or reward shorter answers.{masking}"
    if not masking:
        remedy = f"`--overlong_filter` leaves them out, so they teach nothing. {_raise_limit(run)}."
    yield Finding("flagged", "Many answers are cut off", evidence, remedy)


def _cut_off_in_evaluation(run: Run) -> Iterator[Finding]:
    title, reasons = "Cut-off answers in evaluation", run.evaluations.finish_reasons
    if not (total := reasons["stop"] + reasons["length"]):
        return
    cut = reasons["length"]
    evidence = f"The length limit ended {cut:,} of {total:,} completions in the last evaluation."
    if total < MIN_EVALUATED:
        yield Finding("unchecked", title, f"{evidence} The check needs {MIN_EVALUATED} completions.")
    elif cut < CUT_OFF_SHARE * total:
        yield Finding("fine", title, evidence)
    else:
        remedy = f"They are scored as they stand, so the result may understate the model. {_raise_limit(run)}."
        yield Finding("flagged", "Many evaluated answers are cut off", evidence, remedy)


def _overfitting(run: Run) -> Iterator[Finding]:
    if len(losses := run.finite("eval_loss")) < 3:
        return
    (step, lowest), (last_step, last) = min(losses, key=lambda point: point[1]), losses[-1]
    evidence = f"`eval_loss` was lowest at step {step:,}, with {format_number(lowest)}."
    if step != last_step:
        evidence += f" At step {last_step:,} it was {format_number(last)}."
    if last - lowest < max(OVERFIT_RISE, OVERFIT_SHARE * abs(lowest)):
        yield Finding("fine", "Held-out loss", evidence)
    else:
        remedy = "The model has got worse on rows that it does not train on. Train for fewer steps, or lower `--lr`."
        yield Finding("flagged", "The held-out loss has risen", evidence, remedy)


def _not_finite(run: Run) -> Iterator[Finding]:
    losses = run.curves.get("loss", [])
    if steps := sorted(dict(losses).keys() - dict(run.finite("loss")).keys()):
        evidence = f"`loss` is not finite in {len(steps):,} of {len(losses):,} lines, first at step {steps[0]:,}."
        yield Finding("flagged", "The loss is not finite", evidence, "Lower `--lr`, or train in bfloat16 or float32.")


def _raise_limit(run: Run) -> str:
    limit = run.flags.get("max_completion_length")
    return "Raise `--max_completion_length`" + (f" from {limit:,}" if type(limit) is int else "")


def _cannot_check(run: Run, title: str, key: str, flag: str | None, *, trend: bool = False) -> Finding | None:
    if not (points := _trained(run, key)):
        return Finding("unchecked", title, f"`{key}` was not logged." + (f" `{flag}` logs it." if flag else ""))
    needed, steps = MIN_WINDOW * (1 + trend), points[-1][0]
    if steps < needed:
        return Finding("unchecked", title, f"The check needs {needed} steps, and the run has {steps}.")
    if trend and _start(run, key).points[-1][0] > _end(run, key).after:
        return Finding("unchecked", title, f"`{key}` is in too few lines. Lower `--logging_steps`.")
    return None


def _trained(run: Run, key: str) -> Curve:
    return [point for point in run.finite(key) if point[0] > 0]


def _window_steps(points: Curve) -> int:
    return min(max(points[-1][0] // 4, MIN_WINDOW), MAX_WINDOW)


def _start(run: Run, key: str) -> _Window:
    """A key may begin late, when a resumed run turns it on."""
    points = _trained(run, key)
    after = points[0][0] - 1
    return _Window(after, [point for point in points if point[0] <= after + _window_steps(points)])


def _end(run: Run, key: str) -> _Window:
    points = _trained(run, key)
    cut = points[-1][0] - _window_steps(points)
    after = max((step for step, _ in points if step <= cut), default=0)
    return _Window(after, [point for point in points if point[0] > after])
