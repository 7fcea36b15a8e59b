"""The stored states of recurrent layers, and the two recurrences that fill and advance them."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from swift_megatron.models.blocks.base import StateSpec
from swift_megatron.models.blocks.layer import Layer
from swift_megatron.models.model import ShardedModel
from swift_megatron.ops.packing import Segment
from swift_megatron.ops.recurrent.recurrence import PackedRecurrence
from swift_megatron.ops.recurrent.step import step
from swift_megatron.rollout.engines.built_in.scheduler import Move


class StateCache:
    """This rank's states for `slots` texts. As a `Recurrence` it reads one more token of each of the first texts.

    Attributes:
        layers: For each recurrent layer, its convolution's last inputs and its fp32 state, slot by slot.
    """

    def __init__(self, model: ShardedModel, slots: int) -> None:
        device, tp = model.topology.device, model.topology.layout.tp
        self.slots = slots
        # Layers of one shape share their tensors, so that a move is one copy for all of them.
        alike: dict[StateSpec, list[int]] = defaultdict(list)
        for index in (layer.layer_number - 1 for chunk in model.chunks for layer in chunk.decoder.layers):
            layer = model.architecture.layers[index]
            if isinstance(layer, Layer) and (spec := layer.self_attention.state()):
                alike[spec].append(index)
        self._tensors: list[Tensor] = []
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}
        for spec, layers in alike.items():
            histories, states = (
                torch.zeros(len(layers), slots, *shape, dtype=dtype, device=device)
                for shape, dtype in zip(spec.shapes(tp), (model.dtype, torch.float32), strict=True)
            )
            self._tensors += histories, states
            self.layers |= zip(layers, zip(histories, states, strict=True), strict=True)
        self._advances = torch.ones((), dtype=torch.bool, device=device)
        self.nbytes = sum(tensor.nbytes for tensor in self._tensors)

    def mix(self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int, layer: int) -> Tensor:
        history, states = (each[: len(inputs)] for each in self.layers[layer])
        return step(inputs, weight, gates, history, states, self._advances)

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        """Steps change nothing meanwhile. The switch is on the device, so a graph captured here advances later."""
        self._advances.fill_(False)
        yield
        self._advances.fill_(True)

    def copy_from(self, other: "StateCache", copies: Iterable[tuple[slice, int]]) -> None:
        """Give each run of slots here the states in one slot of `other`."""
        for (targets, source), (own, theirs) in itertools.product(
            copies, zip(self._tensors, other._tensors, strict=True)
        ):
            own[:, targets] = theirs[:, source, None]

    def copy_all(self, smaller: "StateCache") -> None:
        for own, theirs in zip(self._tensors, smaller._tensors, strict=True):
            own[:, : smaller.slots] = theirs

    def move(self, moves: Iterable[Move]) -> None:
        # A completion that has read no token yet will take its prompt's state when it does.
        self.copy_from(self, ((slice(target, target + 1), source) for source, target, length in moves if length))


class PrefillRecurrence:
    """The trainer's recurrence over a pack of prompts and any padding, keeping the prompts' final states.

    New prompts take slots that follow one another, from `first_slot` on.
    """

    def __init__(self, cache: StateCache, first_slot: int, prompts: int, segments: Sequence[Segment]) -> None:
        self._cache, self._slots, self._prompts = cache, slice(first_slot, first_slot + prompts), prompts
        self._pack = PackedRecurrence(segments)

    def mix(self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int, layer: int) -> Tensor:
        output, *finals = self._pack.mix_and_keep(inputs, weight, gates, key_dim)
        for stored, final in zip(self._cache.layers[layer], finals, strict=True):
            stored[self._slots] = final[: self._prompts]
        return output
