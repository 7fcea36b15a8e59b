"""What the model says in the episode that `megatron check` plays, written in the model's own syntax."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from swift_megatron.data.chat import reasoning
from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.dialogue import Dialogue, Dialogues, TurnPrompt
from swift_megatron.data.chat.template import Message, Tools
from swift_megatron.data.formats.turns import ToolCall, Turn
from swift_megatron.types import CompletionOutput, Sample, TurnRequest

_ANSWER = "The answer is 2."
_QUESTION = Turn("user", "question")
_VALUES = {"string": "2", "integer": 2, "number": 2, "boolean": True, "null": None}
_DEEPEST = 6


@dataclass(frozen=True)
class Asked:
    """What a player made a prompt from. `forced_call` is from an agent's `tool_choice`."""

    messages: list[Message]
    tools: Tools
    forced_call: str | None
    prompt: TurnPrompt


class Script:
    """The sampler of one episode. A sampler sees only ids, so it is also the `Dialogues`, to learn of the tools.

    With no `turns` of the user's, it calls the first tool if there is one. After the last turn it repeats an answer.
    """

    def __init__(self, dialogues: Dialogues, turns: Sequence[str]) -> None:
        self._dialogues, self._turns, self._taken = dialogues, turns, 0
        self.asked: dict[bytes, Asked] = {}

    def start(self, sample: Sample) -> "_WatchedDialogue":
        return _WatchedDialogue(self._dialogues.start(sample), self.asked)

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        text = self._next_text(self.asked[request.prompt.tobytes()])
        self._taken += 1
        ids = self._dialogues.tokenizer.encode(text, add_special_tokens=False)
        tokens = np.array(ids[: request.max_tokens], np.int32)
        return CompletionOutput(tokens, np.zeros(len(tokens), np.float32), truncated=len(tokens) < len(ids))

    def release(self, episode: int) -> None:
        pass

    def _next_text(self, asked: Asked) -> str:
        if self._taken < len(self._turns):
            given = self._turns[self._taken]
            call = _as_call(given) if asked.tools else None
            return self._written(Turn("assistant", "", (call,)), asked) if call else self._ended(given, asked)
        if asked.tools and (not self._taken or asked.forced_call is not None):
            functions = [tool.get("function", tool) for tool in asked.tools]
            function = next((each for each in functions if each["name"] == asked.forced_call), functions[0])
            parameters = {"type": "object", **(function.get("parameters") or {})}
            call = ToolCall(function["name"], example_of(parameters, parameters))
            return self._written(Turn("assistant", "", (call,)), asked)
        if asked.messages[-1].get("role") == "assistant":
            return self._ended(f" {_ANSWER}", asked)
        return self._written(Turn("assistant", _ANSWER), asked)

    def _ended(self, text: str, asked: Asked) -> str:
        if not self._dialogues.config.use_chat_template:
            return text + self._dialogues.tokenizer.eos_token
        endings = self._dialogues.formats.for_row([_QUESTION], bool(asked.tools)).endings
        return text if text.endswith(tuple(endings.stops)) else text + endings.text.token

    def _written(self, turn: Turn, asked: Asked) -> str:
        """What follows the prompt to give this turn, with reasoning unless the template or the prompt rules it out."""
        if not self._dialogues.config.use_chat_template:
            calls = (json.dumps({"name": call.name, "arguments": call.arguments}) for call in turn.calls)
            return self._ended(turn.content + "".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls), asked)
        chat, opening = self._dialogues.formats.for_row([_QUESTION, turn], bool(asked.tools)), asked.prompt.opening
        may_reason = asked.forced_call is None and (not opening or reasoning.opens_reasoning(opening))
        reasons = may_reason and bool(chat.reasoning.key or chat.reasoning.has_tags)
        if reasons:
            turn = turn.with_reasoning(f"This is the reasoning of turn {self._taken + 1}.", turn.content)
        conversation = Conversation(chat, [_QUESTION, turn], asked.tools, dict.fromkeys(reasoning.THINKING, reasons))
        prompt = conversation.prompt(1)
        text = conversation.completion(1, prompt, [])
        if reasons:
            return (conversation.opening(prompt) + text).removeprefix(opening)
        return _behind(opening, text) if asked.forced_call is not None else text


class _WatchedDialogue:
    def __init__(self, dialogue: Dialogue, asked: dict[bytes, Asked]) -> None:
        self._dialogue, self._asked = dialogue, asked

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dialogue, name)

    def prompt(
        self, messages: Sequence[Message], tools: Tools, arguments: Mapping[str, Any], call: str | None = None
    ) -> TurnPrompt:
        prompt = self._dialogue.prompt(messages, tools, arguments, call)
        self._asked[prompt.tokens.tobytes()] = Asked(copy.deepcopy(list(messages)), copy.deepcopy(tools), call, prompt)
        return prompt


def _behind(opening: str, text: str) -> str:
    """`text` without the start that `opening` ends in."""
    return next(text[length:] for length in range(len(text), -1, -1) if opening.endswith(text[:length]))


def _as_call(text: str) -> ToolCall | None:
    try:
        call = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(call, dict) and call.keys() == {"name", "arguments"} and isinstance(call["arguments"], dict):
        return ToolCall(str(call["name"]), call["arguments"])
    return None


def example_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> Any:
    """A value that fits a JSON schema, with only the required properties of an object."""
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return None
    if "$ref" in schema:
        target: Any = root
        for key in str(schema["$ref"]).split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return example_of(target, root, depth + 1)
    for values in ([schema["const"]] if "const" in schema else None, schema.get("enum"), schema.get("examples")):
        if isinstance(values, list) and values:
            return values[0]
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return example_of(options[0], root, depth + 1)
    kind = schema.get("type", "string")
    if isinstance(kind, list):
        kind = next((each for each in kind if each != "null"), "null")
    if kind == "object":
        properties = schema.get("properties", {})
        return {name: example_of(properties.get(name, {}), root, depth + 1) for name in schema.get("required", ())}
    if kind == "array":
        items = schema.get("prefixItems") or [schema.get("items", {})] * schema.get("minItems", 1)
        return [example_of(item, root, depth + 1) for item in items]
    if kind in ("integer", "number"):
        return min(max(2, schema.get("minimum", 2)), schema.get("maximum", float("inf")))
    return _VALUES.get(kind, "2")
