"""Brings a row of any supported shape to one form. Each row is judged alone, so a file may mix shapes."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from swift_megatron.data.formats import columns
from swift_megatron.data.formats.columns import Fields
from swift_megatron.data.formats.implicit_prompt import Split, split_dialogues, split_strings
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
from swift_megatron.types import Image, SampleKind

_NAME_THE_COLUMNS = """name them, as in --columns '{"q": "query", "a": "response"}'"""
_PROMPT_TURNS = "prompt/completion turns"
_LONGEST_CHANNEL = 200


@dataclass(frozen=True)
class Row:
    """A prompt and its completions.

    Attributes:
        shape: The detected format, for the report.
        prompt: Empty for plain text, which is then the one completion, and where a plugin gives the prompt. A bare
            prompt may end in a prefill.
        completions: Empty for a bare prompt, one completion, or (chosen, rejected).
        train_history: False where the row itself says which turns are the prompt, as TRL's rows do.
        columns: What rewards receive; filled for bare prompts only.
        unused: Names of the columns that nothing reads.
        notes: What else the summary should say about how the row was read.
        channel: The `channel` column, if it is asked for and filled.
        image_columns: The columns of images that the row has, even if they are empty.
        images: Those whose marks are in the turns, once they are read.
        rejected_prompt: The prompt of the rejected completion, if it shows other images.
    """

    shape: str
    prompt: Turns
    completions: tuple[Turns, ...]
    train_history: bool
    label: bool | None
    margin: float
    tools: list[dict[str, Any]]
    template_arguments: dict[str, Any]
    columns: dict[str, Any]
    unused: tuple[str, ...]
    notes: tuple[str, ...] = ()
    channel: str | None = None
    image_columns: dict[str, Any] = field(default_factory=dict)
    images: tuple[Image, ...] = ()
    rejected_prompt: Turns | None = None

    def side(self, index: int) -> "Row":
        """With the prompt of that completion."""
        return (
            replace(self, prompt=self.rejected_prompt, rejected_prompt=None) if index and self.rejected_prompt else self
        )


class RowParser(Fields):
    """Parses one row. `data/v1` subclasses it, to find the tokens that older checkpoints were trained on."""

    parse_turns, parse_nested = staticmethod(parse_turns), staticmethod(parse_nested)

    def __init__(
        self,
        raw: Any,
        kind: SampleKind,
        renames: Mapping[str, str],
        *,
        templated: bool = True,
        needs_prompt: bool = True,
        reads_channel: bool = False,
    ) -> None:
        if not isinstance(raw, dict):
            raise BadRow("the row is not an object with named columns", shown(raw))
        renamed = columns.rename(raw, renames) if renames else raw
        super().__init__(renamed)
        self.raw, self.kind, self.templated = raw | renamed, kind, templated
        self.needs_prompt, self.reads_channel = needs_prompt, reads_channel

    def parse(self) -> Row:
        """Raises BadRow with the cause if the row does not give what its `kind` needs."""
        kind = self.kind
        self._refuse_media()
        shape, turns, given_prompt = self._context()
        if shape == _PROMPT_TURNS and len(turns) > 1 and turns[-1].role == "assistant" and not turns[-1].calls:
            turns = self._with_prefill(turns)
        solution: Any = None
        completions: tuple[Turns, ...]
        if (rejected := self.find(columns.REJECTED)) and (self.filled(rejected) or "chosen" in self.values):
            shape = f"{shape} with a rejected completion" if turns else "chosen/rejected with an implicit prompt"
            prompt, completions = self._pair(turns, rejected)
        elif kind == "prompt":
            is_complete = bool(turns) and turns[-1].role == "assistant" and not turns[-1].prefill
            prompt, completions = (turns[:-1], (turns[-1:],)) if is_complete else (turns, ())
            if not is_complete and (name := self.find(("chosen",), *columns.RESPONSE, ambiguous_ok=True)):
                solution = self.take(name)
        else:
            prompt, completions = self._single(
                turns, in_prompt_column=shape == _PROMPT_TURNS, takes_text=kind == "text"
            )
        if prompt and prompt[-1].prefill:
            self.notes.append("The prompt ends in an assistant turn, which the completion continues")
            if kind != "prompt":
                prompt, completions = (
                    prompt[:-1],
                    tuple(_continued(prompt[-1], completion) for completion in completions),
                )
        if len(completions) == 1 and self._has_rejected_images():
            completions *= 2
        if self.needs_prompt:
            self._check_prompt(prompt, completions)
        if kind != "prompt":
            self._check(completions)

        label = self._label() if len(completions) == 1 else None
        margin = self.take("margin") if kind == "pair" else None
        prompt = self._with_system(prompt)
        tools, template_arguments = self.tools(), self.template_arguments()
        channel = self._channel() if self.reads_channel else None
        shape = shape if prompt else "no prompt" if kind == "prompt" else "plain text"
        return Row(
            shape=shape + (" with a label" if label is not None else ""),
            prompt=prompt,
            completions=completions,
            train_history=not shape.startswith("prompt"),
            label=label,
            margin=0.0 if margin is None else parse_number(margin, "margin"),
            tools=tools,
            template_arguments=template_arguments,
            image_columns=self._image_columns(),
            columns=self._reward_columns(completions, solution, given_prompt) if kind == "prompt" else {},
            unused=() if kind == "prompt" else self._unused(),
            notes=tuple(self.notes),
            channel=channel,
        )

    def _refuse_media(self) -> None:
        for medium in ("video", "audio"):
            # A column called `audio` beside a transcript is no part of the chat.
            if self.filled(name := f"{medium}s") or (
                self.filled(name := medium)
                and any(f"<{medium}>" in str(value) for key, value in self.values.items() if key in columns.KNOWN)
            ):
                raise BadRow(f"the row has {medium}, and only text and images are supported", f"column {name}")

    def _has_rejected_images(self) -> bool:
        takes_pairs = self.kind == "pair" or (self.kind == "labelled" and not self.filled("label"))
        return takes_pairs and self.filled(columns.REJECTED_IMAGES)

    def _image_columns(self) -> dict[str, Any]:
        names = (*columns.IMAGES, columns.REJECTED_IMAGES) if self._has_rejected_images() else columns.IMAGES
        present = {columns.plain_name(name) for name in self.names}
        found = {name: self.take(name) for name in names if name in present}
        if all(self.filled(name) for name in columns.IMAGES) and found["images"] not in (one := found["image"], [one]):
            raise BadRow("""`images` and `image` differ; set one aside, as in --columns '{"image": "_"}'""")
        return found

    def _with_system(self, prompt: Turns) -> Turns:
        if prompt and prompt[0].role != "system" and (system := self.take(self.find(columns.SYSTEM) or "system")):
            return (Turn("system", parse_text(system, "system")), *prompt)
        return prompt

    def _unused(self) -> tuple[str, ...]:
        return tuple(name for name in self.values if name not in self.read and self.filled(name))

    def _context(self) -> tuple[str, Turns, str | None]:
        """The row's format, its turns apart from any completion columns, and its prompt if that is a string."""
        if (name := self.find(columns.MESSAGES)) and self.filled(name):
            turns = self.parse_turns(self.parse_nested(self.take(name), name), name)
            return "messages" if name == "messages" else "ShareGPT", tuple(turns), None
        if "instruction" in self.values and "input" in self.values and not self.filled("query"):
            parts = [
                parse_text(value, name) for name in ("instruction", "input") if (value := self.take(name)) is not None
            ]
            shape, query = "Alpaca", "\n".join(parts)
        elif name := self.find(*columns.QUERY):
            shape, query = "prompt/completion" if name == "prompt" else "query/response", self.take(name)
            if isinstance(query, list | dict):
                return _PROMPT_TURNS, tuple(self.parse_turns(query, name)), None
            query = "" if query is None else parse_text(query, name)
        else:
            return "", (), None
        if not query and self.needs_prompt and not any(map(self.filled, columns.IMAGES)):
            raise BadRow("the prompt is empty")
        history = self._history()
        return "query/response" if history else shape, (*history, Turn("user", query)), query

    def _history(self) -> list[Turn]:
        history = self.parse_nested(self.take("history") or [], "history")
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            roles = ("user", "assistant")
            return [
                Turn(role, parse_text(text, "history"))
                for pair in history
                for role, text in zip(roles, pair, strict=True)
            ]
        return self.parse_turns(history, "history")

    def _completion(self, name: str) -> Turns:
        value = self.take(name)
        if name == "rejected_messages":
            value = self.parse_nested(value, name)
        if isinstance(value, list | dict):
            return tuple(self.parse_turns(value, name)) or (Turn("assistant", ""),)
        return (Turn("assistant", "" if value is None else parse_text(value, name)),)

    def _with_prefill(self, turns: Turns) -> Turns:
        """An assistant turn at the end of a prompt column stays open, unless the row has no other completion."""
        last = turns[-1]
        if self.kind != "prompt" and not any(map(self.filled, ("chosen", *itertools.chain(*columns.RESPONSE)))):
            return turns
        return (*turns[:-1], replace(last, prefill=len(last.content))) if last.content else turns[:-1]

    def _single(self, turns: Turns, *, in_prompt_column: bool, takes_text: bool = False) -> Split:
        is_complete = bool(turns) and turns[-1].role == "assistant" and not in_prompt_column
        if not is_complete and (name := self.find(*columns.RESPONSE, ("chosen",))):
            completion = self._completion(name)
            if completion[0].role == "assistant" and not turns and name not in ("text", "content") and not takes_text:
                raise BadRow(f"`{name}` has no prompt; if a column holds one, {_NAME_THE_COLUMNS}", self.listing())
            if self._follows(turns, completion):
                return turns, (completion,)
            self._note_replaced_prompt(turns, completion)
            turns = completion
        last = max((index for index, turn in enumerate(turns) if turn.role == "assistant"), default=None)
        if last is None:
            return turns, ()
        start = max((index + 1 for index in range(last) if turns[index].role in ("user", "system")), default=0)
        if start == 0 and len(turns) > 1:
            raise BadRow("the conversation has an assistant turn before any user turn")
        return turns[:start], (turns[start:],)

    def _follows(self, prompt: Turns, column: Turns) -> bool:
        """Whether a completion column goes on from the prompt. Otherwise it spells out the whole dialogue."""
        if len(column) > len(prompt) > 0 and column[0] == prompt[0]:
            return False
        after_assistant = bool(prompt) and prompt[-1].role == "assistant" and column[0].role == "user"
        return column[0].role in ("assistant", "tool") or after_assistant

    def _note_replaced_prompt(self, prompt: Turns, dialogue: Turns) -> None:
        if not {turn.content.strip() for turn in prompt} <= {turn.content.strip() for turn in dialogue}:
            self.notes.append("The prompt column is not used, since the completion's column holds a whole dialogue")

    def _pair(self, turns: Turns, rejected_name: str) -> Split:
        rejected = self._completion(rejected_name)
        if "chosen" in self.values:
            chosen = self._completion("chosen")
            if not turns and all(isinstance(self.values[name], str) for name in ("chosen", rejected_name)):
                return self._split_strings(chosen[0].content, rejected[0].content)
            if turns and (*turns[-len(chosen) : -1], replace(turns[-1], prefill=0)) == chosen:
                turns = turns[: -len(chosen)]
            prompt = turns
        else:
            prompt, completions = self._single(turns, in_prompt_column=bool(turns and turns[-1].prefill))
            if not completions:
                raise BadRow("the row has a rejected completion and no chosen one")
            chosen = completions[0]
        if prompt and self._follows(prompt, chosen) and self._follows(prompt, rejected):
            return prompt, (chosen, rejected)
        return self._split_dialogues(prompt, chosen, rejected)

    def _split_strings(self, chosen: str, rejected: str) -> Split:
        return split_strings(chosen, rejected, whole_words=self.templated)

    def _split_dialogues(self, prompt: Turns, *sides: Turns) -> Split:
        """One side or both spell out the whole dialogue: the prompt is what they share."""
        chosen, rejected = (prompt + side if self._follows(prompt, side) else side for side in sides)
        self._note_replaced_prompt(prompt, chosen)
        return split_dialogues(chosen, rejected)

    def _check_prompt(self, prompt: Turns, completions: tuple[Turns, ...]) -> None:
        if prompt and not any(turn.content.strip() for turn in prompt) and not any(map(self.filled, columns.IMAGES)):
            raise BadRow("the prompt is empty")
        if not prompt and not completions:
            raise BadRow(f"no column holds a prompt or a text; {_NAME_THE_COLUMNS}", self.listing())
        if not prompt and self.kind in ("pair", "labelled", "prompt"):
            raise BadRow(f"the row has no prompt; if columns hold one, {_NAME_THE_COLUMNS}", self.listing())

    def _check(self, completions: tuple[Turns, ...]) -> None:
        if not completions:
            raise BadRow(f"the row has no completion; if a column holds one, {_NAME_THE_COLUMNS}", self.listing())
        for completion in completions:
            if not any(
                turn.role == "assistant" and (turn.content[turn.prefill :].strip() or turn.calls) for turn in completion
            ):
                raise BadRow("a completion is empty")
        if self.kind == "pair" and len(completions) == 1:
            raise BadRow(
                "the row has one completion, and this task needs pairs; add `rejected` or `rejected_response`, "
                "or train labelled rows with --rlhf_type kto",
                self.listing(),
            )
        is_same = len(completions) == 2 and completions[0] == completions[1]
        if self.kind in ("pair", "labelled") and is_same and not self._has_rejected_images():
            raise BadRow("the chosen and rejected completions are the same")

    def _label(self) -> bool | None:
        if self.kind == "labelled":
            if not any(columns.plain_name(name) == "label" for name in self.names):
                raise BadRow("the row has neither a `label` nor a rejected completion", self.listing())
            self.read.add("label")
            return parse_boolean(self.values.get("label"), "label")
        if self.kind != "completion" or (label := self.take("label")) is None:
            return None
        try:
            return parse_boolean(label, "label")
        except BadRow as error:
            remedy = """if it does not rate the completion, set it aside with --columns '{"label": "_"}'"""
            raise BadRow(f"{error.reason}; {remedy}", error.detail) from None

    def _channel(self) -> str | None:
        if (value := self.take("channel")) is None:
            self.notes.append("The row has no `channel`, so it counts in loss_None")
            return None
        # pandas writes whole numbers as floats in a column that has a gap.
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        # It becomes a key of the log, so it must be one line, which any file can hold.
        name = " ".join(parse_text(value, "channel").split()).encode(errors="backslashreplace").decode()
        if len(name) > _LONGEST_CHANNEL:
            raise BadRow(f"`channel` is a name of over {_LONGEST_CHANNEL} characters", shown(name))
        return name

    def tools(self) -> list[dict[str, Any]]:
        given = self.parse_nested(self.take("tools") or [], "tools") or []
        tools = [self.parse_nested(tool, "tools") for tool in (given if isinstance(given, list) else [given])]
        if not all(isinstance(tool, dict) for tool in tools):
            raise BadRow("`tools` is not a list of tool descriptions", shown(given))
        return [self._with_decoded_schema(tool if "function" in tool else _as_function(tool)) for tool in tools]

    def template_arguments(self) -> dict[str, Any]:
        arguments = self.parse_nested(self.take("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(arguments, dict):
            raise BadRow("`chat_template_kwargs` is not an object", shown(arguments))
        return arguments

    def _reward_columns(self, completions: tuple[Turns, ...], solution: Any, prompt: str | None) -> dict[str, Any]:
        """Everything but `messages`, and `prompt` where it is a list: those are added once the turns are final."""
        passed = {name: value for name, value in self.raw.items() if name not in ("messages", "prompt")}
        if prompt is not None:
            passed["prompt"] = prompt
        if isinstance(solution, list) and solution and isinstance(solution[-1], dict) and "content" in solution[-1]:
            solution = solution[-1]["content"]
        if completions:
            solution = completions[0][-1].content
        if as_boolean(self.values.get("label")) is False:
            solution = None  # An undesirable completion is no solution.
        solution = self.values.get("solution", solution)
        return passed if solution is None else passed | {"solution": solution}

    def _with_decoded_schema(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Arrow needs one type for a column, so datasets often store a tool's schema as a string of JSON."""
        with suppress(BadRow):
            tool = tool | {"function": parse_nested(tool["function"], "tools")}
            if isinstance(function := tool["function"], dict) and "parameters" in function:
                tool["function"] = function | {"parameters": parse_nested(function["parameters"], "parameters")}
        return tool


def _continued(prefill: Turn, completion: Turns) -> Turns:
    if completion[0].role != "assistant":
        return (replace(prefill, prefill=0, loss=False), *completion)
    return (join_turns(replace(prefill, loss=None, weight=1.0), completion[0]), *completion[1:])


def _as_function(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
