"""Completions from a pool of servers. One that a change of weights cuts short goes on under the new weights."""

import asyncio
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.images import GENERATE
from swift_megatron.rollout.engines.vllm.pool import ServerPool
from swift_megatron.rollout.engines.vllm.sampling import (
    EngineLimits,
    read_completions,
    sampling_options,
    turn_as_request,
)
from swift_megatron.rollout.engines.vllm.together import all_or_none
from swift_megatron.types import CompletionOutput, TurnRequest

# Enough to fill a server's batch, and well below the usual limit of 1,024 open files.
PROMPTS_IN_FLIGHT = 512
# More would only queue in the server, while their time-outs run.
_MOST_REQUESTS_IN_FLIGHT = 4096
# A response is not streamed, so its time-out grows with its length.
SECONDS_PER_TOKEN = 1.0
_PATH = "/v1/completions"


class _Piece(NamedTuple):
    """What one version of the weights sampled of a completion. `output` is None if it sampled nothing."""

    output: CompletionOutput | None
    is_last: bool


class ServerRequests:
    """Runs on the pool's event loop. Cancelling a call closes its connection, on which vLLM aborts the request."""

    def __init__(self, pool: ServerPool, limits: EngineLimits) -> None:
        self._pool, self._limits = pool, limits
        self._prompts, self._places = asyncio.Semaphore(PROMPTS_IN_FLIGHT), itertools.count()
        # Half of the process's files are left to its tools and environments.
        self._sockets = asyncio.Semaphore(min(os.sysconf("SC_OPEN_MAX") // 2, _MOST_REQUESTS_IN_FLIGHT))

    async def complete(self, request: Request, params: SamplingParams) -> list[CompletionOutput]:
        """The servers take prompts in turn."""
        async with self._prompts:
            return await self._complete(request, params, next(self._places))

    async def turn(self, turn: TurnRequest, params: SamplingParams) -> CompletionOutput:
        """A group stays on one server, whose prefix cache then holds its prompt and its earlier turns."""
        (output,) = await self._complete(*turn_as_request(turn, params), turn.group)
        return output

    async def _complete(self, request: Request, params: SamplingParams, place: int) -> list[CompletionOutput]:
        pieces = await self._sample(request, params, place)
        outputs = await all_or_none([self._finish(request, params, place, *each) for each in enumerate(pieces)])
        # Greedy completions are drawn once.
        return outputs * (request.count // len(outputs))

    async def _finish(
        self, request: Request, params: SamplingParams, place: int, index: int, piece: _Piece
    ) -> CompletionOutput:
        outputs = [piece.output] if piece.output else []
        while not piece.is_last:
            prompt = np.concatenate([request.prompt, *(each.tokens for each in outputs)])
            sampled = len(prompt) - len(request.prompt)
            # The first seed would repeat the noise that chose the first tokens.
            seed = int(np.random.SeedSequence([request.seed, index, sampled + 1]).generate_state(1, np.uint64)[0])
            rest = replace(request, prompt=prompt, count=1, seed=seed)
            (piece,) = await self._sample(rest, replace(params, max_tokens=params.max_tokens - sampled), place)
            outputs += [piece.output] if piece.output else []
        return _joined(outputs)

    async def _sample(self, request: Request, params: SamplingParams, place: int) -> list[_Piece]:
        options = sampling_options(request, params, self._limits)
        read, seconds = partial(self._read, request, params, options["n"]), SECONDS_PER_TOKEN * options["max_tokens"]
        async with self._sockets:
            body = await self._body(request, options)
            return await self._pool.post(_path(request), body, read, place=place, extra_seconds=seconds)

    async def _body(self, request: Request, options: dict[str, Any]) -> dict[str, Any]:
        if request.images:
            assert self._limits.images
            return await asyncio.to_thread(self._limits.images.for_server, request.prompt, request.images, options)
        return {
            **options,
            "prompt": request.prompt.tolist(),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }

    def _read(
        self, request: Request, params: SamplingParams, count: int, client: Client, reply: Any, version: int
    ) -> list[_Piece] | None:
        path = _path(request)
        choices = sorted(client.field(reply, path, "choices"), key=lambda each: client.field(each, path, "index"))
        if self._limits.images and request.images and any(each.get("token_ids") for each in choices):
            self._limits.images.require_same(request.prompt, client.field(reply, path, "prompt_token_ids"))
        if len(choices) != count:
            raise RunError(f"vLLM returned {len(choices)} completions for a request of {count}.")
        if version == self._pool.version and any(map(_was_aborted, choices)):
            # Not by this run: the server may be shutting down. Only the whole request gives what its seed decides.
            return None
        return [self._piece(replace(request, count=1), params, client, choice, version) for choice in choices]

    def _piece(self, request: Request, params: SamplingParams, client: Client, choice: Any, version: int) -> _Piece:
        ids, aborted = client.field(choice, _path(request), "token_ids"), _was_aborted(choice)
        if aborted and not ids:
            return _Piece(None, is_last=False)
        if request.images:
            entries = client.field(choice, GENERATE, "logprobs", "content") or ()
            sampled = ids, [client.field(each, GENERATE, "logprob") for each in entries]
        else:
            sampled = ids, client.field(choice, _PATH, "logprobs", "token_logprobs")
        if aborted:
            params = replace(params, max_tokens=len(ids))
        # The last piece's experts cover the earlier pieces too, as part of its prompt.
        routed = [choice.get("routed_experts")] if params.routing and not aborted else []
        (output,) = read_completions([sampled], request, params, self._limits, routed)
        return _Piece(replace(output, versions=np.full(len(ids), version, np.int32)), is_last=not aborted)


def _path(request: Request) -> str:
    return GENERATE if request.images else _PATH


def _was_aborted(choice: Any) -> bool:
    return choice.get("finish_reason") == "abort"


def _joined(outputs: Sequence[CompletionOutput]) -> CompletionOutput:
    arrays = ("tokens", "logprobs", "versions")
    joined: dict[str, Any] = {name: np.concatenate([getattr(each, name) for each in outputs]) for name in arrays}
    return replace(outputs[-1], **joined)
