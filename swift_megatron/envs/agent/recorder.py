"""One episode's calls to the endpoint: each becomes sampled turns, and together they become a transcript."""

import asyncio
import hashlib
import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from swift_megatron.data.chat.dialogue import BadMessages
from swift_megatron.data.chat.episode_images import BadImage
from swift_megatron.data.chat.template import Message
from swift_megatron.data.formats.turns import BadRow, parse_turns
from swift_megatron.envs.agent.protocol import ApiError, ChatRequest, Json
from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.session import Generation, Session


@dataclass(eq=False)
class _Call:
    """`awaited` says that a client is waiting for it, and `delivered` that one has received it."""

    request: ChatRequest
    messages: list[Message]
    turns: list[Generation] = field(default_factory=list)
    replies: list[Message] = field(default_factory=list)
    awaited: bool = False
    delivered: bool = False


class Recorder:
    def __init__(self, session: Session, tokenizer: Any) -> None:
        self._session, self._tokenizer = session, tokenizer
        self._calls: dict[_Call, asyncio.Task[Json]] = {}
        self._task_texts: set[str] = set()
        self._refused = self._ended = False

    @property
    def limited(self) -> bool:
        """Whether a limit may be why the agent failed: it refused a call, or cut off the last answer."""
        delivered = self._delivered()
        return bool(delivered) and (self._refused or any(turn.output.truncated for turn in delivered[-1].turns))

    async def answer(self, request: ChatRequest) -> Json:
        """A client that gave up waiting and asks again gets the turn that was sampled for it the first time."""
        if self._ended:
            raise _ended()
        given_up = (each for each in self._calls if not (each.awaited or each.delivered))
        if not (call := next((each for each in given_up if each.request == request), None)):
            call = _Call(request, self._read_messages(request))
            self._calls[call] = asyncio.create_task(self._complete(call))
        call.awaited = True
        try:
            await asyncio.wait([self._calls[call]])  # Unlike awaiting it, this leaves it running if the client goes.
        finally:
            call.awaited = False
        if self._ended:
            raise _ended()
        if self._calls[call].exception():
            return self._calls.pop(call).result()
        self._deliver(call)
        return self._calls[call].result()

    async def end(self) -> None:
        """A turn that the agent never received had no part in its reward, so it is not trained."""
        self._ended = True
        for task in self._calls.values():
            task.cancel()
        await asyncio.gather(*self._calls.values(), return_exceptions=True)
        received = {turn for call in self._delivered() for turn in call.turns}
        for turn in set(self._session.generations) - received:
            turn.trained[:] = False

    def transcript(self) -> tuple[list[Message], int]:
        """The first call's messages, then each answer and what was new in each call; and the prompt's length."""
        messages: list[Message] = []
        before: list[Message] = []
        delivered = self._delivered()
        for call in delivered:
            pairs = enumerate(zip(before, call.messages, strict=False))
            shared = next((n for n, (old, new) in pairs if old != new), min(len(before), len(call.messages)))
            echoed = [n + 1 for n, each in enumerate(call.messages) if each["role"] == "assistant" and before]
            new = call.messages[max([shared, *echoed]) :]
            messages += [*(new[:-1] if new and new[-1]["role"] == "assistant" else new), *call.replies]
            before = call.messages
        first = delivered[0].messages if delivered else []
        return messages, len(first) - bool(first and first[-1]["role"] == "assistant")

    def _delivered(self) -> list[_Call]:
        return [call for call in self._calls if call.delivered]

    def _deliver(self, call: _Call) -> None:
        call.delivered = True
        names = [each["function"]["name"] for reply in call.replies for each in reply.get("tool_calls", ())]
        self._session.tool_calls += len(names)
        self._session.tool_failures += sum(name not in call.request.tool_names for name in names)

    def _read_messages(self, request: ChatRequest) -> list[Message]:
        """In the form that templates take. What the agent sent before any answer is its task, and is never cut."""
        try:
            turns = self._session.dialogue.images.marked(parse_turns(list(map(_filled, request.messages)), "messages"))
            messages = [turn.as_message() for turn in turns]
        except BadImage as error:
            raise ApiError(str(error), code="invalid_image", param="messages") from None
        except BadRow as error:
            detail = f" ({error.detail})" if error.detail else ""
            raise ApiError(f"The messages cannot be read: {error.reason}{detail}.", param="messages") from None
        if not self._delivered():
            self._task_texts |= {each["content"] for each in messages if each["role"] == "user"}
        names: dict[str | None, str] = {}
        for message in messages:
            names |= {each.get("id"): each["function"]["name"] for each in message.get("tool_calls", ())}
            if message["role"] == "tool" and (name := names.get(message.get("tool_call_id"))):
                message.setdefault("name", name)
            if message["role"] == "tool" or (message["role"] == "user" and message["content"] not in self._task_texts):
                message["content"] = self._session.observation(message["content"])
        return messages

    async def _complete(self, call: _Call) -> Json:
        request = call.request
        call.turns = await self._sample(request, call.messages)
        call.replies = [self._reply(request, turn) for turn in call.turns]
        # An opening that the agent wrote itself is not sent back, as with OpenAI's other servers.
        prefill = call.messages[-1]["content"] if call.messages[-1]["role"] == "assistant" else ""
        prompt, sampled = len(call.turns[0].prompt.tokens), sum(len(turn.output.tokens) for turn in call.turns)
        choices = [
            {
                "index": index,
                "message": _on_the_wire(reply, prefill),
                "logprobs": self._logprobs(turn) if request.logprobs else None,
                "finish_reason": "length"
                if turn.output.truncated
                else "tool_calls"
                if "tool_calls" in reply
                else "stop",
            }
            for index, (turn, reply) in enumerate(zip(call.turns, call.replies, strict=True))
        ]
        return {
            "id": f"chatcmpl-{self._identifier(call.turns[0], -1)}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": request.model,
            "choices": choices,
            "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
        }

    async def _sample(self, request: ChatRequest, messages: list[Message]) -> list[Generation]:
        generate = partial(
            self._session.generate,
            messages,
            () if request.tool_choice == "none" else request.tools,
            max_tokens=request.token_limit,
            stop=request.stop,
            template_arguments=request.chat_template_kwargs,
            call=request.required_call,
        )
        try:
            async with asyncio.TaskGroup() as group:
                turns = [group.create_task(generate()) for _ in range(request.n)]
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            if isinstance(error, LimitReached):
                self._refused = True
                code = "context_length_exceeded" if error.flag == "--max_length" else "episode_limit_reached"
                raise ApiError(f"No further turn fits: {error}.", code=code) from None
            raise ApiError(str(error), param="messages") if isinstance(error, BadMessages) else error from None
        return [turn.result() for turn in turns]

    def _reply(self, request: ChatRequest, turn: Generation) -> Message:
        reply = dict(turn.reply.message)
        calls = reply.pop("tool_calls", None) or []
        if calls and (not request.tools or request.tool_choice == "none"):
            # An agent that offers no tools reads calls from the text, if at all.
            reply, calls = {"role": "assistant", "content": turn.reply.text}, []
        reply["content"] = reply.get("content") or ""
        if not calls and not turn.output.truncated:
            reply["content"] = _before_stop(reply["content"], request.stop)
        if calls := calls if request.parallel_tool_calls else calls[:1]:
            reply["tool_calls"] = [each | {"id": self._identifier(turn, n)} for n, each in enumerate(calls)]
        return reply

    def _identifier(self, turn: Generation, index: int) -> str:
        """The same in a resumed run, since templates may print it. Mistral's demand nine letters or digits."""
        key = f"{self._session.seed} {index}".encode() + turn.prompt.tokens.tobytes() + turn.output.tokens.tobytes()
        return hashlib.blake2b(key).hexdigest()[:9]

    def _logprobs(self, turn: Generation) -> Json:
        texts = [self._tokenizer.decode([token]) for token in turn.output.tokens.tolist()]
        pairs = zip(texts, turn.output.logprobs.tolist(), strict=True)
        return {
            "content": [{"token": text, "logprob": value, "bytes": None, "top_logprobs": []} for text, value in pairs]
        }


def _filled(message: Json) -> Json:
    """Clients send an empty answer, or a tool's empty result, back as null."""
    is_empty = message.get("role") in ("assistant", "tool") and message.get("content") is None
    return message | {"content": ""} if is_empty else message


def _before_stop(content: str, words: Sequence[str]) -> str:
    """The stop word was sampled and is trained, but OpenAI's API does not return it."""
    return content[: min((content.index(word) for word in words if word in content), default=len(content))]


def _on_the_wire(reply: Message, prefill: str) -> Json:
    message: Json = {"role": "assistant", "content": reply["content"].removeprefix(prefill)}
    if reasoning := reply.get("reasoning_content") or reply.get("thinking"):
        message["reasoning_content"] = reasoning
    if calls := reply.get("tool_calls"):
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            {
                "id": call["id"],
                "type": "function",
                "function": {
                    "name": call["function"]["name"],
                    "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
                },
            }
            for call in calls
        ]
    return message


def _ended() -> ApiError:
    return ApiError("The episode has ended.", status=401, code="invalid_api_key")
