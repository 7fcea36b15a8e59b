"""Flags for sampling with vLLM."""

from typing import Any, Literal

from swift_megatron.config.fields import FlagGroup, also_in_generation, derived, flag
from swift_megatron.config.groups.online import sampling
from swift_megatron.config.tasks import ONLINE


class VllmFlags(FlagGroup):
    title = "vLLM"

    use_vllm: bool = sampling(False, "Sample with vLLM instead of the built-in sampler.")
    vllm_server_base_url: list[str] = sampling([], "server: address of each running `vllm serve`.")
    vllm_server_host: list[str] = sampling([], "server: host of each, instead of an address.")
    vllm_server_port: list[int] = sampling([8000], "server: port of each host.", min_length=1)
    vllm_server_timeout: float = sampling(240.0, "server: seconds to wait for a response.", gt=0)
    vllm_mode: Literal["colocate", "server"] = also_in_generation(
        derived(
            lambda c: "server" if c["vllm_server_base_url"] or c["vllm_server_host"] else "colocate",
            "server when one is named; else colocate",
            "Run the engine inside the training ranks, or talk to a server.",
            tasks=ONLINE,
        )
    )
    vllm_gpu_memory_utilization: float = sampling(
        0.0, "colocate: share of each GPU that the engine takes; 0 takes what training leaves free.", ge=0, le=1
    )
    vllm_max_model_len: int | None = sampling(None, "colocate: most tokens in prompt plus completion.", ge=2)
    vllm_tensor_parallel_size: int = sampling(1, "colocate: ranks that share one engine.", ge=1)
    vllm_enable_prefix_caching: bool = sampling(True, "colocate: reuse the keys and values of shared prompts.")
    vllm_enforce_eager: bool = sampling(False, "colocate: use no CUDA graphs.")
    vllm_max_num_seqs: int | None = sampling(None, "colocate: sequences that the engine decodes at once.", ge=1)
    vllm_limit_mm_per_prompt: dict[str, int] | None = sampling(
        None, 'colocate: the most images in a prompt, as in {"image": 4}; unset means as vLLM decides.'
    )
    vllm_mm_processor_cache_gb: float | None = sampling(
        None, "colocate: GiB of host memory in which the engine keeps processed images.", ge=0
    )
    vllm_engine_kwargs: dict[str, Any] = sampling({}, "colocate: further arguments for the engine.")
    sleep_level: int = sampling(
        0, "colocate: during updates, keep the engine (0), offload its weights (1) or drop them (2).", ge=0, le=2
    )
    # Every task takes these two, as the first release did.
    offload_model: bool = flag(
        False, "colocate: while sampling, keep the trainer's weights on the host and free its gradients."
    )
    offload_optimizer: bool = flag(False, "colocate: while sampling, keep master weights and moments on the host.")
