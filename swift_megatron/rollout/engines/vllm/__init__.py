"""Sampling with vLLM: from stock servers, or from an engine inside the training ranks."""

from pathlib import Path

from swift_megatron.config import TrainConfig
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.engines.interface import PolicyWeights, Sampler
from swift_megatron.rollout.engines.vllm.colocate import ColocatedSampler, check_colocate
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.memory import TrainerMemory
from swift_megatron.rollout.engines.vllm.sampling import read_model_config
from swift_megatron.rollout.engines.vllm.served_model import ConfigChanges, served_folder
from swift_megatron.rollout.engines.vllm.server import ServerSampler, check_servers
from swift_megatron.rollout.engines.vllm.together import on_cuda
from swift_megatron.rollout.engines.vllm.weight_sync.tied_head import with_tied_head

__all__ = ["check_vllm", "create_vllm_sampler", "served_folder"]


def check_vllm(config: TrainConfig, source: ModelSource | None = None, images: VllmImages | None = None) -> int | None:
    """Refuse a vLLM setup that cannot work, before any weights load. Collective.

    Returns:
        The most tokens in a sequence, or None where only the model limits them.
    """
    if config.vllm_mode == "server":
        return check_servers(config, ConfigChanges.of(config, source, images) if source else ConfigChanges())
    check_colocate(config)
    return config.vllm_max_model_len


def create_vllm_sampler(
    config: TrainConfig,
    weights: PolicyWeights,
    trainer: TrainerMemory,
    model_folder: Path,
    work_dir: Path,
    max_model_len: int,
    changes: ConfigChanges | None = None,
) -> Sampler:
    """The sampler that `--vllm_mode` names. Collective; call `sync` before the first `generate`.

    Args:
        trainer: What shares its GPU with a colocated engine.
        model_folder: What `served_folder` gives for the policy.
        work_dir: Where weights wait for a server that does not take them over NCCL.
        max_model_len: The longest prompt plus the longest completion.
        changes: What a restarted server is checked for, as it was by `check_vllm`, and how images are sent.
    """
    if not on_cuda():
        weights = with_tied_head(weights, read_model_config(config, model_folder))
    if config.vllm_mode == "server":
        return ServerSampler(config, weights, model_folder, work_dir, max_model_len, changes or ConfigChanges())
    return ColocatedSampler(config, weights, trainer, model_folder, max_model_len, changes.images if changes else None)
