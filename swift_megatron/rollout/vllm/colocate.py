"""A sampler whose vLLM engines live inside the training ranks and share their devices."""

import os
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.interface import PolicyWeights, Request, SamplingParams
from swift_megatron.rollout.vllm.sampling import (
    INSTALL_COMMAND,
    LOGPROBS_MODE,
    EngineLimits,
    read_completions,
    read_model_config,
    sampling_options,
)
from swift_megatron.rollout.vllm.together import on_cuda, on_every_rank
from swift_megatron.types import Completion

# The sampler relies on these, so --vllm_engine_kwargs may not change them.
FIXED_OPTIONS = {
    "distributed_executor_backend": "external_launcher",
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "logprobs_mode": LOGPROBS_MODE,
    "generation_config": "vllm",
}
OPTION_FLAGS = {
    "model": "--model",
    "tensor_parallel_size": "--vllm_tensor_parallel_size",
    "gpu_memory_utilization": "--vllm_gpu_memory_utilization",
    "max_model_len": "--vllm_max_model_len",
    "max_num_seqs": "--vllm_max_num_seqs",
    "enable_prefix_caching": "--vllm_enable_prefix_caching",
    "enforce_eager": "--vllm_enforce_eager",
    "enable_sleep_mode": "--sleep_level",
}


def check_colocate(config: TrainConfig) -> None:
    if dist.get_world_size() % config.vllm_tensor_parallel_size:
        raise ConfigError(
            f"--vllm_tensor_parallel_size {config.vllm_tensor_parallel_size} does not divide the "
            f"{dist.get_world_size()} training ranks. Choose a divisor."
        )
    for name in config.vllm_engine_kwargs:
        if name in FIXED_OPTIONS:
            raise ConfigError(f"--vllm_engine_kwargs sets {name}, which must stay {FIXED_OPTIONS[name]}. Remove it.")
        if name in OPTION_FLAGS:
            raise ConfigError(f"--vllm_engine_kwargs sets {name}. Use {OPTION_FLAGS[name]} instead.")
    if find_spec("vllm") is None:
        raise ConfigError(
            f"--vllm_mode colocate needs vLLM. Run {INSTALL_COMMAND} in the project's folder, "
            "or use the built-in sampler: --use_vllm false."
        )


class ColocatedSampler:
    """Each run of `vllm_tensor_parallel_size` ranks is one engine, and the engines share out the requests."""

    def __init__(self, config: TrainConfig, weights: PolicyWeights, model_folder: Path, max_model_len: int) -> None:
        model_config = read_model_config(model_folder)
        context = config.vllm_max_model_len or min(max_model_len, model_config["max_position_embeddings"])
        self._limits = EngineLimits(context, model_config["vocab_size"])
        self._limits.warn_if_shorter_than(max_model_len)
        self._weights = weights
        self._engine_ranks = config.vllm_tensor_parallel_size
        # vLLM frees only GPU memory, and refuses sleep mode elsewhere.
        self._sleep_level = config.sleep_level if on_cuda() else 0
        self._engine: Any = None
        self._asleep: set[str] = set()
        self._synced = False
        options = {
            "dtype": str(weights.describe()[0][1]).removeprefix("torch."),
            "skip_tokenizer_init": True,
            **config.vllm_engine_kwargs,
            **FIXED_OPTIONS,
            "model": str(model_folder),
            "tensor_parallel_size": config.vllm_tensor_parallel_size,
            "gpu_memory_utilization": config.vllm_gpu_memory_utilization,
            "max_model_len": context,
            "max_num_seqs": config.vllm_max_num_seqs,
            "enable_prefix_caching": config.vllm_enable_prefix_caching,
            "enforce_eager": config.vllm_enforce_eager,
            "enable_sleep_mode": self._sleep_level > 0,
        }
        on_every_rank("Starting vLLM", partial(self._start, options))

    def sync(self) -> None:
        self._synced = False
        on_every_rank("Loading weights into vLLM", self._load_weights)
        self._synced = True

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        if not self._synced:
            raise RunError("vLLM does not hold the policy's weights: no sync has succeeded since they changed.")
        if self._sleep_level == 2 and "weights" in self._asleep:
            # The deepest sleep discards the weights.
            self.sync()
        engines = dist.get_world_size() // self._engine_ranks
        share = requests[dist.get_rank() // self._engine_ranks :: engines]
        by_engine = on_every_rank("Sampling from vLLM", partial(self._generate, share, params))[:: self._engine_ranks]
        return [by_engine[index % engines][index // engines] for index in range(len(requests))]

    def close(self) -> None:
        if self._engine is not None:
            self._engine.collective_rpc("shutdown")
            self._engine = None

    def _start(self, options: dict[str, Any]) -> None:
        # vLLM reads its place from the launcher's variables, which a run of one process lacks.
        os.environ.setdefault("RANK", str(dist.get_rank()))
        os.environ.setdefault("LOCAL_RANK", str(torch.cuda.current_device() if on_cuda() else dist.get_rank()))
        _release_cached_memory()
        with _training_state_kept():
            from vllm import LLM

            self._engine = LLM(**options)
        # Once the engine is dropped, vLLM's clean-up would destroy the process groups, the trainer's included.
        self._engine.llm_engine.engine_core._finalizer.detach()
        self._sleep()

    def _load_weights(self) -> None:
        stream = self._weights.stream()
        try:
            # The KV cache stays asleep, which leaves room for the gathered tensors.
            self._wake("weights")
            with torch.no_grad():
                self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
        finally:
            # The stream is collective: leaving it early would strand the other ranks.
            deque(stream, maxlen=0)
        if not self._engine.reset_prefix_cache():
            raise RunError("the engine kept the prefix cache of the old weights.")

    def _generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[Completion]]:
        import vllm

        options = [sampling_options(request, params, self._limits) for request in requests]
        self._wake("weights", "kv_cache")
        results = self._engine.generate(
            [{"prompt_token_ids": request.prompt.tolist()} for request in requests],
            [vllm.SamplingParams(**each, detokenize=False) for each in options],
            use_tqdm=False,
        )
        self._sleep()
        return [
            read_completions([_answer(output) for output in result.outputs], request, params, each["max_tokens"])
            for result, request, each in zip(results, requests, options, strict=True)
        ]

    def _sleep(self) -> None:
        if self._sleep_level:
            self._engine.sleep(level=self._sleep_level)
            self._asleep = {"weights", "kv_cache"}

    def _wake(self, *parts: str) -> None:
        if sleeping := [part for part in parts if part in self._asleep]:
            _release_cached_memory()
            self._engine.wake_up(tags=sleeping)
            self._asleep.difference_update(sleeping)


def _answer(output: Any) -> tuple[list[int], list[float]]:
    ids = list(output.token_ids)
    return ids, [step[token].logprob for token, step in zip(ids, output.logprobs, strict=True)]


def _release_cached_memory() -> None:
    """vLLM allocates beside PyTorch's cache and cannot use what training left in it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


@contextmanager
def _training_state_kept() -> Iterator[None]:
    """Starting an engine reseeds every generator, alike on all ranks, and sets the matmul precision."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    precision = torch.get_float32_matmul_precision()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        yield
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    torch.set_float32_matmul_precision(precision)
