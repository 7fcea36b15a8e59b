"""The memory of the fullest rank of each pipeline stage."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from swift_megatron.check.colocated import GIB, Engine, SharedMemory, Trainer, colocates
from swift_megatron.check.outline import Models
from swift_megatron.check.parameters import ModelParameters
from swift_megatron.check.state import Chunks, frozen_bytes, item_size, trained_state, update_bytes, without_shared
from swift_megatron.check.tower import tower_bytes
from swift_megatron.check.workload import Workload
from swift_megatron.config import TrainConfig
from swift_megatron.engine.activation_bound import activation_bound
from swift_megatron.models.activations import Activations, Load
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.parallel.layout import Layout
from swift_megatron.rollout.engines.built_in.shapes import graph_prompt_length, uses_graphs
from swift_megatron.rollout.engines.interface import PROMPT_SLACK
from swift_megatron.tasks.setup import teacher_layout

# On a CPU: Python with torch, transformers and Megatron imported. On a GPU: the CUDA context and NCCL's buffers.
_PROCESS_BYTES = {False: GIB // 2, True: 2 * GIB}
# On a CPU, oneDNN keeps its kernels for the last 1,024 shapes of experts' matmuls, of about a quarter of a MiB each.
_EXPERT_KERNEL_BYTES = 1024 * 2**18
# An allocator holds on to more than is in use, because packs differ in length.
_FRAGMENTATION = 1.15


@dataclass(frozen=True)
class StageMemory:
    """Bytes. Weights, gradients and optimizer state include a critic's.

    Attributes:
        offloaded: Optimizer state and a teacher's weights in host memory, which are no part of the peak.
        teacher: If it is offloaded, what its turns on the device add to the peak.
        images: The vision tower's activations, and on a CPU its cache. Its parameters count with the others.
        policy: The part of `weights` that is not the critic's.
        vllm: What a colocated engine adds.
    """

    weights: int
    gradients: int
    optimizer: int
    reference: int
    reward_models: int
    activations: int
    process: int
    offloaded: int
    teacher: int = 0
    images: int = 0
    policy: int = 0
    vllm: SharedMemory | None = None

    @property
    def models(self) -> int:
        return self.weights + self.reference + self.reward_models + self.teacher

    @property
    def peak(self) -> int:
        if self.vllm:
            return max(self.vllm.training, self.vllm.syncing, self.vllm.sampling)
        return self.process + self.models + self.gradients + self.optimizer + self.activations + self.images


class MemoryEstimator:
    def __init__(
        self, models: Models, workload: Workload, dtype: str, *, on_gpu: bool, gpu_gib: float | None = None
    ) -> None:
        self.models, self.workload, self.dtype, self.on_gpu = models, workload, dtype, on_gpu
        self.gpu_bytes = gpu_gib and gpu_gib * GIB
        self.policy = ModelParameters(models.policy)
        self._engines: dict[tuple[int, int], Engine] = {}
        self._critic, self._reference = (each and ModelParameters(each) for each in (models.critic, models.reference))
        self._rewards = [ModelParameters(each) for each in models.rewards]
        self._teacher = models.teacher and ModelParameters(models.teacher)

    def parameters(self, part: str | None = None) -> tuple[int, int]:
        """The policy's, or those of one of its parts, and how many of them are trained."""
        (chunk,) = self.policy.chunks(Layout(), 0)
        chunk = [each for each in chunk if part in (None, self.models.policy.architecture.part_of(each.name))]
        return sum(each.elements for each in chunk), sum(each.elements for each in chunk if each.trained)

    def stage(self, config: TrainConfig, layout: Layout, stage: int) -> StageMemory:
        """Without a colocated engine."""
        policy = self.policy.chunks(layout, stage)

        def beside_policy(model: ModelParameters, layout: Layout = layout) -> Chunks:
            chunks = model.chunks(layout, stage)
            if model.source.folder != self.models.policy.folder:
                return chunks
            return without_shared(chunks, policy, changes=model is self._critic or model.adapter is not None)

        trained = {self.policy: policy} | ({self._critic: beside_policy(self._critic)} if self._critic else {})
        states = [
            trained_state(each, config, layout, stage, self.dtype, on_gpu=self.on_gpu) for each in trained.values()
        ]
        # A precomputed reference is freed before the policy loads.
        reference = beside_policy(self._reference) if self._reference and not config.precompute_ref_log_probs else []
        load = self.workload.load(config, layout)
        estimates = [Activations(each.source, config, layout, item_size(self.dtype), self.on_gpu) for each in trained]
        training = max(self._step_bytes(estimate, stage, load) for estimate in estimates)
        # The last reduction starts while the embedding's gradient is still there.
        last_gradient = estimates[0].table_gradients(stage)[0] * config.overlap_grad_reduce
        update = max(last_gradient + state.copies for state in states)
        training = max(training, update, *(update_bytes(each, config, layout) for each in trained.values()))
        prompt = self.workload.longest_prompt()
        episode = self.workload.longest_sequence(config) if config.plays_episodes else None
        cache = sampler_cache_bytes(estimates[0], stage, prompt, episode) if config.student_samples else 0
        evaluation = self._evaluation_cache_bytes(estimates[0], stage)
        cache = max(cache, evaluation) if config.task_spec.online else cache
        towers = zip(estimates, trained.values(), strict=True) if stage == 0 else ()
        images = max((tower_bytes(each, chunks[0], self.workload, load) for each, chunks in towers), default=0)
        teacher = 0
        if self._teacher:
            own_layout = teacher_layout(self._teacher.source, self.models.policy, layout)
            teacher = frozen_bytes(beside_policy(self._teacher, own_layout), config, self.dtype)
            if config.seq_kd and config.lmbda < 1:
                built_in = config.model_copy(update={"use_vllm": False})
                writer = Activations(self._teacher.source, built_in, own_layout, item_size(self.dtype), self.on_gpu)
                cache += sampler_cache_bytes(writer, stage, prompt)
        # Sampling and training take turns, so the larger of them counts, unless CUDA graphs keep the cache alive.
        keeps_cache = uses_graphs(self.on_gpu, config.transformer_impl)
        activations = max(training + cache if keeps_cache else max(training, cache), evaluation)
        parked = teacher * (config.offload_teacher_model and self.on_gpu)
        if parked and self.models.teacher:
            # Its passes take turns with training, during which only its head stays.
            shape = self.models.teacher.architecture
            head = shape.vocab_size * shape.hidden_size * item_size(self.dtype) // layout.tp
            teacher = min(teacher, max(head * (stage == layout.pp - 1), teacher - int(training)))
        keeps_kernels = not self.on_gpu and self.models.policy.architecture.experts is not None
        return StageMemory(
            weights=sum(state.weights for state in states),
            gradients=sum(state.gradients for state in states),
            optimizer=int(max(map(sum, zip(*(state.optimizer for state in states), strict=True)))),
            reference=frozen_bytes(reference, config, self.dtype),
            reward_models=sum(frozen_bytes(each.chunks(layout, stage), config, self.dtype) for each in self._rewards),
            activations=int(activations),
            process=_PROCESS_BYTES[self.on_gpu] + _EXPERT_KERNEL_BYTES * keeps_kernels,
            offloaded=sum(int(state.offloaded.max()) for state in states) + parked,
            teacher=teacher,
            images=int(_FRAGMENTATION * images),
            policy=states[0].weights,
        )

    def _step_bytes(self, estimate: Activations, stage: int, load: Load) -> float:
        """On a CPU, short-lived tensors either fill the holes between the saved ones or go back to the system."""
        saved, working = estimate.saved_bytes(stage, load), estimate.working_bytes(stage, load)
        return _FRAGMENTATION * saved + working * (_FRAGMENTATION if self.on_gpu else 1)

    def _evaluation_cache_bytes(self, policy: Activations, stage: int) -> float:
        config, (prompts, longest) = policy.config, self.workload.validation
        if not (prompts and config.uses_sampler):
            return 0
        groups = -(-prompts // policy.layout.dp)
        episode = self.workload.longest_sequence(config) if config.plays_episodes else None
        return _cache_bytes(policy, stage, groups, config.num_generations_eval, longest, episode)

    def stages(self, config: TrainConfig, layout: Layout) -> list[StageMemory]:
        stages = [self.stage(config, layout, stage) for stage in range(layout.pp)]
        return self.beside_vllm(config, layout, stages)(config)

    def fits(self, stages: Sequence[StageMemory]) -> bool:
        assert self.gpu_bytes
        return all(each.peak <= self.gpu_bytes and not (each.vllm and each.vllm.shortage) for each in stages)

    def beside_vllm(
        self, config: TrainConfig, layout: Layout, stages: list[StageMemory]
    ) -> Callable[[TrainConfig], list[StageMemory]]:
        """The stages with the engine of a config that differs from this one in the engine's flags at most."""
        if not colocates(config):
            return lambda _: stages
        itemsize, longest = item_size(self.dtype), self.workload.engine_context(config)
        trained = filter(None, (self.models.policy, self.models.critic))
        tokens = max(longest, self.workload.longest_trained(config))
        bound = max(activation_bound(source, config, layout, itemsize, tokens) for source in trained)

        def shared(stage: StageMemory, settings: TrainConfig) -> SharedMemory:
            if (key := (settings.vllm_tensor_parallel_size, longest)) not in self._engines:
                self._engines[key] = Engine.of(self.policy, settings, itemsize, longest)
            state = stage.process, stage.models, stage.policy, stage.gradients, stage.optimizer
            trainer = Trainer(*state, step=stage.activations + stage.images, step_bound=bound)
            return SharedMemory.of(self._engines[key], trainer, settings, self.gpu_bytes, on_gpu=self.on_gpu)

        return lambda settings: [replace(stage, vllm=shared(stage, settings)) for stage in stages]

    def at_limit(self, config: TrainConfig) -> "MemoryEstimator":
        """For the same run if every row were as long as it may be."""
        other = copy.copy(self)
        other.workload = self.workload.at_limit(config)
        return other


def sampler_cache_bytes(
    policy: Activations, stage: int, longest_prompt: int, longest_episode: int | None = None
) -> float:
    """The built-in sampler's, for a rollout. `longest_episode` is for a run that plays episodes."""
    config = policy.config
    groups = config.generation_batch_size / (policy.layout.dp * config.num_generations)
    return _cache_bytes(policy, stage, groups, config.num_generations, longest_prompt, longest_episode)


def _cache_bytes(
    policy: Activations, stage: int, groups: float, generations: int, longest_prompt: int, longest_episode: int | None
) -> float:
    """For a replica that samples `generations` completions of each of `groups` prompts."""
    config, layout, architecture = policy.config, policy.layout, policy.source.architecture
    if config.use_vllm:
        return 0
    completions, groups = min(config.sampler_max_sequences, math.ceil(groups * generations)), math.ceil(groups)
    prompts = min(groups, PROMPT_SLACK * -(-completions // generations))
    if uses_graphs(policy.on_gpu, config.transformer_impl):
        longest_prompt = graph_prompt_length(longest_prompt)
        longest_episode = longest_episode and graph_prompt_length(longest_episode)
    texts = [(completions, config.max_completion_length), (prompts, longest_prompt)]
    held_states = completions + prompts
    if longest_episode:
        # Between its turns an episode waits in the prefix cache: token by token, whatever the window, with 3 states.
        texts = [(completions, longest_episode), (groups, longest_prompt), (completions * longest_episode, 1)]
        held_states = 4 * completions + groups
    held = [index for chunk in policy.chunks(stage) for index in chunk]
    keys, layers = architecture.caches(held).values(), [architecture.layers[index] for index in held]
    states = filter(None, (layer.self_attention.state() for layer in layers if isinstance(layer, Layer)))
    elements = sum(count * spec.elements(length, layout.tp) for spec in keys for count, length in texts)
    state_bytes = sum(spec.nbytes(layout.tp, policy.itemsize) for spec in states)
    return elements * policy.itemsize + held_states * state_bytes
