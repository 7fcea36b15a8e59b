"""The memory of the fullest rank of each pipeline stage."""

from dataclasses import dataclass

from swift_megatron.check.activations import Activations
from swift_megatron.check.outline import Models
from swift_megatron.check.parameters import Inventory
from swift_megatron.check.state import Chunks, frozen_bytes, trained_state, without_borrowed
from swift_megatron.check.workload import Workload
from swift_megatron.config import TrainConfig
from swift_megatron.parallel.layout import Layout

GIB = 2**30
# On a CPU: Python with torch, transformers and Megatron imported. On a GPU: the CUDA context and NCCL's buffers.
_PROCESS_BYTES = {False: GIB // 2, True: 2 * GIB}
# An allocator holds on to more than is in use, because packs differ in length.
_FRAGMENTATION = 1.15


@dataclass(frozen=True)
class StageMemory:
    """Bytes. Weights, gradients and optimizer state include a critic's.

    Attributes:
        offloaded: Optimizer state in host memory, which is no part of the peak.
    """

    weights: int
    gradients: int
    optimizer: int
    reference: int
    reward_models: int
    activations: int
    process: int
    offloaded: int

    @property
    def peak(self) -> int:
        return sum(vars(self).values()) - self.offloaded


class MemoryEstimator:
    def __init__(self, models: Models, workload: Workload, dtype: str, *, on_gpu: bool) -> None:
        self.models, self.workload, self.dtype, self.on_gpu = models, workload, dtype, on_gpu
        self._policy = Inventory(models.policy)
        self._critic, self._reference = (each and Inventory(each) for each in (models.critic, models.reference))
        self._rewards = [Inventory(each) for each in models.rewards]

    def parameters(self) -> tuple[int, int]:
        """The policy's, and how many of them are trained."""
        (chunk,) = self._policy.chunks(Layout(), 0)
        return sum(each.elements for each in chunk), sum(each.elements for each in chunk if each.trained)

    def stage(self, config: TrainConfig, layout: Layout, stage: int) -> StageMemory:
        policy = self._policy.chunks(layout, stage)

        def beside_policy(model: Inventory) -> Chunks:
            chunks = model.chunks(layout, stage)
            if model.source.folder != self.models.policy.folder or self.models.policy.adapter is None:
                return chunks
            return without_borrowed(chunks, policy, adapted=model.adapter is not None)

        trained = {self._policy: policy} | ({self._critic: beside_policy(self._critic)} if self._critic else {})
        states = [
            trained_state(each, config, layout, stage, self.dtype, on_gpu=self.on_gpu) for each in trained.values()
        ]
        # A precomputed reference is freed before the policy loads.
        reference = beside_policy(self._reference) if self._reference and not config.precompute_ref_log_probs else []
        load, longest = self.workload.load(config, layout), int(self.workload.lengths.max())
        activations = max(
            Activations(model, config, layout, self.dtype, self.on_gpu).peak(stage, load, longest) for model in trained
        )
        return StageMemory(
            weights=sum(state.weights for state in states),
            gradients=sum(state.gradients for state in states),
            optimizer=int(max(map(sum, zip(*(state.optimizer for state in states), strict=True)))),
            reference=frozen_bytes(reference, config, self.dtype),
            reward_models=sum(frozen_bytes(each.chunks(layout, stage), config, self.dtype) for each in self._rewards),
            activations=int(_FRAGMENTATION * activations),
            process=_PROCESS_BYTES[self.on_gpu],
            offloaded=sum(int(state.offloaded.max()) for state in states),
        )

    def stages(self, config: TrainConfig, layout: Layout) -> list[StageMemory]:
        return [self.stage(config, layout, stage) for stage in range(layout.pp)]
