"""Chooses a run's sampler."""

from itertools import chain
from pathlib import Path

from swift_megatron.config import TrainConfig
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights.full_tensors import MergedWeights
from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler
from swift_megatron.rollout.engines.collective import CollectiveEngine, WholeCallBatcher
from swift_megatron.rollout.engines.interface import InferenceEngine, OffersEngine, Policy, Sampler, SamplingParams
from swift_megatron.rollout.engines.slow.hf_cache import HFCacheSampler
from swift_megatron.rollout.engines.slow.rerun import RerunSampler
from swift_megatron.rollout.engines.vllm import check_vllm, create_vllm_sampler, served_folder
from swift_megatron.rollout.engines.vllm.colocation import ColocatedTrainer, Resident
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.sampling import EngineLimits
from swift_megatron.rollout.engines.vllm.served_model import ConfigChanges
from swift_megatron.tasks.setup import Setup
from swift_megatron.types import as_bare_prompt


def check_sampler(setup: Setup, longest_stored_prompt: int) -> None:
    """Refuse what vLLM cannot sample, before any weights load. Collective."""
    if setup.config.use_vllm:
        model, images = setup.source.architecture, VllmImages.of(setup)
        context = check_vllm(setup.config, setup.source, images) or model.max_positions
        limits = EngineLimits(context, model.hf_config.vocab_size, images)
        limits.check(longest_stored_prompt, len(setup.tokenizer))
        if images and images.most is not None:
            for row in map(as_bare_prompt, chain(*setup.stored_prompts)):
                limits.check_images(row.prompt, row.images)


def built_in_sampler(model: ShardedModel, config: TrainConfig) -> Sampler:
    """The fastest that can hold this model's state."""
    hosting, layout = model.architecture.hosting, model.topology.layout
    if hosting is None or hosting.caches_keys:
        return BuiltInSampler(model, config.sampler_max_sequences)
    return HFCacheSampler(model, config) if layout.world == layout.dp else RerunSampler(model, config)


def create_sampler(
    setup: Setup, policy: Policy, folder: Path, longest_stored_prompt: int, resident: Resident
) -> Sampler:
    config, data = setup.config, setup.data
    if not config.use_vllm:
        return built_in_sampler(policy.model, config)
    grows = (config.student_samples and bool(data.live)) or config.plays_episodes
    longest = (data.max_length if grows else longest_stored_prompt) + config.max_completion_length
    trainer = ColocatedTrainer(config, policy.model, resident, max(longest, _longest_trained(setup)))
    served = served_folder(config, setup.source, folder)
    changes = ConfigChanges.of(config, setup.source, VllmImages.of(setup))
    return create_vllm_sampler(config, MergedWeights(policy.model), trainer, served, folder, longest, changes)


def _longest_trained(setup: Setup) -> int:
    """Of a task that samples only to evaluate: the tokens of a pack, or else of a row, that training needs room for."""
    config, data = setup.config, setup.data
    if config.task_spec.online:
        return 0
    sides = 2 if config.task_spec.sample_kind == "pair" else 1
    longest = sides * data.max_length if data.train is None else int(data.train.lengths.max())
    return max(longest, config.packing_length or data.max_length) if config.packing else longest


def create_engine(sampler: Sampler, params: SamplingParams) -> InferenceEngine:
    """For one rollout of episodes. Collective."""
    if isinstance(sampler, OffersEngine):
        return sampler.engine(params)
    return CollectiveEngine(WholeCallBatcher(sampler, params))
