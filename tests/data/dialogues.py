"""Plays scripted turns through a `Dialogue`."""

import numpy as np

from swift_megatron.data.chat.conversation import Conversation
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.data.formats.turns import parse_turns
from swift_megatron.types import CompletionOutput
from tests.data.conftest import make_config
from tests.data.real_templates import encode
from tests.data.support import assistant, user

_NUMBER = {"type": "integer", "description": "A number."}
_SCHEMA = {"type": "object", "properties": {"a": _NUMBER, "b": _NUMBER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": _SCHEMA}}]
QUESTION = user("hello, 2 + 3?")


def calling(a=2, b=3, **keys):
    return assistant(
        "", tool_calls=[{"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}}], **keys
    )


def result(content):
    return {"role": "tool", "name": "add", "content": content}


class Played:
    """An episode of one row, whose turns the test writes."""

    def __init__(self, tokenizer, row=None, tools=(), **flags):
        flags = {"agent": "agent"} | flags
        self.tokenizer, self.tools = tokenizer, tools
        (self.sample,) = encode(tokenizer, row or {"messages": [QUESTION]}, "prompt", **flags).samples
        self.shared = Dialogues(make_config("prompt", **flags), tokenizer)
        self.dialogue = self.shared.start(self.sample)
        self.messages = list(self.sample.columns["messages"])

    def prompt(self, messages=None):
        return self.dialogue.prompt(self.messages if messages is None else messages, self.tools, {})

    def ids(self, messages=None):
        return self.prompt(messages).tokens.tolist()

    def text(self, messages=None):
        return self.tokenizer.decode(self.ids(messages))

    def spell(self, text):
        """Ids that encoding the text would not give: "hello" is one token, and here it is five."""
        encode = self.tokenizer.encode
        return [
            each
            for index, part in enumerate(text.split("hello"))
            for piece in [*"hello" * bool(index), part]
            for each in encode(piece, add_special_tokens=False)
        ]

    def as_generated(self, message):
        """The text with which a model would give this message next."""
        turns = parse_turns([*self.messages, message], "messages")
        conversation = Conversation(self.shared.formats.for_row(turns, bool(self.tools)), turns, self.tools, {})
        return conversation.completion(len(turns) - 1, conversation.prompt(len(turns) - 1), [])

    def say(self, sampled, *, truncated=False):
        """Sample this text, message or list of ids. Returns the reply and the whole sequence."""
        sampled = self.as_generated(sampled) if isinstance(sampled, dict) else sampled
        ids = self.spell(sampled) if isinstance(sampled, str) else sampled
        prompt = self.prompt()
        output = CompletionOutput(np.array(ids, np.int32), np.zeros(len(ids), np.float32), truncated)
        reply = self.dialogue.reply(prompt, output, self.tools)
        if self.messages[-1]["role"] == "assistant":
            self.messages.pop()
        self.messages.append(reply.message)
        return reply, prompt.tokens.tolist() + ids
