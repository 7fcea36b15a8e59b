"""Chat turns in ms-swift's, ShareGPT's, OpenAI's and Anthropic's spellings, brought to one form."""

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from swift_megatron.data.formats.media import IMAGE_PARTS, OTHER_MEDIA, SLOT, SOURCE_KEYS
from swift_megatron.data.io.records import MAX_NESTING, nests_too_deeply

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call"), "tool_call"),
    **dict.fromkeys(("tool", "tool_response", "observation", "function_response", "function", "ipython"), "tool"),
}
# Whether a turn is trained, as ms-swift, slime, axolotl, tinker-cookbook and torchtune spell it, and what says yes.
_LOSS_KEYS = {
    **dict.fromkeys(("loss", "step_loss_mask", "loss_mask", "train", "training", "trainable"), True),
    "masked": False,
}
# Everyday words, which with another value than yes or no are somebody's metadata.
_PERHAPS_LOSS_KEYS = ("train", "training", "trainable", "masked")
_ARGUMENT_KEYS = ("arguments", "parameters", "params", "args", "input")
_WEIGHT_KEYS = ("loss_scale", "weight", "loss_weight")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_BLOCKS = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
_IMAGE_REMARKS = ("index", "detail", "mimeType", "mime_type")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "0", "0.0"), False),
}


class BadRow(Exception):
    """A row that cannot be trained on. Rows are counted by `reason`; `detail` is this row's offending value."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class MisfitRow(BadRow):
    """A row that shows the flags not to fit the data. It stops the run, as dropping such rows could drop a class."""

    def __init__(self, reason: str, detail: str, remedy: str) -> None:
        super().__init__(reason, detail)
        self.remedy = remedy


@dataclass(frozen=True)
class ToolCall:
    """`arguments_json` is the row's own text for the arguments, if it gives them as a string."""

    name: str
    arguments: Any
    id: str | None = None
    arguments_json: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Turn:
    """One message.

    Attributes:
        role: system, user, assistant or tool.
        loss: Whether to train this assistant turn, whatever `--loss_scale` says.
        weight: Loss weight of this assistant turn.
        extras: Other keys that chat templates read, such as `reasoning_content`.
        is_json: Whether the row gives this tool reply as an object, a list or a number, which `content` encodes.
        prefill: How many characters at the start of this assistant turn belong to the prompt.
        unused: The keys of the turn that nothing reads.
        images: For each `SLOT` in the content, the image as its part gives it, or None if the part names none.
    """

    role: str
    content: str
    calls: tuple[ToolCall, ...] = ()
    loss: bool | None = None
    weight: float = 1.0
    extras: tuple[tuple[str, str], ...] = ()
    is_json: bool = False
    prefill: int = 0
    unused: tuple[str, ...] = field(default=(), compare=False)
    images: tuple[Any, ...] = ()

    @property
    def reasoning(self) -> str:
        return dict(self.extras).get("reasoning_content", "")

    @property
    def is_empty(self) -> bool:
        return not (self.content[self.prefill :].strip() or self.calls or self.reasoning.strip())

    def with_reasoning(self, reasoning: str, content: str) -> "Turn":
        extras = tuple(pair for pair in self.extras if pair[0] != "reasoning_content")
        return replace(self, content=content, extras=extras + (("reasoning_content", reasoning),) * bool(reasoning))

    def as_message(self) -> dict[str, Any]:
        """The form that transformers' chat templates take."""
        message: dict[str, Any] = {"role": self.role, "content": self.content, **dict(self.extras)}
        if self.calls:
            message["tool_calls"] = [
                {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"id": call.id} if call.id else {})
                for call in self.calls
            ]
        return message


Turns = tuple[Turn, ...]


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def as_boolean(value: Any) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


def parse_boolean(value: Any, name: str) -> bool:
    parsed = as_boolean(value)
    if parsed is None:
        raise BadRow(f"`{name}` is not true/false, yes/no or 1/0", shown(value))
    return parsed


def parse_number(value: Any, name: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e30:
        raise BadRow(f"`{name}` is not a finite number, such as 0.5", shown(value))
    return number


def parse_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return json.dumps(value)
    raise BadRow(f"`{name}` is not text", shown(value))


def parse_nested(value: Any, name: str) -> Any:
    """A list or an object, which files often hold as a string of JSON, and sometimes as a string of that string."""
    return parse_json(_innermost_json(value), name) if isinstance(value, str) else value


def parse_json(text: str, name: str) -> Any:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        raise BadRow(f"`{name}` is not valid JSON", shown(text)) from None
    if nests_too_deeply(parsed):
        raise BadRow(f"`{name}` nests deeper than the limit of {MAX_NESTING} levels")
    return parsed


def _innermost_json(text: str) -> str:
    """JSON text, less the string quoting round it."""
    inner = text
    try:
        while inner.lstrip().startswith('"'):
            inner = json.loads(inner)
    except ValueError:
        return text
    return inner if inner.lstrip().startswith(("{", "[")) else text


def parse_turns(value: Any, name: str) -> list[Turn]:
    messages = list_messages(value, name)
    for fields in filter(_is_null_assistant_turn, messages[:-1]):
        fields["content"] = ""
    return with_calls_joined((turn for fields in messages for turn in _parse_message(fields)), join_turns)


def list_messages(value: Any, name: str) -> list[dict[str, Any]]:
    """Copies, with keys in lower case and no nulls."""
    messages = [value] if isinstance(value, dict) else value
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise BadRow(f"`{name}` is not a list of turns with `role` and `content`", shown(value))
    return [{str(key).strip().lower(): item for key, item in each.items() if item is not None} for each in messages]


def with_calls_joined(turns: Iterable[Turn], join: Callable[[Turn, Turn], Turn]) -> list[Turn]:
    """ms-swift and ShareGPT list each call as a turn; templates want them inside the assistant's turn."""
    joined: list[Turn] = []
    for turn in turns:
        if turn.role == "tool_call" and joined and joined[-1].role == "assistant":
            joined[-1] = join(joined[-1], turn)
        else:
            joined.append(replace(turn, role="assistant") if turn.role == "tool_call" else turn)
    return joined


def _is_null_assistant_turn(fields: dict[str, Any]) -> bool:
    """An assistant turn with no key that could hold its text."""
    role = ROLES.get(str(fields.get("role", fields.get("from"))).strip().lower())
    return role == "assistant" and fields.keys() <= {"role", "from", *_LOSS_KEYS, *_WEIGHT_KEYS}


def join_turns(first: Turn, second: Turn) -> Turn:
    """One assistant turn with the text and the calls of both. The second's mask and weight come first."""
    joined = replace(
        first,
        calls=first.calls + second.calls,
        loss=first.loss if second.loss is None else second.loss,
        weight=first.weight if second.weight == 1.0 else second.weight,
        extras=tuple((dict(second.extras) | dict(first.extras)).items()),
        unused=first.unused + second.unused,
        images=first.images + second.images,
    )
    return joined.with_reasoning(first.reasoning + second.reasoning, first.content + second.content)


def _parse_message(fields: dict[str, Any]) -> list[Turn]:
    """Each key is taken out of `fields` as it is read, so that what is left can be named."""
    speaker = _take(fields, "role", "from")
    turns = parse_exchange(fields, ROLES) if speaker is None else _parse_turn(speaker, fields)
    last = turns[-1]
    if is_assistant := last.role in ("assistant", "tool_call"):
        last = _with_mask(last, fields)
    unused = tuple(
        f"{key} of a {last.role} turn" if not is_assistant and (key in _LOSS_KEYS or key in _WEIGHT_KEYS) else key
        for key, value in fields.items()
        if value not in ("", [], {})
    )
    return [*turns[:-1], replace(last, unused=last.unused + unused) if unused else last]


def _take(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _take_filled(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields.pop(key) for key in keys if fields.get(key)), None)


def parse_exchange(fields: dict[str, Any], roles: dict[str, str]) -> list[Turn]:
    """`{"human": ..., "assistant": ...}`"""
    keys = list(fields)
    turns = [Turn(role, parse_text(fields.pop(key), key)) for key, role in roles.items() if key in fields]
    if not turns or any(turn.role == "tool_call" for turn in turns):
        raise BadRow("a turn has no `role`", shown(keys))
    return turns


def _parse_turn(speaker: Any, fields: dict[str, Any]) -> list[Turn]:
    """The turn, after any tool results that it carries."""
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        raise BadRow("a turn has an unknown role; use system, user, assistant, tool_call or tool", shown(speaker))
    content = _take(fields, "content", "value")
    calls: tuple[ToolCall, ...] = ()
    if not (role == "tool_call" and content is not None):
        calls = _parse_calls(_take_filled(fields, "tool_calls", "function_call") or [], fields)
    extras: dict[str, str] = {
        key: parse_text(fields.pop(key), key) for key in ("name", "tool_call_id") if key in fields
    }
    # `"thinking": true` says that there was reasoning, and is none.
    reasoning = _take_filled(fields, *(key for key in REASONING_KEYS if fields.get(key) is not True))
    if content is None and not calls:
        raise BadRow("a turn has no content", f"role {speaker}")
    results: list[Turn] = []
    images: list[Any] = []
    is_json = role == "tool" and not isinstance(content, str) and not _is_content_blocks(content)
    if role == "tool_call":
        content, calls = "", calls or _parse_calls(content, fields)
    elif is_json:
        content = as_json(content)
    elif isinstance(content, list) or _is_content_blocks(content):
        content, thought, block_calls, results = _parse_blocks(content, fields, images)
        calls, reasoning = calls + block_calls, reasoning or thought
        if results and not content:
            return results
    if reasoning:
        extras["reasoning_content"] = parse_text(reasoning, "reasoning_content")
    if calls and role not in ("assistant", "tool_call"):
        raise BadRow("only an assistant turn can call tools", f"role {speaker}")
    text = "" if content is None else parse_text(content, "content")
    return [*results, Turn(role, text, calls, extras=tuple(extras.items()), is_json=is_json, images=tuple(images))]


def _with_mask(turn: Turn, fields: dict[str, Any]) -> Turn:
    """Where several keys speak, any one of them can keep the turn from being trained."""
    given = [key for key in _LOSS_KEYS if fields.get(key, "") != ""]
    masks = [key for key in given if key not in _PERHAPS_LOSS_KEYS or as_boolean(fields[key]) is not None]
    trained = [parse_boolean(fields.pop(key), key) == _LOSS_KEYS[key] for key in masks]
    if trained:
        turn = replace(turn, loss=all(trained))
    weights = {key: parse_number(fields[key], key) for key in _WEIGHT_KEYS if fields.get(key, "") != ""}
    for key, weight in weights.items():
        if weight < 0:
            raise BadRow(f"`{key}` is negative", shown(fields[key]))
    if weights:
        turn = replace(turn, weight=next(iter(weights.values())) if all(weights.values()) else 0.0)
    for key, weight in weights.items():
        if weight == turn.weight:
            del fields[key]
    return turn


def _is_content_blocks(content: Any) -> bool:
    blocks = content if isinstance(content, list) else [content]
    return bool(blocks) and all(
        isinstance(block, dict)
        and (block.keys() & _TEXT_KEYS if block.get("type") in _TEXT_BLOCKS else _is_image_block(block))
        for block in blocks
    )


def _is_image_block(block: dict[str, Any]) -> bool:
    """A tool's search result of the type `image`, with a URL or a title, is data."""
    keys = {key for key, value in block.items() if value is not None}
    return block.get("type") in IMAGE_PARTS and keys <= {"type", *SOURCE_KEYS, *_IMAGE_REMARKS} - {"url"}


def _parse_blocks(
    blocks: Any, unread: dict[str, Any], images: list[Any]
) -> tuple[str, str, tuple[ToolCall, ...], list[Turn]]:
    """Text, reasoning, tool calls and tool results of content blocks. Images go to `images`, other keys to `unread`."""
    texts: list[str] = []
    thoughts: list[str] = []
    calls: list[ToolCall] = []
    results: list[Turn] = []
    for given in blocks if isinstance(blocks, list) else [blocks]:
        block = dict(given) if isinstance(given, dict) else {"text": given} if isinstance(given, str) else {}
        block = {key: value for key, value in block.items() if value is not None}
        kind = block.pop("type", next((key for key in ("text", *IMAGE_PARTS, *OTHER_MEDIA) if key in block), None))
        if kind in _TEXT_BLOCKS:
            texts.append(parse_text(_take(block, *_TEXT_KEYS), "text"))
        elif kind in IMAGE_PARTS:
            texts.append(SLOT)
            images.append({key: block.pop(key) for key in SOURCE_KEYS if block.get(key, "") != ""} or None)
            block = {key: value for key, value in block.items() if key not in _IMAGE_REMARKS and value != ""}
        elif isinstance(kind, str) and kind in OTHER_MEDIA:
            raise BadRow(f"the row has {OTHER_MEDIA[kind]}, and only text and images are supported", f"a {kind} part")
        elif kind in ("thinking", "reasoning"):
            thoughts.append(parse_text(_take(block, kind, *_TEXT_KEYS), kind))
        elif kind == "tool_use":
            call = {"name": _take(block, "name"), "id": _take(block, "id")}
            calls += _parse_calls(call | {"arguments": _take(block, "input", "parameters")}, unread)
        elif kind == "tool_call":
            calls += _parse_calls(_take(block, "value") or given, unread)
            block.clear()
        elif kind == "tool_result":
            reply = {"content": _take(block, "content") or "", "tool_call_id": _take(block, "tool_use_id")}
            results += parse_turns({"role": "tool"} | reply, "tool_result")
        else:
            raise BadRow("a turn holds something other than text, images, thinking or tool use", shown(kind or given))
        unread.update({f"{key} of a content part": value for key, value in block.items()})
    return "".join(texts), "".join(thoughts), tuple(calls), results


def _parse_calls(value: Any, unread: dict[str, Any]) -> tuple[ToolCall, ...]:
    """The keys of a call that nothing reads are added to `unread`."""
    parsed = parse_nested(value, "tool_call")
    calls = []
    for given in parsed if isinstance(parsed, list) else [parsed]:
        entry = parse_nested(given, "tool_call")
        function = parse_nested(entry.get("function", entry), "function") if isinstance(entry, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no `name`", shown(entry))
        keys = {key: item for key, item in (*entry.items(), *function.items()) if item not in (None, "", [], {})}
        written: Any = _take_filled(keys, *_ARGUMENT_KEYS) or {}
        others = keys.keys() - {"type", "function", "name", "id", "index"}
        unread.update({f"{key} of a tool call": keys[key] for key in sorted(others, key=str)})
        call_id = str(entry["id"]) if entry.get("id") else None
        text = _innermost_json(written) if isinstance(written, str) else None
        calls.append(ToolCall(function["name"], parse_nested(written, "arguments"), call_id, text))
    return tuple(calls)
