"""Samples a hosted model that lies whole on each rank through transformers' own cache, one group at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.hosted.mixing import find_mixers
from swift_megatron.models.hosted.stage import hidden_argument
from swift_megatron.models.lora.dora import holding_gains
from swift_megatron.models.model import ShardedModel
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.reporting.terminal import Terminal
from swift_megatron.rollout.engines.built_in.results import gather_completions
from swift_megatron.rollout.engines.built_in.scheduler import PartialCompletion, partition
from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.rollout.engines.slow.completions import extend, next_tokens, start_completions
from swift_megatron.rollout.engines.slow.rerun import RerunSampler
from swift_megatron.types import Completion, CompletionOutput, Sample
from swift_megatron.utils.transfer import to_device

_CACHE_KEYS = ("past_key_values", "cache_params", "state")
# The mean difference between our log-probs and the trainer's that rounding explains.
_ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}


class HFCacheSampler:
    """Not every type's cache is right, so the trainer scores each replica's longest sequence of every rollout.

    Once a cache has failed or differed, that rollout and all later ones are sampled without it.
    """

    def __init__(self, model: ShardedModel, config: TrainConfig) -> None:
        self.model, self.topology, self.max_sequences = model, model.topology, config.sampler_max_sequences
        self.uses_cache, self._rerun = True, RerunSampler(model, config)

    def sync(self) -> None:
        """The weights are the trainer's own, so there is nothing to copy."""

    def close(self) -> None:
        """A cache lasts as long as its group."""

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        if self.uses_cache:
            shares = partition(requests, self.topology.dp.size())[self.topology.dp.rank()]
            groups = [start_completions([share], params) for share in shares]
            with holding_gains(self.model.lora_factors):
                problem = next(filter(None, gather_objects(self._problem_in_sampling(groups, params))), None)
            if problem is None:
                return gather_completions(requests, (each for group in groups for each in group), self.topology.device)
            self.uses_cache = False
            if self.topology.is_main:
                Terminal().say(f"transformers' cache {problem}, so each new token now reads its whole sequence again.")
        return self._rerun.generate(requests, params)

    def _problem_in_sampling(self, groups: list[list[PartialCompletion]], params: SamplingParams) -> str | None:
        if not groups:
            return None
        try:
            with _unpacked(self.model.chunks[0]) as last_states:
                for group in groups:
                    for start in range(0, len(group), self.max_sequences):
                        self._decode(group[start : start + self.max_sequences], params, last_states)
        except Exception as error:  # A model's code can fail in any way.
            return f"fails on this model with {type(error).__name__}"
        decoded = (each for group in groups for each in group)
        longest = max(
            decoded, key=lambda each: (len(each.tokens) > 1, len(each.share.request.prompt) + len(each.tokens))
        )
        completion = Completion(np.array(longest.tokens, np.int32), np.ones(len(longest.tokens), np.float32))
        batch = MicroBatch.pack([Sample(0, longest.share.request.prompt, (completion,))], self.topology)
        trained = Forward.run(self.model.chunks[0], batch).logprobs(params.temperature or 1.0).cpu().numpy()
        difference = np.abs(trained - longest.logprobs).mean()
        return (
            None if difference <= _ROUNDING[self.model.dtype] else f"gives log-probs that are off by {difference:.1g}"
        )

    def _decode(self, rows: list[PartialCompletion], params: SamplingParams, last_states: list[Tensor]) -> None:
        """The rows share a prompt, so none is padded. One that has ended runs on until all have."""
        device = self.topology.device
        cache: dict[str, Any] = {}
        tokens = np.tile(rows[0].share.request.prompt, (len(rows), 1))
        while running := [row for row, each in enumerate(rows) if not each.finished]:
            output = self.model.chunks[0].hf_model(to_device(tokens, device, torch.int64), use_cache=True, **cache)
            key = next(key for key in _CACHE_KEYS if output.get(key) is not None)
            cache = {key: output[key]}
            hidden = last_states.pop().index_select(0, to_device(running, device)).to(self.model.dtype)
            unfinished = [rows[row] for row in running]
            extend(unfinished, next_tokens(self.model, hidden, unfinished, params), params)
            tokens = np.array([each.tokens[-1:] for each in rows])


@contextlib.contextmanager
def _unpacked(chunk: Any) -> Iterator[list[Tensor]]:
    """The chunk's layers read rows, not packs. Its head only adds each row's last state to the list."""
    last_states: list[Tensor] = []

    def head(*args: Any, **kwargs: Any) -> Tensor:
        last_states.append(hidden_argument(args, kwargs)[:, -1])
        return last_states[-1].new_zeros(len(last_states[-1]), 1, chunk.architecture.vocab_size)

    model, layers = chunk.hf_model, chunk.decoder.layers
    # Only transformers' plainest attention applies a soft cap.
    plainest = chunk.architecture.hosting.eager or getattr(chunk.architecture.hf_config, "attn_logit_softcapping", None)
    implementation = "sdpa" if model._supports_sdpa and not plainest else "eager"
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}.values()
    with contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        replace(chunk.meta.head, "forward", head)
        for mixer in (mixer for layer in layers for mixer in find_mixers(layer)):
            replace(mixer, "forward", type(mixer).forward.__get__(mixer))
        for config in configs if chunk.architecture.hosting.mode != "rows" else ():
            replace(config, "_attn_implementation_internal", implementation)
        yield last_states
