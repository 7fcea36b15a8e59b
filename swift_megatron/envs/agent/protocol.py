"""OpenAI's chat completions on the wire: what a request may hold, and how an answer is streamed."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

Json = dict[str, Any]

# Training needs the distribution that the trainer computes, so the run's flags decide these.
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "seed", *_PENALTIES)
# They label a request for billing and caching, and ask nothing of the answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_retention")
# Parameters that are accepted only where they ask for what happens anyway.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "logit_bias": ({},),
    "top_logprobs": (0,),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
}
_ADVICE = {
    "response_format": "Sampling cannot be constrained; ask for the format in the prompt.",
    "reasoning_effort": "If the chat template reads it, send it inside `chat_template_kwargs`.",
    "functions": "Use `tools`.",
    "function_call": "Use `tool_choice`.",
}


class ApiError(Exception):
    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _StreamOptions(_Strict):
    include_usage: bool | None = False
    include_obfuscation: Literal[False] | None = False


class ChatRequest(_Strict):
    messages: list[Json] = Field(min_length=1)
    model: str = ""
    tools: list[Json] = []
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = Field(1, ge=1, le=128)
    stop: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=64)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    chat_template_kwargs: Json = {}

    @property
    def tool_names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def required_call(self) -> str | None:
        """The function that the answer must call, or "" if any will do."""
        if self.tool_choice == "required" and self.tools:
            return ""
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        return function["name"] if isinstance(function, dict) and function.get("name") in self.tool_names else None

    @property
    def token_limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)


def read_request(body: bytes) -> tuple[ChatRequest, list[str]]:
    """The request, and those of its parameters that the run overrides."""
    try:
        given = from_json(body)
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(given, dict):
        raise ApiError("The body must be a JSON object.")
    given = {name: value for name, value in given.items() if value is not None and name not in _LABELS}
    overridden = [name for name in _SAMPLING if given.pop(name, None) is not None]
    given = {name: value for name, value in given.items() if value not in _NEUTRAL.get(name, ())}
    if unknown := next((name for name in given if name not in ChatRequest.model_fields), None):
        message = f"`{unknown}` is not supported{' with this value' if unknown in _NEUTRAL else ''}."
        raise ApiError(
            f"{message} {_ADVICE.get(unknown, 'Leave it out.')}", code="unsupported_parameter", param=unknown
        )
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    try:
        request = ChatRequest.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ApiError(f"`{place}` is not valid: {first['msg']}.", param=str(first["loc"][0])) from None
    for tool in request.tools:
        function = tool.get("function")
        if (
            tool.get("type") != "function"
            or not isinstance(function, dict)
            or not isinstance(function.get("name"), str)
        ):
            raise ApiError('Each tool must be {"type": "function", "function": {"name": ...}}.', param="tools")
    if any(tool["function"].get("strict") for tool in request.tools):
        overridden.append("strict")
    if request.tool_choice not in ("auto", "none") and request.required_call is None:
        message = '`tool_choice` must be "auto" or "none", or with `tools`, "required" or one of those functions.'
        raise ApiError(message, param="tool_choice")
    return request, overridden


def chunks(completion: Json, include_usage: bool) -> Iterator[Json]:
    """A finished completion as the events of a stream."""
    head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    if include_usage:
        head["usage"] = None
    for choice in completion["choices"]:
        blank: dict[str, Any] = {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": None}
        for delta in _deltas(choice["message"]):
            yield head | {"choices": [blank | {"delta": delta}]}
        yield head | {"choices": [blank | {name: choice[name] for name in ("logprobs", "finish_reason")}]}
    if include_usage:
        yield head | {"choices": [], "usage": completion["usage"]}


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant", "content": None if message["content"] is None else ""}
    yield from ({name: message[name]} for name in ("reasoning_content", "content") if message.get(name))
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]}
        yield {"tool_calls": [{"index": index, "function": {"arguments": call["function"]["arguments"]}}]}
