"""The trainer's side of sharing its GPU with a vLLM engine: what it can move away, and what it will still need."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.engine.activation_bound import activation_bound
from swift_megatron.engine.learner import Learner
from swift_megatron.engine.offload import HostOffload
from swift_megatron.models.model import ShardedModel

# Lists what the trainer keeps on the device: its learners, and its frozen models.
Resident = Callable[[], Sequence[Learner | ShardedModel]]


class ColocatedTrainer:
    """A `TrainerMemory` for `--offload_model` and `--offload_optimizer`."""

    def __init__(self, config: TrainConfig, policy: ShardedModel, resident: Resident, longest_sequence: int) -> None:
        self._config, self._policy, self._resident, self._longest = config, policy, resident, longest_sequence
        self._host = HostOffload()

    def offload(self, *, keep_policy: bool) -> None:
        config, learners = self._config, self._learners()
        if not (config.offload_model or config.offload_optimizer):
            return
        models = [each.model if isinstance(each, Learner) else each for each in self._resident()]
        for learner in learners:
            # Releases fp32 copies of bf16 gradients. Sampling falls between steps, when no gradient is needed.
            learner.optimizer.zero_grad()
        saved = list(_optimizer_tensors(learners)) if config.offload_optimizer else []
        gradients, staying = [], models
        if config.offload_model:
            saved += _weights(models)
            gradients = [vars(each)["main_grad"] for each in _weights(models) if "main_grad" in vars(each)]
            staying = [self._policy] if keep_policy else []
        # An fp32 weight is its own master, and under LoRA other models use the policy's frozen weights.
        self._host.offload(saved, gradients, _weights(staying))

    def restore(self) -> None:
        self._host.restore()

    def growth_bytes(self, *, while_training: bool) -> int:
        config, learners = self._config, self._learners()
        if not learners:
            return 0
        # The first update allocates SGD's momentum, and fp32 copies of narrower gradients.
        copies = (config.optimizer == "sgd" and config.sgd_momentum > 0) + (config.main_grads_dtype != "fp32")
        lasting = 4 * copies * sum(master.numel() for master in _masters(learners))
        if not while_training:
            return 0 if config.offload_optimizer else lasting
        activations = max(
            activation_bound(model.source, config, model.topology.layout, model.dtype.itemsize, self._longest)
            for model in (learner.model for learner in learners)
        )
        return lasting + max([activations, *(learner.muon.workspace_bytes for learner in learners if learner.muon)])

    def _learners(self) -> list[Learner]:
        return [each for each in self._resident() if isinstance(each, Learner)]


def _weights(models: Iterable[ShardedModel]) -> Iterator[Tensor]:
    return (parameter for model in models for chunk in model.chunks for parameter in chunk.parameters())


def _optimizers(learners: Iterable[Learner]) -> Iterator[Any]:
    return (part.optimizer for learner in learners for part in learner.parts if not part.is_stub_optimizer)


def _masters(learners: Iterable[Learner]) -> Iterator[Tensor]:
    return (master for each in _optimizers(learners) for group in each.param_groups for master in group["params"])


def _optimizer_tensors(learners: Sequence[Learner]) -> Iterator[Tensor]:
    """Master weights and moments. A step count is too small to be worth a copy."""
    states = (state for optimizer in _optimizers(learners) for state in optimizer.state.values())
    moments = (tensor for state in states for name, tensor in state.items() if name != "step" and tensor is not None)
    return chain(_masters(learners), moments)
