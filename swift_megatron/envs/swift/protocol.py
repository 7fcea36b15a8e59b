"""The records that ms-swift's schedulers read and return. Plugins import them from `swift.infer_engine.protocol`."""

import json
import sys
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

Messages = list[dict[str, Any]]
PROTOCOL_MODULES = ("swift.infer_engine.protocol", "swift.llm.infer.protocol")


def remove_response(messages: Messages) -> Any:
    """Take the assistant's message off the end, if there is one, and return its content."""
    return messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None


@dataclass
class InferRequest:
    messages: Messages
    images: list[Any] = field(default_factory=list)
    audios: list[Any] = field(default_factory=list)
    videos: list[Any] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    objects: dict[str, Any] = field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    remove_response = staticmethod(remove_response)


@dataclass
class RolloutInferRequest(InferRequest):
    """`data_dict` holds the row's other columns, and `uuid` names the episode."""

    data_dict: dict[str, Any] = field(default_factory=dict)
    uuid: str | None = None


@dataclass
class RequestConfig:
    """A scheduler may lower `max_tokens` and set `stop`. How tokens are drawn is for the run's flags to say."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    num_beams: int = 1
    stop: list[str] | None = field(default_factory=list)
    seed: int | None = None
    stream: bool = False
    logprobs: bool = False
    top_logprobs: int | None = None
    n: int = 1
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    return_details: bool = False
    structured_outputs_regex: str | None = None


@dataclass
class Function:
    name: str
    arguments: Any

    def __post_init__(self) -> None:
        if not isinstance(self.arguments, str):
            self.arguments = json.dumps(self.arguments, ensure_ascii=False)


@dataclass
class ChatCompletionMessageToolCall:
    function: Function
    type: str = "function"
    id: str = field(default_factory=lambda: f"toolcall-{uuid4().hex}")


@dataclass
class ChatMessage:
    """`content` is the text as it was sampled, with any reasoning and tool calls still in it."""

    role: str
    content: Any
    tool_calls: list[ChatCompletionMessageToolCall] | None = None
    reasoning_content: str | None = None


@dataclass
class ChatCompletionResponseChoice:
    index: int
    message: ChatMessage
    finish_reason: str | None
    logprobs: dict[str, list[dict[str, Any]]] | None = None
    token_ids: list[int] | None = None


@dataclass
class UsageInfo:
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


@dataclass
class ChatCompletionResponse:
    model: str
    choices: list[ChatCompletionResponseChoice]
    usage: UsageInfo
    id: str = field(default_factory=lambda: f"chatcmpl-{uuid4().hex}")
    prompt_token_ids: list[int] | None = None


@dataclass
class RolloutOutput:
    """What `run` returns. The three lists have an entry for each assistant message; one flat list is one entry."""

    response: ChatCompletionResponse
    messages: Messages | None = None
    response_token_ids: list[Any] = field(default_factory=list)
    response_loss_mask: list[Any] = field(default_factory=list)
    rollout_infos: dict[str, Any] = field(default_factory=dict)
    rollout_logprobs: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("response_token_ids", "response_loss_mask", "rollout_logprobs"):
            if (values := getattr(self, name)) and not hasattr(values[0], "__len__"):
                setattr(self, name, [values])


def records() -> Any:
    """The module whose classes plugins see. An installed ms-swift's `RolloutOutput` accepts only its own responses."""
    return next(filter(None, map(sys.modules.get, (*PROTOCOL_MODULES, __name__))))
