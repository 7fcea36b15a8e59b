"""Chooses a run's sampler."""

from pathlib import Path

from swift_megatron.engine.learner import Learner
from swift_megatron.models.weights.full_tensors import MergedWeights
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.interface import Sampler
from swift_megatron.rollout.engines.vllm import check_vllm, create_vllm_sampler
from swift_megatron.rollout.engines.vllm.colocation import ColocatedTrainer, Resident
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits
from swift_megatron.tasks.setup import Setup


def check_sampler(setup: Setup, longest_stored_prompt: int) -> None:
    """Refuse what vLLM cannot sample, before any weights load. Collective."""
    if setup.config.use_vllm:
        model = setup.source.architecture
        limits = EngineLimits(check_vllm(setup.config) or model.max_positions, model.hf_config.vocab_size)
        limits.check(longest_stored_prompt, len(setup.tokenizer))


def create_sampler(
    setup: Setup, policy: Learner, folder: Path, longest_stored_prompt: int, resident: Resident
) -> Sampler:
    config, data = setup.config, setup.data
    if not config.use_vllm:
        return BuiltInSampler(policy.model, config.sampler_max_sequences)
    longest = (data.max_length if data.train is None else longest_stored_prompt) + config.max_completion_length
    trainer = ColocatedTrainer(config, policy.model, resident, longest)
    return create_vllm_sampler(config, MergedWeights(policy.model), trainer, setup.source.folder, folder, longest)
