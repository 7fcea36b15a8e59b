"""A sampler whose vLLM engines live inside the training ranks and share their devices."""

import inspect
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, RunError
from swift_megatron.models.files.wrappers import is_wrapper
from swift_megatron.rollout.engines.interface import InferenceEngine, PolicyWeights, Request, SamplingParams
from swift_megatron.rollout.engines.vllm.colocated_turns import ColocatedEngine, VllmBatcher
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.memory import TrainerMemory, engine_share, release_cached_memory
from swift_megatron.rollout.engines.vllm.process_state import VllmProcessState
from swift_megatron.rollout.engines.vllm.sampling import (
    INSTALL_COMMAND,
    LOGPROBS_MODE,
    EngineLimits,
    read_engine_output,
    read_model_config,
    sampling_options,
)
from swift_megatron.rollout.engines.vllm.together import SAMPLE, on_cuda, on_every_rank
from swift_megatron.rollout.engines.vllm.weight_sync.packing import tensor_bytes
from swift_megatron.types import CompletionOutput

logger = logging.getLogger(__name__)

# vLLM 0.36 would size this cache to all that is free, and cap torch's allocator for the whole process. 0.32 has none.
EXTENSIBLE_CACHE = "enable_extensible_kv_cache"
# The sampler relies on these, so --vllm_engine_kwargs may not change them.
FIXED_OPTIONS = {
    "distributed_executor_backend": "external_launcher",
    "pipeline_parallel_size": 1,
    "data_parallel_size": 1,
    "logprobs_mode": LOGPROBS_MODE,
    "generation_config": "vllm",
    EXTENSIBLE_CACHE: False,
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
    "enable_return_routed_experts": "--router_replay_mode R3",
    "mm_processor_kwargs": "--max_pixels",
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
    if dist.get_rank() == 0:
        _warn_of_unused_flags(config)


def _warn_of_unused_flags(config: TrainConfig) -> None:
    for name in ("sleep_level", "offload_model", "offload_optimizer"):
        if getattr(config, name) and not on_cuda():
            logger.warning("--%s has no effect: it frees GPU memory, and this run has no GPU.", name)
        elif getattr(config, name) and not config.sleep_level:
            logger.warning("--%s gains no memory for an engine that never sleeps. Add --sleep_level 1 or 2.", name)


def _image_options(config: TrainConfig, images: VllmImages) -> dict[str, Any]:
    cache = config.vllm_mm_processor_cache_gb
    return {
        # It writes an image's tokens with the tokenizer.
        "skip_tokenizer_init": False,
        "mm_processor_kwargs": images.processor.changed_settings or None,
        # Or it would keep memory for a video.
        "limit_mm_per_prompt": (config.vllm_limit_mm_per_prompt or {}) | {"video": 0, "audio": 0},
        **({} if cache is None else {"mm_processor_cache_gb": cache}),
    }


class ColocatedSampler:
    """Each run of `vllm_tensor_parallel_size` ranks is one engine, and the engines share out the requests.

    Whenever a method returns, all of the trainer is on the device and the process has the trainer's settings.
    """

    def __init__(
        self,
        config: TrainConfig,
        weights: PolicyWeights,
        trainer: TrainerMemory,
        model_folder: Path,
        max_model_len: int,
        images: VllmImages | None = None,
    ) -> None:
        model_config = read_model_config(config, model_folder)
        text_config = model_config.get_text_config()
        positions = getattr(text_config, "max_position_embeddings", None) or max_model_len
        context = config.vllm_max_model_len or min(max_model_len, positions)
        self._limits = EngineLimits(context, text_config.vocab_size, images)
        self._limits.warn_if_shorter_than(max_model_len)
        self._weights, self._trainer = weights, trainer
        self._engine_ranks = config.vllm_tensor_parallel_size
        # vLLM frees only GPU memory, and refuses sleep mode elsewhere.
        self._sleep_level = config.sleep_level if on_cuda() else 0
        self._offloads = on_cuda() and (config.offload_model or config.offload_optimizer)
        self._state = VllmProcessState(cuda=on_cuda())
        self._engine: Any = None
        self._asleep: set[str] = set()
        self._synced = self._loaded = False
        options = {
            "dtype": str(weights.describe()[0][1]).removeprefix("torch."),
            "skip_tokenizer_init": True,
            "trust_remote_code": config.trust_remote_code,
            # The first sync brings every weight, but those of a tower only if the run has one.
            **({} if any(model_folder.glob("*.safetensors")) else {"load_format": "dummy"}),
            **({"language_model_only": True} if is_wrapper(model_config) and not images else {}),
            **(_image_options(config, images) if images else {}),
            **config.vllm_engine_kwargs,
            **FIXED_OPTIONS,
            "model": str(model_folder),
            "tensor_parallel_size": config.vllm_tensor_parallel_size,
            "max_model_len": context,
            "max_num_seqs": config.vllm_max_num_seqs,
            "enable_prefix_caching": config.vllm_enable_prefix_caching,
            "enforce_eager": config.vllm_enforce_eager,
            "enable_sleep_mode": self._sleep_level > 0,
            **({"enable_return_routed_experts": True} if config.router_replay_mode == "R3" else {}),
        }
        sizes = list(map(tensor_bytes, weights.describe()))
        with self._engines_turn():
            # An engine that never sleeps must fit beside all of the trainer.
            if self._sleep_level:
                self._offload_trainer(keep_policy=False)
            options["gpu_memory_utilization"] = engine_share(config, trainer, sizes)
            on_every_rank("Starting vLLM", partial(self._start, options))

    def sync(self) -> None:
        self._synced, self._loaded = True, False
        # With offloading, `generate` loads the weights, so that the trainer moves out and back only once.
        if not self._offloads:
            self._load()

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        engines = dist.get_world_size() // self._engine_ranks
        share = requests[dist.get_rank() // self._engine_ranks :: engines]
        with self._awake():
            by_rank = on_every_rank(SAMPLE, partial(self._generate, share, params))
        by_engine = by_rank[:: self._engine_ranks]
        return [by_engine[index % engines][index // engines] for index in range(len(requests))]

    def engine(self, params: SamplingParams) -> InferenceEngine:
        batcher = VllmBatcher(self._engine.llm_engine, self._engine_ranks, self._state, params, self._limits)
        return ColocatedEngine(batcher, self._limits, self._awake)

    def close(self) -> None:
        if self._engine is not None:
            with self._state.active():
                self._engine.collective_rpc("shutdown")
            self._engine = None

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """Within the block, the engine has the policy's weights and its KV cache."""
        if not self._synced:
            raise RunError("vLLM does not hold the policy's weights: no sync has succeeded since they changed.")
        with self._engines_turn():
            if not self._loaded:
                self._load()
            self._offload_trainer(keep_policy=False)
            on_every_rank("Waking vLLM", self._wake_fully)
            yield

    @contextmanager
    def _engines_turn(self) -> Iterator[None]:
        """However the block ends, the engine then sleeps and the trainer comes back."""
        try:
            yield
        except Exception:
            # A second failure must not hide the first.
            with suppress(Exception):
                self._end_turn()
            raise
        on_every_rank("Giving vLLM's memory back to training", self._end_turn)

    def _end_turn(self) -> None:
        try:
            self._sleep()
        finally:
            self._trainer.restore()

    def _offload_trainer(self, *, keep_policy: bool) -> None:
        if self._offloads:
            on_every_rank("Moving the trainer to the host", partial(self._trainer.offload, keep_policy=keep_policy))

    def _start(self, options: dict[str, Any]) -> None:
        with self._state.active():
            # vLLM reads its place from the launcher's variables, which a run of one process lacks.
            os.environ.setdefault("RANK", str(dist.get_rank()))
            os.environ.setdefault("LOCAL_RANK", str(torch.cuda.current_device() if on_cuda() else dist.get_rank()))
            from vllm import LLM

            if EXTENSIBLE_CACHE not in inspect.signature(LLM).parameters:
                del options[EXTENSIBLE_CACHE]
            self._engine = LLM(**options)
        # Once the engine is dropped, vLLM's clean-up would destroy the process groups, the trainer's included.
        self._engine.llm_engine.engine_core._finalizer.detach()

    def _load(self) -> None:
        self._synced = False
        self._offload_trainer(keep_policy=True)
        on_every_rank("Loading weights into vLLM", self._load_weights)
        self._synced = self._loaded = True

    def _load_weights(self) -> None:
        stream = self._weights.stream()
        try:
            with self._state.active(), torch.no_grad():
                # The KV cache stays asleep, which leaves room for the gathered tensors.
                self._wake("weights")
                self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})
                if not self._engine.reset_prefix_cache():
                    raise RunError("the engine kept the prefix cache of the old weights.")
                if self._limits.images:
                    self._engine.llm_engine.reset_encoder_cache()
        finally:
            # The stream is collective: leaving it early would strand the other ranks.
            deque(stream, maxlen=0)

    def _generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        import vllm

        options = [sampling_options(request, params, self._limits) for request in requests]
        with self._state.active():
            results = self._engine.generate(
                list(map(self._limits.engine_prompt, requests)),
                [vllm.SamplingParams(**each, detokenize=False) for each in options],
                use_tqdm=False,
            )
        return [
            read_engine_output(result, request, params, self._limits)
            for result, request in zip(results, requests, strict=True)
        ]

    def _wake_fully(self) -> None:
        with self._state.active():
            self._wake("weights", "kv_cache")

    def _sleep(self) -> None:
        if self._engine is not None and self._sleep_level and "weights" not in self._asleep:
            with self._state.active():
                self._engine.sleep(level=self._sleep_level)
            self._asleep = {"weights", "kv_cache"}
            # The deepest sleep discards the weights.
            self._loaded &= self._sleep_level < 2

    def _wake(self, *parts: str) -> None:
        if sleeping := [part for part in parts if part in self._asleep]:
            release_cached_memory()
            self._engine.wake_up(tags=sleeping)
            self._asleep.difference_update(sleeping)
