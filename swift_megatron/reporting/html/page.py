"""The HTML report: one file, with no script and nothing to fetch. Everything from a run is escaped."""

import json
import re
from collections.abc import Callable, Sequence
from html import escape
from importlib.resources import files

from swift_megatron.reporting.html.attention import findings
from swift_megatron.reporting.html.chart_sections import LATER_SECTIONS, Charts, render_charts
from swift_megatron.reporting.html.charts import MAX_POINTS
from swift_megatron.reporting.html.completions import render_evaluation_samples, render_training_samples
from swift_megatron.reporting.html.evaluation import (
    best_checkpoint,
    first_to_last,
    headline_keys,
    results_table,
    step_span,
)
from swift_megatron.reporting.html.markup import counted, number, prose, run_label, table
from swift_megatron.reporting.html.questions import measures_of, question_of
from swift_megatron.reporting.html.runs import Run

# More would push the results off the first screens.
_UNFOLDED_FLAGS = 8
_FOOTER = (
    "A legend gives the last logged value; dashed lines are evaluation. A curve of more than "
    f"{MAX_POINTS} points is drawn as local means, inside a band from the lowest value to the highest."
)


def render_report(runs: Sequence[Run]) -> str:
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    trained = any(run.has_trained for run in runs)
    kind = "Training report" if trained else "Evaluation report"
    shown = [(name.lower().replace(" ", "-"), name, body) for name, body in _sections(runs).items() if body]
    links = "".join(f'<a href="#{anchor}">{name}</a>' for anchor, name, _ in shown)
    main = "\n".join(f'<section id="{anchor}"><h2>{name}</h2>{body}</section>' for anchor, name, body in shown)
    style = files("swift_megatron.reporting.html").joinpath("report.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{kind}: {title}</title><style>{style}</style></head>
<body><header><p class="kind">{kind}</p><h1>{title}</h1>{_heading(runs[0]) if len(runs) == 1 else ""}</header>
<nav>{links}</nav>
<main>{main}</main>
<footer>{_FOOTER * trained}</footer></body></html>
"""


def _sections(runs: Sequence[Run]) -> dict[str, str]:
    """By title, in the page's order. An empty one is left out."""
    charts, alone = Charts(runs), len(runs) == 1
    questions = dict.fromkeys(question_of(run) for run in runs if run.has_trained)
    has_evaluation_samples = any(run.evaluations.steps for run in runs)
    return {
        "Runs": "" if alone else _overview(runs),
        "Needs attention": _for_each(runs, _attention),
        "Differing flags": _differing_flags(runs),
        **{question.title: render_charts(charts.take(question.charts)) for question in questions},
        "Evaluation": _evaluation(runs, charts),
        "Evaluation samples": _for_each(runs, lambda run: render_evaluation_samples(run, opened=alone)),
        "Completions": _for_each(runs, lambda run: _completions(run, opened=alone and not has_evaluation_samples)),
        **{title: render_charts(charts.take(patterns)) for title, patterns in LATER_SECTIONS.items()},
        "Each dataset": _folded("Its other keys", render_charts(charts.take_of_datasets(["(?s).*"]))),
        "All results": "" if questions else _all_results(runs),
        "Flags" if alone else "Shared flags": _shared_flags(runs),
    }


def _for_each(runs: Sequence[Run], render: Callable[[Run], str]) -> str:
    bodies = ((index, run, render(run)) for index, run in enumerate(runs))
    return "".join(f"<h3>{run_label(n, run.name)}</h3>" * (len(runs) > 1) + body for n, run, body in bodies if body)


def _folded(summary: str, body: str) -> str:
    return f'<details class="folded"><summary>{summary}</summary>{body}</details>' if body else ""


def _facts(run: Run) -> list[str]:
    """Its task, step and model, as HTML."""
    adapters = run.flags.get("adapters")
    model = " + ".join(map(str, [run.flags.get("model", ""), *(adapters if isinstance(adapters, list) else ())]))
    if not run.has_trained:
        return ["evaluation", "", escape(model)]
    step = run.last_line.get("iteration", run.last_line["step"])
    return [escape(str(run.flags.get("task", ""))), escape(str(step)), escape(model)]


def _heading(run: Run) -> str:
    task, step, model = _facts(run)
    facts = " · ".join(filter(None, [task, model, step and f"step {step}"]))
    tiles = ""
    for key in measures_of(run):
        curve = run.curves[key]
        when = f"<small>step {step_span(curve[0][0], curve[-1][0])}</small>" * run.has_trained
        tiles += f"<div><dt>{escape(key)}</dt><dd>{first_to_last(curve)}{when}</dd></div>"
    return f'<p class="facts">{facts}</p><dl class="tiles">{tiles}</dl>'


def _overview(runs: Sequence[Run]) -> str:
    keys = [*dict.fromkeys(key for run in runs for key in measures_of(run))]
    keys += ["tokens_per_second"] * any("tokens_per_second" in run.curves for run in runs)
    rows = [
        [
            run_label(index, run.name),
            *(number(run.curves[key][-1][1]) if key in run.curves else "" for key in keys),
            *_facts(run),
        ]
        for index, run in enumerate(runs)
    ]
    return table(["run", *map(escape, keys), "task", "step", "model"], rows)


def _attention(run: Run) -> str:
    found = findings(run)
    cards = [
        f'<div class="finding"><b>{each.title}</b><p>{prose(each.evidence)}</p><p>{prose(each.remedy)}</p></div>'
        for each in found
        if each.status == "flagged"
    ]
    if run.damaged_lines:
        cards.append(f'<p class="warning">{counted(run.damaged_lines, "damaged line")} of the log left out.</p>')
    fine, unchecked = (
        [f"<li><b>{each.title}.</b> {prose(each.evidence)}</li>" for each in found if each.status == status]
        for status in ("fine", "unchecked")
    )
    if not (cards or unchecked or "reward" in run.curves):
        return ""
    if unchecked:
        cards.append(f'<div class="unchecked"><h4>Not checked</h4><ul>{"".join(unchecked)}</ul></div>')
    if fine:
        summary = f"{counted(len(fine), 'check' if len(fine) == len(found) else 'other check')} found nothing"
        cards.append(f'<details class="fine"><summary>{summary}</summary><ul>{"".join(fine)}</ul></details>')
    return "".join(cards)


def _evaluation(runs: Sequence[Run], charts: Charts) -> str:
    best = "".join(
        f'<p class="lead">{f"{run_label(index, run.name)}: " * (len(runs) > 1)}{text}</p>'
        for index, run in enumerate(runs)
        if (text := best_checkpoint(run))
    )
    headline = list(map(re.escape, headline_keys(runs)))
    pooled, apart = charts.take(headline), charts.take_of_datasets(headline)
    # One run's chart by dataset has the pooled curve too.
    shown = [chart for chart in pooled if f"{chart[0]} by dataset" not in dict(apart)] + apart
    return best + results_table(runs) + render_charts(shown)


def _completions(run: Run, *, opened: bool) -> str:
    if not run.completions and "reward" in run.curves and run.flags.get("log_completions") is False:
        return f'<p class="zeros">{prose("None were saved in training. `--log_completions true` saves them.")}</p>'
    return render_training_samples(run, opened=opened)


def _all_results(runs: Sequence[Run]) -> str:
    """Every key of evaluations without training, which have no charts."""
    columns = {}
    for index, run in enumerate(runs):
        label = f"{run_label(index, run.name)}<br>" * (len(runs) > 1)
        pooled = {key.removeprefix("eval_"): curve for key, curve in run.curves.items()}
        for name, curves in {"all datasets" if run.dataset_curves else "value": pooled, **run.dataset_curves}.items():
            columns[label + escape(name)] = curves
    rows = [
        [escape(key), *(number(own[key][-1][1]) if key in own else "" for own in columns.values())]
        for key in sorted({key for own in columns.values() for key in own})
    ]
    return table(["key", *columns], rows) if rows else ""


def _flag_values(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each flag's value in each run, as HTML."""

    def shown(run: Run, flag: str) -> str:
        if flag not in run.flags:
            return "<em>not recorded</em>"
        value = run.flags[flag]
        return f"<code>{escape(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))}</code>"

    flags = sorted({flag for run in runs for flag in run.flags})
    return {f"<code>--{escape(flag)}</code>": [shown(run, flag) for run in runs] for flag in flags}


def _differing_flags(runs: Sequence[Run]) -> str:
    rows = [[flag, *values] for flag, values in _flag_values(runs).items() if len(set(values)) > 1]
    shown = table(["flag", *(run_label(index, run.name) for index, run in enumerate(runs))], rows) if rows else ""
    return shown if len(rows) <= _UNFOLDED_FLAGS else _folded(f"{len(rows)} flags", shown)


def _shared_flags(runs: Sequence[Run]) -> str:
    rows = [[flag, values[0]] for flag, values in _flag_values(runs).items() if len(set(values)) == 1]
    return _folded(counted(len(rows), "flag"), table(["flag", "value"], rows)) if rows else ""
