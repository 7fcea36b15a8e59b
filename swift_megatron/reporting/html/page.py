"""The HTML report: one file, with no script and nothing to fetch. Everything from a run is escaped."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from html import escape
from importlib.resources import files
from typing import Any

from swift_megatron.reporting.formatting import format_number
from swift_megatron.reporting.html.charts import MAX_POINTS, Series, render_chart
from swift_megatron.reporting.html.episodes import clipped, content_text, render_episode, render_images
from swift_megatron.reporting.html.runs import Run, as_number

MAX_TEXT_LENGTH = 20_000
# The stylesheet has this many colours, as classes run0, run1, ...
_COLOURS = 10
_LISTED_CAUSES = 5
_EPISODE_KEYS = ("num_turns", "tool_calls", "tool_failures")

# A key goes to the first section that has a pattern for it, and takes that pattern's place there.
_SECTIONS = {
    "Training": ("loss", "acc", "mae", "grad_norm", "learning_rate", ".*_loss", "loss_.*"),
    "Rewards and KL": ("reward", "kl", "rewards/.*", "reward_.*", "frac_reward_.*"),
    "Episodes": ("num_turns", "tools/.*", "episodes/.*"),
    "Throughput": (
        "tokens_per_second",
        "tokens_saved",
        "step_time",
        r"memory\(GiB\)",
        "(?i).*(mfu|flop).*",
        "time/.*",
        ".*_time",
    ),
    "Rollout mismatch": ("rollout_correction/(kl|k3_kl)", "rollout_correction/.*"),
    "Other metrics": ("(?s).*",),
}
# The same numbers as step_time.
_DUPLICATE_KEY = "train_speed(s/it)"
_OVERVIEW_KEYS = ("loss", "eval_loss", "reward", "eval_reward", "rewards/accuracies", "tokens_per_second")


def render_report(runs: Sequence[Run]) -> str:
    title = escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs")
    sections = {
        "Runs": _overview(runs),
        "Differing flags": _differing_flags(runs),
        **_chart_sections(runs),
        "Completions": "".join(_completions(index, run) for index, run in enumerate(runs)),
        "Shared flags" if len(runs) > 1 else "Flags": _shared_flags(runs),
    }
    shown = [(name.lower().replace(" ", "-"), name, body) for name, body in sections.items() if body]
    links = "".join(f'<a href="#{anchor}">{name}</a>' for anchor, name, _ in shown)
    main = "\n".join(f'<section id="{anchor}"><h2>{name}</h2>{body}</section>' for anchor, name, body in shown)
    style = files("swift_megatron.reporting.html").joinpath("report.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Training report: {title}</title><style>{style}</style></head>
<body><header><p>Training report</p><h1>{title}</h1></header><nav>{links}</nav>
<main>{main}</main>
<footer>A legend gives the last logged value; dashed lines are evaluation. A curve of more than {MAX_POINTS} points
is drawn as local means, inside a band from the lowest value to the highest.</footer></body></html>
"""


def _colour(index: int) -> str:
    return f"run{index % _COLOURS}"


def _run_label(index: int, run: Run) -> str:
    return f'<span class="run {_colour(index)}"><i></i>{escape(run.name)}</span>'


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{cell}</th>" for cell in header)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _number(value: Any) -> str:
    number = as_number(value)
    return "n/a" if math.isnan(number) else format_number(number)


def _overview(runs: Sequence[Run]) -> str:
    keys = [key for key in _OVERVIEW_KEYS if any(key in run.curves for run in runs)]
    rows = [
        [
            _run_label(index, run),
            *(escape(str(run.flags.get(flag, ""))) for flag in ("task", "model")),
            escape(str(run.last_line.get("iteration", run.last_line["step"]))),
            *(_number(run.curves[key][-1][1]) if key in run.curves else "" for key in keys),
        ]
        for index, run in enumerate(runs)
    ]
    warnings = [
        f'<p class="warning">{escape(run.name)}: damaged log lines left out: {run.damaged_lines:,}.</p>'
        for run in runs
        if run.damaged_lines
    ]
    return _table(["run", "task", "model", "step", *keys], rows) + "".join(warnings)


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
    return _table(["flag", *(_run_label(index, run) for index, run in enumerate(runs))], rows) if rows else ""


def _shared_flags(runs: Sequence[Run]) -> str:
    rows = [[flag, values[0]] for flag, values in _flag_values(runs).items() if len(set(values)) == 1]
    return f"<details><summary>{len(rows)} flags</summary>{_table(['flag', 'value'], rows)}</details>" if rows else ""


def _chart_sections(runs: Sequence[Run]) -> dict[str, str]:
    keys = sorted({key.removeprefix("eval_") for run in runs for key in run.curves} - {_DUPLICATE_KEY})
    sections = {}
    for name, patterns in _SECTIONS.items():
        own = list(dict.fromkeys(key for pattern in patterns for key in keys if re.fullmatch(pattern, key)))
        keys = [key for key in keys if key not in own]
        if own:
            sections[name] = f'<div class="charts">{"".join(_chart(key, runs) for key in own)}</div>'
    return sections


def _chart(key: str, runs: Sequence[Run]) -> str:
    series = []
    for index, run in enumerate(runs):
        for logged, is_eval in ((key, False), (f"eval_{key}", True)):
            if logged in run.curves:
                labels = (run.name, f"{run.name} (eval)") if len(runs) > 1 else ("train", "eval")
                series.append(Series(labels[is_eval], _colour(index), run.curves[logged], is_eval))
    return render_chart(key, series)


def _completions(index: int, run: Run) -> str:
    if not run.completions:
        return ""
    last_step = max(run.completions)
    steps = [
        f"<details{' open' if step == last_step else ''}><summary>Step {step:,} <small>{len(rows)} sampled, "
        f"from the highest reward to the lowest</small></summary>{_dropped(run.failures[step])}"
        f"{''.join(map(_completion, rows))}</details>"
        for step, rows in run.completions.items()
    ]
    return f"<h3>{_run_label(index, run)}</h3>{''.join(steps)}"


def _dropped(causes: Counter[str]) -> str:
    if not causes:
        return ""
    items = "".join(f"<li>{count:,} x {clipped(cause)}</li>" for cause, count in causes.most_common(_LISTED_CAUSES))
    return f'<div class="dropped warning">Episodes dropped in this step: {causes.total():,}<ul>{items}</ul></div>'


def _completion(row: dict[str, Any]) -> str:
    scores: list[tuple[str, Any]] = [(key, row[key]) for key in ("reward", "advantage") if key in row]
    if isinstance(row.get("rewards"), dict):
        scores += row["rewards"].items()
    scores += [(key, row[key]) for key in _EPISODE_KEYS if key in row]
    chips = "".join(f"<span>{escape(name)} <b>{_number(value)}</b></span>" for name, value in scores)
    if row.get("messages") or row.get("failure"):
        prompt = row.get("prompt", "")
        asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        row = row if row.get("messages") else row | {"messages": asked, "prompt_length": len(asked)}
        return f'<article><p class="scores">{chips}</p>{render_images(row)}{render_episode(row)}</article>'
    # A browser drops one newline after <pre>, which must not be the text's own.
    texts = "".join(
        f'<div><h4>{key}</h4><pre class="{key}">\n{escape(_text(row.get(key, "")))}</pre></div>'
        for key in ("prompt", "completion")
    )
    return f'<article><p class="scores">{chips}</p>{render_images(row)}{texts}</article>'


def _text(value: Any) -> str:
    """A string as it is, and a conversation turn by turn."""
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        value = "\n\n".join(f"{turn.get('role')}: {content_text(turn.get('content') or '')}" for turn in value)
    text = str(value)
    extra = len(text) - MAX_TEXT_LENGTH
    return f"{text[:MAX_TEXT_LENGTH]}\n[{extra:,} more characters in completions.jsonl]" if extra > 0 else text
