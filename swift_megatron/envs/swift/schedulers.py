"""ms-swift's base classes. Plugins import them from `swift.rollout.multi_turn` or `swift.plugin.multi_turn`."""

from collections.abc import Sequence
from typing import Any

from swift_megatron.envs.swift.loop import play_turns
from swift_megatron.envs.swift.masks import checked_mask
from swift_megatron.envs.swift.protocol import (
    ChatCompletionResponseChoice,
    RequestConfig,
    RolloutInferRequest,
    RolloutOutput,
)

Choice = ChatCompletionResponseChoice


class RolloutScheduler:
    """Plays one turn. A single instance serves all episodes, so it keeps their state under `infer_request.uuid`."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, *args: Any, **kwargs: Any) -> None:
        self.infer_engine, self.max_turns = infer_engine, max_turns
        self._tokenizer, self._template = kwargs.get("tokenizer"), kwargs.get("template")

    @property
    def engine(self) -> Any:
        return self.infer_engine

    @property
    def template(self) -> Any:
        return self._template or self.infer_engine.template

    @template.setter
    def template(self, template: Any) -> None:
        self._template = template

    @property
    def tokenizer(self) -> Any:
        return getattr(self.infer_engine, "tokenizer", None) if self._tokenizer is None else self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        """May rewrite the prompt. The list holds one request, because episodes advance independently."""

    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        """May return `done`, which overrides `check_finished`, and `rollout_infos`."""
        return {}

    async def run(
        self, infer_request: RolloutInferRequest, request_config: RequestConfig, **kwargs: Any
    ) -> RolloutOutput | list[RolloutOutput]:
        response = await self.infer_engine.infer_async(infer_request, request_config, **kwargs)
        self.append_assistant_completion(infer_request, response.choices[0].message.content)
        return RolloutOutput(response, infer_request.messages, rollout_infos={"num_turns": 1})

    def append_assistant_completion(self, infer_request: RolloutInferRequest, completion: str) -> bool:
        """Returns whether it continued the assistant's message."""
        last = infer_request.messages[-1]
        if last["role"] != "assistant":
            infer_request.messages.append({"role": "assistant", "content": completion})
            return False
        content = last["content"] or ""
        last["content"] = (content if isinstance(content, str) else self.tokenizer.decode(content)) + completion
        return True

    def set_assistant_message_token_ids(self, infer_request: RolloutInferRequest, token_ids: Sequence[int]) -> None:
        latest = (message for message in reversed(infer_request.messages) if message["role"] == "assistant")
        next(latest, {})["content"] = list(token_ids)

    def get_response_token_data(
        self,
        infer_request: RolloutInferRequest,
        response_choice: Choice,
        is_continuation: bool = False,
        response_token_ids: Sequence[int] | None = None,
        response_loss_mask: Sequence[int] | None = None,
    ) -> tuple[list[int], list[int]]:
        ids = list(response_choice.token_ids or () if response_token_ids is None else response_token_ids)
        return ids, checked_mask(ids, response_loss_mask)

    def prepare_response_continuation(self, response_choice: Choice) -> tuple[list[int], list[int], list[float]]:
        """Copies of the turn's ids, mask and log-probs, for `step` to add to."""
        ids = list(response_choice.token_ids or ())
        return ids, [1] * len(ids), self._extract_logprobs_from_choice(response_choice)

    @staticmethod
    def _extract_logprobs_from_choice(response_choice: Choice) -> list[float]:
        return [each["logprob"] for each in (response_choice.logprobs or {}).get("content", ())]


class MultiTurnScheduler(RolloutScheduler):
    """A subclass defines `step`, or replaces `run`. Turns count from 1, and hooks see the turn in `messages`."""

    async def run(
        self, infer_request: RolloutInferRequest, request_config: RequestConfig, **kwargs: Any
    ) -> RolloutOutput | list[RolloutOutput]:
        return await play_turns(self, infer_request, request_config)

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        return response_choice.finish_reason == "length" or bool(self.max_turns and current_turn >= self.max_turns)

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        """Returns the next `infer_request`, and perhaps `response_token_ids`, their mask and `rollout_infos`."""
        raise NotImplementedError(f"{type(self).__name__} defines no step")
