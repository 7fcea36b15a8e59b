"""Requests in vLLM's terms, and the checks on what it sends back. Both modes use them."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.envs.limits import LimitReached
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.models.families import FAMILIES
from swift_megatron.models.files.model_config import read_config
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.routing import read_routed_experts
from swift_megatron.types import CompletionOutput, Image, Tokens, TurnRequest

logger = logging.getLogger(__name__)

# vLLM's default reports log-probs before temperature, which the trainer's would not match.
LOGPROBS_MODE = "processed_logprobs"
INSTALL_COMMAND = 'pip install ".[vllm]"'
# vLLM's GPU sampler has room for this many biased ids a request, and caps a bias at this value.
MAX_BANNED_IDS = 1024
BAN = -100.0


def read_model_config(config: TrainConfig, model_folder: Path) -> Any:
    return read_config(model_folder, "--model", FAMILIES, trust_remote_code=config.trust_remote_code)


@dataclass(frozen=True)
class EngineLimits:
    """What an engine holds: `context` tokens a sequence, and `logits` ids, the embedding's padding included.

    `images` says how it takes them, if the run may have any.
    """

    context: int
    logits: int
    images: VllmImages | None = None

    def check(self, prompt_tokens: int, known_ids: int) -> None:
        if prompt_tokens >= self.context:
            raise ConfigError(
                f"a prompt has {prompt_tokens} tokens, but vLLM holds {self.context} with the completion. "
                "Lower --max_length, or raise --vllm_max_model_len (on a server, --max-model-len)."
            )
        if self.logits - known_ids > MAX_BANNED_IDS:
            raise ConfigError(
                f"the model has {self.logits - known_ids} ids that its tokenizer lacks, and vLLM can ban "
                f"{MAX_BANNED_IDS}. Use the built-in sampler: --use_vllm false."
            )

    def check_turn(self, turn: TurnRequest) -> None:
        """An episode that has outgrown the context ends with the turns that it has, and is logged as too long."""
        if len(turn.prompt) >= self.context:
            raise LimitReached("--max_length")
        if self.images and self.images.are_too_many(turn.prompt, turn.images):
            raise LimitReached("--vllm_limit_mm_per_prompt")

    def check_images(self, prompt: Tokens, images: Sequence[Image]) -> None:
        if self.images and self.images.are_too_many(prompt, images):
            raise ConfigError(
                f"a prompt has more than the {self.images.most} image(s) of --vllm_limit_mm_per_prompt. Raise it."
            )

    def engine_prompt(self, request: Request | TurnRequest) -> dict[str, Any]:
        if self.images and request.images:
            return self.images.for_engine(request.prompt, request.images)
        return {"prompt_token_ids": request.prompt.tolist()}

    def max_tokens(self, request: Request, params: SamplingParams) -> int:
        return min(params.max_tokens, self.context - len(request.prompt))

    def warn_if_shorter_than(self, needed: int) -> None:
        if self.context < needed and dist.get_rank() == 0:
            logger.warning(
                "vLLM holds %d tokens a sequence and this run can need %d: completions of long prompts will be cut.",
                self.context,
                needed,
            )


def turn_as_request(turn: TurnRequest, params: SamplingParams) -> tuple[Request, SamplingParams]:
    request = Request(turn.prompt, 1, turn.seed, routed_from=turn.routed_from, images=turn.images)
    return request, replace(params, max_tokens=turn.max_tokens)


def sampling_options(request: Request, params: SamplingParams, limits: EngineLimits) -> dict[str, Any]:
    """Keywords that both /v1/completions and `vllm.SamplingParams` take.

    Neutral values are spelt out, because a server fills what is absent from the model's generation_config.json.
    """
    limits.check(len(request.prompt), params.vocab_size - len(params.banned_ids))
    limits.check_images(request.prompt, request.images)
    return {
        "n": _distinct_count(request, params),
        # vLLM samples completion i from seed + i, so requests with neighbouring seeds would share their noise.
        "seed": int(np.random.SeedSequence(request.seed).generate_state(1, np.uint64)[0]) >> 2,
        "max_tokens": limits.max_tokens(request, params),
        "temperature": params.temperature,
        "top_k": max(params.top_k, 0),
        "top_p": params.top_p,
        "min_p": 0.0,
        "repetition_penalty": params.repetition_penalty,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        # Only the trainer's end tokens stop a completion, whatever the engine's own tokenizer declares.
        "ignore_eos": True,
        "stop_token_ids": list(params.eos_ids),
        "logit_bias": dict.fromkeys([*params.banned_ids, *range(params.vocab_size, limits.logits)], BAN) or None,
        "logprobs": 0,
        **({"routed_experts_prompt_start": request.routed_from} if params.routing else {}),
    }


def read_completions(
    outputs: Sequence[tuple[Sequence[int], Sequence[float]]],
    request: Request,
    params: SamplingParams,
    limits: EngineLimits,
    routed_experts: Sequence[Any] = (),
) -> list[CompletionOutput]:
    """A request's completions from vLLM's (ids, log-probs), refusing any that the options cannot have produced."""
    count, max_tokens = _distinct_count(request, params), limits.max_tokens(request, params)
    if len(outputs) != count:
        raise RunError(f"vLLM returned {len(outputs)} completions for a request of {count}.")
    completions = [_completion(ids, logprobs, params, max_tokens) for ids, logprobs in outputs]
    for index, returned in enumerate(routed_experts):
        assert params.routing
        read = len(request.prompt) - request.routed_from + len(completions[index].tokens) - 1
        completions[index] = replace(
            completions[index], routed_experts=read_routed_experts(returned, params.routing, read)
        )
    return completions * (request.count // count)


def read_engine_output(
    result: Any, request: Request, params: SamplingParams, limits: EngineLimits
) -> list[CompletionOutput]:
    """From a `vllm.RequestOutput`."""
    if limits.images and request.images:
        limits.images.require_same(request.prompt, result.prompt_token_ids)
    outputs = [
        (each.token_ids, [step[token].logprob for token, step in zip(each.token_ids, each.logprobs, strict=True)])
        for each in result.outputs
    ]
    routed = [each.routed_experts for each in result.outputs] if params.routing else []
    return read_completions(outputs, request, params, limits, routed)


def _distinct_count(request: Request, params: SamplingParams) -> int:
    # vLLM refuses several greedy completions, which would all be the same.
    return request.count if params.temperature > 0 else 1


def _completion(
    ids: Sequence[int], logprobs: Sequence[float], params: SamplingParams, max_tokens: int
) -> CompletionOutput:
    tokens, scores = np.asarray(ids, np.int32), np.asarray(logprobs, np.float32)
    if not 0 < len(tokens) <= max_tokens:
        raise RunError(f"vLLM returned {len(tokens)} tokens for a completion of 1 to {max_tokens}.")
    if scores.shape != tokens.shape:
        raise RunError(f"vLLM returned {len(scores)} log-probs for {len(tokens)} tokens.")
    if not np.isfinite(scores).all():
        raise RunError("vLLM returned a log-prob that is not a finite number. The weights may have diverged.")
    unknown = tokens[(tokens < 0) | (tokens >= params.vocab_size)]
    if unknown.size:
        raise RunError(f"vLLM returned id {unknown[0]}, but the tokenizer has {params.vocab_size} ids.")
    truncated = int(tokens[-1]) not in params.eos_ids
    if truncated and len(tokens) < max_tokens:
        raise RunError(
            f"vLLM stopped a completion after {len(tokens)} of {max_tokens} tokens, without an end token. "
            "The request was aborted, or the engine has a limit of its own: start it with --generation-config vllm."
        )
    return CompletionOutput(tokens, scores, truncated)
