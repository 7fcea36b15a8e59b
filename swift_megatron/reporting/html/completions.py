"""Sampled completions, as HTML. Rows may have any shape, and all that they hold is escaped."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from html import escape
from typing import Any

from swift_megatron.reporting.html.episodes import clipped, content_text, render_episode, render_images
from swift_megatron.reporting.html.markup import counted, number
from swift_megatron.reporting.html.runs import Run
from swift_megatron.reporting.html.samples import Answers, FollowedDataset, Row

MAX_TEXT_LENGTH = 20_000
_MAX_GOLD_LENGTH = 1_000
_PREVIEW_LENGTH = 90
_LISTED_CAUSES = 5
_EPISODE_KEYS = ("num_turns", "tool_calls", "tool_failures")


def render_training_samples(run: Run, *, opened: bool) -> str:
    last_step = max(run.completions, default=None)
    return "".join(
        f"<details{' open' * (opened and step == last_step)}><summary>Step {step:,} <small>{len(rows)} of {total:,}, "
        f"highest reward first</small></summary>{_dropped(failures)}"
        f"{''.join(map(_completion, rows))}</details>"
        for step, (rows, total, failures) in run.completions.items()
    )


def render_evaluation_samples(run: Run, *, opened: bool) -> str:
    parts = []
    for dataset in run.evaluations.datasets:
        parts.append(f'<p class="lead">{_dataset_summary(dataset, run.evaluations.steps)}</p>')
        parts += [
            _followed_prompt(answers, opened=opened and not index, names_steps=run.has_trained)
            for index, answers in enumerate(dataset.prompts)
        ]
    return "".join(parts)


def _dataset_summary(dataset: FollowedDataset, steps: list[int]) -> str:
    name = f"<b>{clipped(dataset.name)}</b>: " if dataset.name else ""
    text = f"{name}{len(dataset.prompts)} of {counted(len(dataset.changes), 'prompt')}"
    if not (changes := [each for each in dataset.changes if not math.isnan(each)]):
        return f"{text}."
    if len(steps) == 1:
        return f"{text}, from the highest mean reward to the lowest."
    rose, fell = sum(each > 1e-9 for each in changes), sum(each < -1e-9 for each in changes)
    return (
        f"{text}, from the greatest gain to the least. Between steps {steps[0]:,} and {steps[-1]:,} the mean reward "
        f"rose for {rose:,}, fell for {fell:,} and stayed for {len(changes) - rose - fell:,}."
    )


def _followed_prompt(by_step: dict[int, Answers], *, opened: bool, names_steps: bool) -> str:
    steps = list(by_step)
    row = by_step[steps[-1]].rows[0]
    ends = [by_step[step].reward for step in dict.fromkeys([steps[0], steps[-1]])]
    trend = "" if all(map(math.isnan, ends)) else f'<span class="trend">reward {" → ".join(map(number, ends))}</span>'
    # An episode shows its own prompt and pictures, which an environment may have changed.
    asked = "" if row.get("messages") else render_images(row) + _block("prompt", _text(row.get("prompt", "")))
    answers = "".join(_answers(step if names_steps else None, each) for step, each in by_step.items())
    return (
        f'<details class="followed"{" open" * opened}><summary>{trend}<bdi>{escape(_preview(row))}</bdi></summary>'
        f'<article><div class="asked">{_chips(_origin(row))}{asked}{_gold(row)}</div>'
        f'<div class="answers">{answers}</div></article></details>'
    )


def _answers(step: int | None, answers: Answers) -> str:
    title = [] if step is None else [f"step {step:,}"]
    if answers.total > 1:
        title.append(f"{len(answers.rows)} of {answers.total:,} answers")
        title += [] if math.isnan(answers.reward) else [f"mean reward {number(answers.reward)}"]
    shown = "".join(
        f'<div class="answer">{render_images(row) + _episode(row) if _is_episode(row) else _answer(row)}'
        f"{_chips(_scores(row))}</div>"
        for row in answers.rows
    )
    return f"<div><h4>{' · '.join(title) or 'completion'}</h4>{shown}</div>"


def _answer(row: Row) -> str:
    return _pre("completion", _text(row.get("completion", "")))


def _completion(row: Row) -> str:
    head = _chips([*_scores(row), *_origin(row)]) + render_images(row)
    if _is_episode(row):
        return f"<article>{head}{_episode(row)}{_gold(row)}</article>"
    prompt = _block("prompt", _text(row.get("prompt", "")))
    return f"<article>{head}<div>{prompt}{_gold(row)}</div><div><h4>completion</h4>{_answer(row)}</div></article>"


def _is_episode(row: Row) -> bool:
    return bool(row.get("messages") or row.get("failure"))


def _episode(row: Row) -> str:
    prompt = row.get("prompt", "")
    asked = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    return render_episode(row if row.get("messages") else row | {"messages": asked, "prompt_length": len(asked)})


def _dropped(causes: Counter[str]) -> str:
    if not causes:
        return ""
    items = "".join(f"<li>{count:,} x {clipped(cause)}</li>" for cause, count in causes.most_common(_LISTED_CAUSES))
    return f'<div class="dropped warning">Episodes dropped in this step: {causes.total():,}<ul>{items}</ul></div>'


def _scores(row: Row) -> Iterator[str]:
    scores: list[tuple[str, Any]] = [(key, row[key]) for key in ("reward", "advantage") if key in row]
    rewards = row.get("rewards")
    # A lone reward would only repeat the total.
    if isinstance(rewards, dict) and list(rewards.values()) != [row.get("reward")]:
        scores += rewards.items()
    scores += [(key, row[key]) for key in _EPISODE_KEYS if key in row]
    yield from (f"<span><bdi>{clipped(name)}</bdi> <b>{number(value)}</b></span>" for name, value in scores)
    if (reason := row.get("finish_reason")) == "length":
        yield '<span class="cut">finish <b>length</b> (cut off)</span>'
    elif reason:
        yield f"<span>finish <b>{clipped(str(reason))}</b></span>"


def _origin(row: Row) -> Iterator[str]:
    if "row" in row:
        file = str(row.get("file") or row.get("dataset") or "")
        name = clipped(file.rstrip("/").rpartition("/")[2])
        yield f'<span title="{clipped(file)}"><bdi>{name}</bdi> row <b>{clipped(str(row["row"]))}</b></span>'


def _chips(chips: Iterable[str]) -> str:
    return f'<p class="scores">{joined}</p>' if (joined := "".join(chips)) else ""


def _gold(row: Row) -> str:
    if (gold := row.get("gold")) is None:
        return ""
    text = gold if isinstance(gold, str) else json.dumps(gold, ensure_ascii=False)
    # A worked solution ends in its answer, so the middle goes.
    return f'<div class="block"><h4>gold answer</h4><pre class="gold">\n{clipped(text, _MAX_GOLD_LENGTH)}</pre></div>'


def _block(name: str, text: str) -> str:
    return f'<div class="block"><h4>{name}</h4>{_pre(name, text)}</div>'


def _pre(kind: str, text: str) -> str:
    if (extra := len(text) - MAX_TEXT_LENGTH) > 0:
        text = f"{text[:MAX_TEXT_LENGTH]}\n[{extra:,} more characters not shown]"
    # A browser drops one newline after <pre>, which must not be the text's own.
    return f'<pre class="{kind}">\n{escape(text)}</pre>'


def _turns(value: Any) -> list[dict[str, Any]]:
    return value if isinstance(value, list) and all(isinstance(turn, dict) for turn in value) else []


def _text(value: Any) -> str:
    """A string or a lone user's turn as it is, and a conversation turn by turn."""
    turns = [(turn.get("role"), content_text(turn.get("content") or "")) for turn in _turns(value)]
    if [role for role, _ in turns] == ["user"]:
        return turns[0][1]
    return "\n\n".join(f"{role}: {text}" for role, text in turns) if turns else str(value)


def _preview(row: Row) -> str:
    """The start of the prompt's last question."""
    asked = [turn for turn in _turns(row.get("prompt")) if turn.get("role") == "user"]
    asked = asked[-1:] or [turn for turn in _turns(row.get("messages")) if turn.get("role") == "user"][:1]
    text = " ".join(_text(asked or row.get("prompt", ""))[: 10 * _PREVIEW_LENGTH].split())
    return text if len(text) <= _PREVIEW_LENGTH else f"{text[:_PREVIEW_LENGTH]}…"
