"""Sampling with vLLM: from stock servers, or from an engine inside the training ranks."""

import logging
from pathlib import Path

import torch.distributed as dist

from swift_megatron.config import TrainConfig
from swift_megatron.rollout.interface import PolicyWeights, Sampler
from swift_megatron.rollout.vllm.colocate import ColocatedSampler, check_colocate
from swift_megatron.rollout.vllm.server import ServerSampler, check_servers

__all__ = ["check_vllm", "create_vllm_sampler"]

logger = logging.getLogger(__name__)

_MODE_FLAGS = {
    "server": ("vllm_server_base_url", "vllm_server_host", "vllm_server_port", "vllm_server_timeout"),
    "colocate": (
        "vllm_tensor_parallel_size",
        "vllm_gpu_memory_utilization",
        "vllm_max_model_len",
        "vllm_max_num_seqs",
        "vllm_enable_prefix_caching",
        "vllm_enforce_eager",
        "vllm_engine_kwargs",
        "sleep_level",
    ),
}


def check_vllm(config: TrainConfig) -> int | None:
    """Refuse a vLLM setup that cannot work, before any weights load. Collective.

    Returns:
        The most tokens in a sequence, or None where only the model limits them.
    """
    other = "colocate" if config.vllm_mode == "server" else "server"
    for name in _MODE_FLAGS[other]:
        if getattr(config, name) != TrainConfig.model_fields[name].default and dist.get_rank() == 0:
            logger.warning("--%s has no effect here: it applies to --vllm_mode %s.", name, other)
    if config.vllm_mode == "server":
        return check_servers(config)
    check_colocate(config)
    return config.vllm_max_model_len


def create_vllm_sampler(
    config: TrainConfig, weights: PolicyWeights, model_folder: Path, work_dir: Path, max_model_len: int
) -> Sampler:
    """The sampler that `--vllm_mode` names. Collective; call `sync` before the first `generate`.

    Args:
        model_folder: The Hugging Face folder that the policy was loaded from.
        work_dir: Where weights wait for a server that does not take them over NCCL.
        max_model_len: The longest prompt plus the longest completion.
    """
    if config.vllm_mode == "server":
        return ServerSampler(config, weights, model_folder, work_dir, max_model_len)
    return ColocatedSampler(config, weights, model_folder, max_model_len)
