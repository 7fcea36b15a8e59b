"""A multi-turn episode of a completions file, message by message. Rows may have any shape, and all is escaped."""

import itertools
import json
from collections.abc import Iterator
from html import escape
from typing import Any

from swift_megatron.reporting.thumbnails import MAX_THUMBNAILS, is_thumbnail

# Of a longer episode, the page has the first and the last messages, and the start and the end of each long text.
MAX_MESSAGES = 40
MAX_EPISODE_LENGTH = 20_000
_MAX_CALLS = 8
_MAX_LABEL_LENGTH = 300
_ROLES = ("system", "user", "assistant", "tool")
_IMAGE_PARTS = ("image", "image_url", "input_image")


def render_episode(row: dict[str, Any]) -> str:
    messages = [each if isinstance(each, dict) else {"content": each} for each in _listed(row.get("messages"))]
    prompt_length = row["prompt_length"] if type(row.get("prompt_length")) is int else 0
    left_out = range(MAX_MESSAGES // 2, len(messages) - MAX_MESSAGES // 2)
    parts = {at: list(_parts(each)) for at, each in enumerate(messages) if at not in left_out}
    limit = _fair_length([len(text) for own in parts.values() for _, _, text in own])
    forks, turn, blocks = _listed(row.get("forks")), 0, []
    # A turn that was continued, or that an agent left out of its history, has no message of its own.
    replies = sum(each.get("role") == "assistant" for each in messages[prompt_length:])
    numbered = row.get("num_turns", replies) == replies
    for at, message in enumerate(messages):
        sampled = at >= prompt_length and message.get("role") == "assistant"
        turn += sampled
        if at in parts:
            if sampled and numbered and turn in forks:
                blocks.append(f'<p class="fork">Fork: the history was rewritten before turn {turn}</p>')
            blocks.append(_message(message, parts[at], limit, sampled, turn * (sampled and numbered)))
        elif at == left_out.start:
            blocks.append(f'<p class="gap">{len(left_out):,} more messages not shown</p>')
    if forks and not numbered:
        blocks.append(f'<p class="fork">Forks: the history was rewritten before turns {clipped(_as_text(forks))}</p>')
    return f'<div class="episode">{"".join([*blocks, *_remarks(row)])}</div>'


def render_images(row: dict[str, Any]) -> str:
    """Only what the row itself holds is shown: a name is never opened, here or by the browser."""
    names, thumbnails, items = _listed(row.get("images")), _listed(row.get("thumbnails")), []
    for name, small in itertools.zip_longest(names[:MAX_THUMBNAILS], thumbnails[: min(len(names), MAX_THUMBNAILS)]):
        picture = f'<img alt="" src="data:image/jpeg;base64,{small}">' if is_thumbnail(small) else ""
        items.append(f"<li>{picture}<small>{clipped(_as_text(name))}</small></li>")
    if len(names) > MAX_THUMBNAILS:
        items.append(f"<li><small>{len(names) - MAX_THUMBNAILS:,} more not shown</small></li>")
    return f'<ul class="images">{"".join(items)}</ul>' if items else ""


def content_text(content: Any) -> str:
    """A list of text and image parts reads as its text, with a mark for each image."""
    parts = _listed(content)
    if parts and all(isinstance(part, dict) and part.get("type") in ("text", *_IMAGE_PARTS) for part in parts):
        return "".join(_as_text(part.get("text", "")) if part["type"] == "text" else "[image]" for part in parts)
    return _as_text(content)


def clipped(text: str, limit: int = _MAX_LABEL_LENGTH) -> str:
    """As HTML."""
    if (extra := len(text) - limit) > 0:
        text = f"{text[: limit // 2]}\n[{extra:,} more characters not shown]\n{text[limit // 2 + extra :]}"
    return escape(text)


def _message(message: dict[str, Any], parts: list[tuple[str, str, str]], limit: int, sampled: bool, turn: int) -> str:
    role = message.get("role")
    details = [f"turn {turn}" if turn else None, message.get("name")]
    title = clipped(" · ".join(str(each) for each in (role, *details) if each))
    # A browser drops one newline after <pre>, which must not be the text's own.
    body = "".join(
        f'{f"<small>{clipped(label)}</small>" if label else ""}<pre class="{kind}">\n{clipped(text, limit)}</pre>'
        for kind, label, text in parts
    )
    classes = f"message {role if role in _ROLES else 'other'}{' sampled' if sampled else ''}"
    return f'<div class="{classes}"><h4>{title}</h4><div>{body}</div></div>'


def _parts(message: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """The CSS class, label and text of each."""
    calls = _listed(message.get("tool_calls"))
    reasoning = message.get("reasoning_content") or message.get("thinking")
    if reasoning:
        yield "reasoning", "reasoning", _as_text(reasoning)
    if (content := message.get("content")) not in (None, "") or not (calls or reasoning):
        yield "content", "", "" if content is None else content_text(content)
    for call in calls[:_MAX_CALLS]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if isinstance(function, dict):
            yield "call", f"calls {function.get('name')}", _as_text(function.get("arguments", {}))
        else:
            yield "call", "calls", _as_text(call)
    if len(calls) > _MAX_CALLS:
        yield "call", "calls", f"[{len(calls) - _MAX_CALLS:,} more not shown]"


def _remarks(row: dict[str, Any]) -> Iterator[str]:
    for error in _listed(row.get("parse_errors"))[:_MAX_CALLS]:
        yield f'<p class="warning">A tool call could not be parsed: {clipped(str(error))}</p>'
    if row.get("limit"):
        yield f'<p class="gap">Ended by {clipped(str(row["limit"]))}</p>'
    if row.get("failure"):
        yield f'<p class="warning">Dropped: {clipped(str(row["failure"]), 2_000)}</p>'
    if row.get("infos"):
        yield f'<p class="gap">rollout_infos: <code>{clipped(_as_text(row["infos"]), 2_000)}</code></p>'


def _fair_length(lengths: list[int]) -> int:
    """The length to which the longest texts are cut, so that all fit in `MAX_EPISODE_LENGTH` and short ones stay."""
    room = MAX_EPISODE_LENGTH
    for done, length in enumerate(sorted(lengths)):
        if length > (share := room // (len(lengths) - done)):
            return share
        room -= length
    return MAX_EPISODE_LENGTH


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
