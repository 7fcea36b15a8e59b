"""What the evaluations found: each dataset's first and last results, and the best checkpoint."""

from collections.abc import Sequence
from html import escape

from swift_megatron.config.best_metric import should_rise
from swift_megatron.config.dataset_names import split_key
from swift_megatron.reporting.html.markup import number, prose, run_label, table
from swift_megatron.reporting.html.questions import measures_of, pass_keys, question_of
from swift_megatron.reporting.html.runs import Curve, Run, finite

_OF_GENERATION = {"completions/mean_length": "mean length", "completions/clipped_ratio": "share cut off"}


def headline_keys(runs: Sequence[Run]) -> list[str]:
    """Without `eval_`."""
    passes = sorted({key for run in runs for key in pass_keys(run)}, key=lambda key: (len(key), key))
    own = [f"eval_{key}" for run in runs for key in question_of(run).evaluated]
    keys = dict.fromkeys(["eval_reward", *passes, *own])
    return [key.removeprefix("eval_") for key in keys if any(key in run.curves for run in runs)]


def first_to_last(curve: Curve) -> str:
    last = f"<b>{number(curve[-1][1])}</b>"
    return last if len(curve) == 1 else f'<span class="before">{number(curve[0][1])} →</span> {last}'


def step_span(first: int, last: int) -> str:
    return f"{last:,}" if first == last else f"{first:,} → {last:,}"


def results_table(runs: Sequence[Run]) -> str:
    keys = headline_keys(runs) + [key for key in _OF_GENERATION if any(f"eval_{key}" in run.curves for run in runs)]
    rows = []
    for index, run in enumerate(runs):
        pooled = {key.removeprefix("eval_"): curve for key, curve in run.curves.items() if key.startswith("eval_")}
        for name, curves in {_pooled_name(run): pooled, **run.dataset_curves}.items():
            if steps := sorted({step for key in keys for step, _ in curves.get(key, ())}):
                label = f"{run_label(index, run.name)}<br>" * (len(runs) > 1) + escape(name)
                span = step_span(steps[0], steps[-1])
                cells = [first_to_last(curves[key]) if key in curves else "" for key in keys]
                rows.append([label, *cells, *[span * run.has_trained] * _any_trained(runs)])
    header = ["dataset", *(escape(_OF_GENERATION.get(key, key)) for key in keys), *["steps"] * _any_trained(runs)]
    return table(header, rows) if rows else ""


def best_checkpoint(run: Run) -> str:
    """As HTML. The metric that the run watched decides, or else its measure of success."""
    given = run.flags.get("metric_for_best_model")
    if not given and run.flags.get("early_stop_interval"):
        given = "reward" if "eval_reward" in run.curves else "loss"
    evaluated = [key for key in measures_of(run) if key.startswith("eval_")]
    metric = str(given or "".join(evaluated[:1])).removeprefix("eval_")
    dataset, key = split_key(metric, list(run.dataset_curves))
    curve = finite(run.dataset_curves[dataset].get(key, []) if dataset else run.curves.get(f"eval_{key}", []))
    if not (curve and curve[-1][0] and run.has_trained):
        return ""
    sign = -1 if should_rise(key, run.flags.get("greater_is_better") if given else None) else 1
    # Among equals the earliest wins, as in training.
    ranked = sorted(curve, key=lambda point: sign * point[1])
    saved = next((point for point in ranked if point[0] in run.checkpoints), None)
    step, value = ranked[0]
    if saved:
        text = f"The best checkpoint is `checkpoint-{saved[0]}`, with an `eval_{metric}` of {number(saved[1])}."
    else:
        text = "No evaluated step has a checkpoint in the run's folder."
    if not saved or saved[1] != value:
        when = f"at step {step:,}" if step else "before training"
        text += f" The best `eval_{metric}` was {number(value)}, {when}."
    if saved and saved[1] != value and step and not given:
        text += f" `--metric_for_best_model {metric}` with a `--save_steps` of `--eval_steps` keeps such a step."
    return prose(text)


def _pooled_name(run: Run) -> str:
    specs = run.flags.get("val_dataset")
    if run.dataset_curves or not isinstance(specs, list) or len(specs) > 1:
        return "all datasets"
    return str(specs[0]).rstrip("/").rpartition("/")[2] if specs else "held-out rows"


def _any_trained(runs: Sequence[Run]) -> bool:
    return any(run.has_trained for run in runs)
