"""A gated delta net's pass along the sequences of a pack, with each shared prefix computed once."""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.ops.packing import Segment
from swift_megatron.ops.recurrent import fla_rule
from swift_megatron.ops.recurrent.convolution import PackedConvolution
from swift_megatron.ops.recurrent.delta_rule import ChunkedDeltaRule
from swift_megatron.parallel.head_exchange import heads_to_tokens, tokens_to_heads

DeltaRule = ChunkedDeltaRule | fla_rule.FlaDeltaRule


class Recurrence(Protocol):
    """Where a recurrent layer's tokens find the state before them: in a training pack, or in a sampler's cache."""

    def mix(self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int, layer: int) -> Tensor:
        """[t, value heads, value_dim] from the convolution and the delta rule of one layer.

        Args:
            inputs: [t, key heads, c] each head's query and key, then the values of the value heads that it serves.
            weight: [kernel, key heads, c] the convolution's, in fp32.
            gates: [t, value heads, 2] the logarithm of the decay, and beta, in fp32.
        """


class PackedRecurrence:
    """The first layer plans the pack, and the others use that plan. `segments` are the whole pack's."""

    def __init__(self, segments: Sequence[Segment], cp_group: dist.ProcessGroup | None = None) -> None:
        self._segments, self._cp_group = segments, cp_group
        self._convolutions: dict[int, PackedConvolution] = {}
        self._rules: dict[type[DeltaRule], DeltaRule] = {}

    def mix(self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int, layer: int) -> Tensor:
        if (group := self._cp_group) is None:
            return self._whole(inputs, weight, gates, key_dim)
        # A state passes through every token in order, so CP ranks split the heads. Heads of zeros make them divide.
        heads, spare = gates.shape[1], -inputs.shape[1] % group.size()
        if spare:
            gates = F.pad(gates, (0, 0, 0, spare * heads // inputs.shape[1]))
            inputs, weight = (F.pad(each, (0, 0, 0, spare)) for each in (inputs, weight))
        own_weight = weight.chunk(group.size(), 1)[group.rank()]
        output = self._whole(tokens_to_heads(inputs, group), own_weight, tokens_to_heads(gates, group), key_dim)
        return heads_to_tokens(output, group)[:, :heads].contiguous()

    def _whole(self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int) -> Tensor:
        convolved = self._convolution(weight)(inputs, weight)
        return self._rule(inputs, gates, key_dim)(convolved, gates, key_dim)

    @torch.no_grad()
    def mix_and_keep(
        self, inputs: Tensor, weight: Tensor, gates: Tensor, key_dim: int, initial: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`mix` of whole sequences on one rank, with each one's last convolution inputs and its final state.

        The sequences go on from `initial`, if it holds those two results of an earlier call.
        """
        rule = self._rule(inputs, gates, key_dim)
        if initial is None:
            convolution = self._convolution(weight)
            output, states = rule.with_final_states(convolution(inputs, weight), gates, key_dim)
            return output, convolution.last_inputs(inputs), states
        # Each history is a segment before the pack's own, and the prefix of one of them.
        (history, states), count = initial, len(self._segments)
        behind = [Segment(len(weight) - 1)] * count + [
            Segment(each.length, at) for at, each in enumerate(self._segments)
        ]
        convolution, joined = PackedConvolution(behind, len(weight), weight.device), torch.cat([*history, inputs])
        output, states = rule.with_final_states(convolution(joined, weight)[-len(inputs) :], gates, key_dim, states)
        return output, convolution.last_inputs(joined)[count:], states

    def _convolution(self, weight: Tensor) -> PackedConvolution:
        if len(weight) not in self._convolutions:
            self._convolutions[len(weight)] = PackedConvolution(self._segments, len(weight), weight.device)
        return self._convolutions[len(weight)]

    def _rule(self, inputs: Tensor, gates: Tensor, key_dim: int) -> DeltaRule:
        value_dim = (inputs.shape[2] - 2 * key_dim) * inputs.shape[1] // gates.shape[1]
        kind = fla_rule.FlaDeltaRule if fla_rule.takes(inputs, key_dim, value_dim) else ChunkedDeltaRule
        if kind not in self._rules:
            self._rules[kind] = kind(self._segments, inputs.device)
        return self._rules[kind]
