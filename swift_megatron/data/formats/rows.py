"""Brings a row of any supported shape to one form. Each row is judged alone, so a file may mix shapes."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from swift_megatron.data.formats import columns
from swift_megatron.data.formats.implicit_prompt import split_dialogues, split_strings
from swift_megatron.data.formats.turns import (
    BadRow,
    Turn,
    Turns,
    as_boolean,
    join_turns,
    parse_boolean,
    parse_nested,
    parse_number,
    parse_text,
    parse_turns,
    shown,
)
from swift_megatron.types import SampleKind

_NAME_THE_COLUMNS = """name them, as in --columns '{"q": "query", "a": "response"}'"""
_PROMPT_TURNS = "prompt/completion turns"
_MEDIA = ("images", "image", "videos", "audios")


@dataclass(frozen=True)
class Row:
    """A prompt and its answers.

    Attributes:
        shape: The detected format, for the report.
        prompt: Empty for plain text, which is then the one answer. A bare prompt may end in a prefill.
        answers: None for a bare prompt, one answer, or (chosen, rejected).
        train_history: False where the row itself says which turns are the prompt, as TRL's rows do.
        columns: What rewards receive; filled for bare prompts only.
        unused: Names of the columns that nothing reads.
        notes: What else the summary should say about how the row was read.
    """

    shape: str
    prompt: Turns
    answers: tuple[Turns, ...]
    train_history: bool
    label: bool | None
    margin: float
    tools: list[dict[str, Any]]
    template_arguments: dict[str, Any]
    columns: dict[str, Any]
    unused: tuple[str, ...]
    notes: tuple[str, ...] = ()


class Fields:
    """A row's columns under their plain names. Remembers which of them were read."""

    def __init__(self, row: Mapping[str, Any]) -> None:
        self.names = list(row)
        self.values: dict[str, Any] = {}
        self.read: set[str] = set()
        self.notes: list[str] = []
        for name, value in row.items():
            plain = columns.plain_name(name)
            if value is not None and self.values.setdefault(plain, value) is not value and plain in columns.KNOWN:
                raise BadRow("two columns differ only in their spelling", plain)

    def listing(self) -> str:
        return f"columns: {str(self.names[:20])[:300]}"

    def filled(self, name: str) -> bool:
        value = self.values.get(name)
        return bool(value.strip()) if isinstance(value, str) else value is not None and value != []

    def take(self, name: str) -> Any:
        """The column's value; None if it is absent or empty."""
        self.read.add(name)
        return self.values[name] if self.filled(name) else None

    def find(self, *groups: Sequence[str], ambiguous_ok: bool = False) -> str | None:
        """The name of the one column that plays a part, preferring filled ones and earlier groups."""
        empty = None
        for group in groups:
            present = [name for name in group if name in self.values and name not in self.read]
            filled = [name for name in present if self.filled(name)]
            if not ambiguous_ok and any(self.values[name] != self.values[filled[0]] for name in filled[1:]):
                remedy = f"""choose one, as in --columns '{{"{filled[0]}": "{groups[0][0]}"}}'"""
                raise BadRow(f"`{'` and `'.join(filled)}` could each be the {groups[0][0]}; {remedy}")
            if filled:
                return filled[0]
            empty = empty or next(iter(present), None)
        return empty


def normalise_row(raw: Any, kind: SampleKind, renames: Mapping[str, str], *, templated: bool = True) -> Row:
    """Raises BadRow with the cause if the row does not give what `kind` needs."""
    if not isinstance(raw, dict):
        raise BadRow("the row is not an object with named columns", shown(raw))
    original, raw = raw, columns.rename(raw, renames) if renames else raw
    fields = Fields(raw)
    if media := next((name for name in _MEDIA if name in fields.values and fields.filled(name)), None):
        raise BadRow("the row has images, video or audio, and only text is supported", f"column {media}")

    shape, turns, given_prompt = _context(fields)
    if shape == _PROMPT_TURNS and len(turns) > 1 and turns[-1].role == "assistant" and not turns[-1].calls:
        turns = _with_prefill(turns, fields, kind)
    solution: Any = None
    answers: tuple[Turns, ...]
    if (rejected := fields.find(columns.REJECTED)) and (fields.filled(rejected) or "chosen" in fields.values):
        shape = f"{shape} with a rejected answer" if turns else "chosen/rejected with an implicit prompt"
        prompt, answers = _pair(fields, turns, rejected, templated)
    elif kind == "prompt":
        answered = bool(turns) and turns[-1].role == "assistant" and not turns[-1].prefill
        prompt, answers = (turns[:-1], (turns[-1:],)) if answered else (turns, ())
        if not answered and (name := fields.find(("chosen",), *columns.RESPONSE, ambiguous_ok=True)):
            solution = fields.take(name)
    else:
        prompt, answers = _single(fields, turns, kind, in_prompt_column=shape == _PROMPT_TURNS)
    if prompt and prompt[-1].prefill:
        fields.notes.append("The prompt ends in an assistant turn, which the answer continues")
        if kind != "prompt":
            prompt, answers = prompt[:-1], tuple(_continued(prompt[-1], answer) for answer in answers)
    if prompt and not any(turn.content.strip() for turn in prompt):
        raise BadRow("the prompt is empty")
    if not prompt and not answers:
        raise BadRow(f"no column holds a prompt or a text; {_NAME_THE_COLUMNS}", fields.listing())
    if not prompt and kind in ("pair", "labelled", "prompt"):
        raise BadRow(f"the row has no prompt; if columns hold one, {_NAME_THE_COLUMNS}", fields.listing())
    if kind != "prompt":
        check_answers(answers, kind, fields)

    label = parse_label(fields, kind) if len(answers) == 1 else None
    margin = fields.take("margin") if kind == "pair" else None
    if prompt and prompt[0].role != "system" and (system := fields.take(fields.find(columns.SYSTEM) or "system")):
        prompt = (Turn("system", parse_text(system, "system")), *prompt)
    tools, template_arguments = _tools(fields), _template_arguments(fields)
    if kind == "prompt":
        passed = reward_columns(original | raw, fields, answers, solution, given_prompt)
        unused: tuple[str, ...] = ()
    else:
        passed = {}
        unused = tuple(name for name in fields.values if name not in fields.read and fields.filled(name))
    return Row(
        shape=(shape if prompt else "plain text") + (" with a label" if label is not None else ""),
        prompt=prompt,
        answers=answers,
        train_history=not shape.startswith("prompt"),
        label=label,
        margin=0.0 if margin is None else parse_number(margin, "margin"),
        tools=tools,
        template_arguments=template_arguments,
        columns=passed,
        unused=unused,
        notes=tuple(fields.notes),
    )


def _context(fields: Fields) -> tuple[str, Turns, str | None]:
    """The row's format, its turns apart from any answer columns, and its prompt if that is a string."""
    if (name := fields.find(columns.MESSAGES)) and fields.filled(name):
        turns = parse_turns(parse_nested(fields.take(name), name), name)
        return "messages" if name == "messages" else "ShareGPT", tuple(turns), None
    if "instruction" in fields.values and "input" in fields.values and not fields.filled("query"):
        parts = [
            parse_text(value, name) for name in ("instruction", "input") if (value := fields.take(name)) is not None
        ]
        shape, query = "Alpaca", "\n".join(parts)
    elif name := fields.find(*columns.QUERY):
        shape, query = "prompt/completion" if name == "prompt" else "query/response", fields.take(name)
        if isinstance(query, list | dict):
            return _PROMPT_TURNS, tuple(parse_turns(query, name)), None
        query = "" if query is None else parse_text(query, name)
    else:
        return "", (), None
    if not query:
        raise BadRow("the prompt is empty")
    history = _history(fields)
    return "query/response" if history else shape, (*history, Turn("user", query)), query


def _history(fields: Fields) -> list[Turn]:
    history = parse_nested(fields.take("history") or [], "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        return [
            Turn(role, parse_text(text, "history")) for pair in history for role, text in zip(roles, pair, strict=True)
        ]
    return parse_turns(history, "history")


def _answer(fields: Fields, name: str) -> Turns:
    value = fields.take(name)
    if name == "rejected_messages":
        value = parse_nested(value, name)
    if isinstance(value, list | dict):
        return tuple(parse_turns(value, name)) or (Turn("assistant", ""),)
    return (Turn("assistant", "" if value is None else parse_text(value, name)),)


def _with_prefill(turns: Turns, fields: Fields, kind: SampleKind) -> Turns:
    """A prompt column that ends in an assistant turn leaves that turn open, unless the row has no other answer."""
    last = turns[-1]
    if kind != "prompt" and not any(map(fields.filled, ("chosen", *itertools.chain(*columns.RESPONSE)))):
        return turns
    return (*turns[:-1], replace(last, prefill=len(last.content))) if last.content else turns[:-1]


def _continued(prefill: Turn, answer: Turns) -> Turns:
    if answer[0].role != "assistant":
        return (replace(prefill, prefill=0, loss=False), *answer)
    return (join_turns(replace(prefill, loss=None, weight=1.0), answer[0]), *answer[1:])


def _single(
    fields: Fields, turns: Turns, kind: SampleKind, *, in_prompt_column: bool = False
) -> tuple[Turns, tuple[Turns, ...]]:
    answered = bool(turns) and turns[-1].role == "assistant" and not in_prompt_column
    if not answered and (name := fields.find(*columns.RESPONSE, ("chosen",))):
        answer = _answer(fields, name)
        if answer[0].role == "assistant" and not turns and name not in ("text", "content") and kind != "text":
            raise BadRow(f"`{name}` answers no prompt; if a column holds one, {_NAME_THE_COLUMNS}", fields.listing())
        if _follows(turns, answer):
            return turns, (answer,)
        _note_replaced_prompt(fields, turns, answer)
        turns = answer
    last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=None)
    if last is None:
        return turns, ()
    start = max((index + 1 for index in range(last) if turns[index].role in ("user", "system")), default=0)
    if start == 0 and len(turns) > 1:
        raise BadRow("the conversation has an answer before any user turn")
    return turns[:start], (turns[start:],)


def _follows(prompt: Turns, column: Turns) -> bool:
    """Whether an answer column goes on from the prompt. Otherwise it spells out the whole dialogue."""
    if len(column) > len(prompt) > 0 and column[0] == prompt[0]:
        return False
    after_answer = bool(prompt) and prompt[-1].role == "assistant" and column[0].role == "user"
    return column[0].role in ("assistant", "tool") or after_answer


def _note_replaced_prompt(fields: Fields, prompt: Turns, dialogue: Turns) -> None:
    if not {turn.content.strip() for turn in prompt} <= {turn.content.strip() for turn in dialogue}:
        fields.notes.append("The prompt column is not used, since the answer's column holds a whole dialogue")


def _pair(fields: Fields, turns: Turns, rejected_name: str, templated: bool) -> tuple[Turns, tuple[Turns, ...]]:
    rejected = _answer(fields, rejected_name)
    if "chosen" in fields.values:
        chosen = _answer(fields, "chosen")
        if not turns and all(isinstance(fields.values[name], str) for name in ("chosen", rejected_name)):
            return split_strings(chosen[0].content, rejected[0].content, whole_words=templated)
        if turns and (*turns[-len(chosen) : -1], replace(turns[-1], prefill=0)) == chosen:
            turns = turns[: -len(chosen)]
        prompt = turns
    else:
        prompt, answers = _single(fields, turns, "pair", in_prompt_column=bool(turns and turns[-1].prefill))
        if not answers:
            raise BadRow("the row has a rejected answer and no chosen one")
        chosen = answers[0]
    follows = [_follows(prompt, side) for side in (chosen, rejected)]
    if prompt and all(follows):
        return prompt, (chosen, rejected)

    # One side or both spell out the whole dialogue: the prompt is what they share.
    first, second = (
        prompt + side if goes_on else side for side, goes_on in zip((chosen, rejected), follows, strict=True)
    )
    _note_replaced_prompt(fields, prompt, first)
    return split_dialogues(first, second)


def check_answers(answers: tuple[Turns, ...], kind: SampleKind, fields: Fields) -> None:
    if not answers:
        raise BadRow(f"the row has no answer; if a column holds one, {_NAME_THE_COLUMNS}", fields.listing())
    for answer in answers:
        if not any(
            turn.role == "assistant" and (turn.content[turn.prefill :].strip() or turn.calls) for turn in answer
        ):
            raise BadRow("an answer is empty")
    if kind == "pair" and len(answers) == 1:
        raise BadRow(
            "the row has one answer, and this task needs pairs; add `rejected` or `rejected_response`, "
            "or train labelled rows with --rlhf_type kto",
            fields.listing(),
        )
    if kind in ("pair", "labelled") and len(answers) == 2 and answers[0] == answers[1]:
        raise BadRow("the chosen and rejected answers are the same")


def parse_label(fields: Fields, kind: SampleKind) -> bool | None:
    if kind == "labelled":
        if not any(columns.plain_name(name) == "label" for name in fields.names):
            raise BadRow("the row has neither a `label` nor a rejected answer", fields.listing())
        fields.read.add("label")
        return parse_boolean(fields.values.get("label"), "label")
    if kind != "completion" or (label := fields.take("label")) is None:
        return None
    try:
        return parse_boolean(label, "label")
    except BadRow as error:
        remedy = """if it does not rate the answer, set it aside with --columns '{"label": "_"}'"""
        raise BadRow(f"{error.reason}; {remedy}", error.detail) from None


def _tools(fields: Fields) -> list[dict[str, Any]]:
    given = parse_nested(fields.take("tools") or [], "tools") or []
    tools = [parse_nested(tool, "tools") for tool in (given if isinstance(given, list) else [given])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("`tools` is not a list of tool descriptions", shown(given))
    return [_with_decoded_schema(tool if "function" in tool else _as_function(tool)) for tool in tools]


def _as_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _with_decoded_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Arrow needs one type for a column, so datasets often store a tool's schema as a string of JSON."""
    with suppress(BadRow):
        tool = tool | {"function": parse_nested(tool["function"], "tools")}
        if isinstance(function := tool["function"], dict) and "parameters" in function:
            tool["function"] = function | {"parameters": parse_nested(function["parameters"], "parameters")}
    return tool


def _template_arguments(fields: Fields) -> dict[str, Any]:
    arguments = parse_nested(fields.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(arguments, dict):
        raise BadRow("`chat_template_kwargs` is not an object", shown(arguments))
    return arguments


def reward_columns(
    raw: Mapping[str, Any], fields: Fields, answers: tuple[Turns, ...], solution: Any, given_prompt: str | None
) -> dict[str, Any]:
    """Everything but `messages`, and `prompt` where it is a list: those are added once the turns are final."""
    passed = {name: value for name, value in raw.items() if name not in ("messages", "prompt")}
    if given_prompt is not None:
        passed["prompt"] = given_prompt
    if isinstance(solution, list) and solution and isinstance(solution[-1], dict) and "content" in solution[-1]:
        solution = solution[-1]["content"]
    if answers:
        solution = answers[0][-1].content
    if as_boolean(fields.values.get("label")) is False:
        solution = None  # An undesirable answer is no solution.
    solution = fields.values.get("solution", solution)
    return passed if solution is None else passed | {"solution": solution}
