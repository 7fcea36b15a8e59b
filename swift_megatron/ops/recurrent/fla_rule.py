"""The gated delta rule on flash-linear-attention's chunk kernel. Its operands are those of `delta_rule`."""

import functools
import importlib.metadata
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swift_megatron.ops.packing import Segment, prefixes_of
from swift_megatron.utils.compiled import missing_toolchain
from swift_megatron.utils.transfer import to_device

_OLDEST_VERSION = 0, 6


@functools.cache
def is_installed() -> bool:
    try:
        version = importlib.metadata.version("fla-core")
    except importlib.metadata.PackageNotFoundError:
        return False
    return tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_VERSION and not missing_toolchain()


def takes(inputs: Tensor, key_dim: int, value_dim: int) -> bool:
    """In fp32 the kernel would round its products to TF32."""
    fits = key_dim <= 256 and key_dim % 2 == value_dim % 2 == 0
    return inputs.is_cuda and inputs.dtype.itemsize == 2 and fits and is_installed()


class _Level(NamedTuple):
    """The segments that have the same number of prefixes. `parents` are places in the level before."""

    bounds: Tensor
    host_bounds: Tensor
    parents: Tensor | None


class FlaDeltaRule:
    """One call for the segments without a prefix, one for those that continue them, and so on."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        lengths = np.array([segment.length for segment in segments])
        before = [[each for each in prefixes_of(segments, index) if lengths[each]] for index in range(len(segments))]
        depths = np.where(lengths > 0, list(map(len, before)), -1)
        self._levels: list[_Level] = []
        for depth in range(depths.max() + 1):
            members = np.flatnonzero(depths == depth)
            bounds, parents = torch.from_numpy(np.cumsum([0, *lengths[members]])), None
            if depth:
                places = np.searchsorted(np.flatnonzero(depths == depth - 1), [before[each][-1] for each in members])
                parents = to_device(places, device)
            self._levels.append(_Level(to_device(bounds, device), bounds, parents))
        order = np.argsort(np.repeat(depths, lengths), kind="stable")
        self._orders = (to_device(order, device), to_device(order.argsort(), device)) if depths.max() else None

    def __call__(self, inputs: Tensor, gates: Tensor, key_dim: int) -> Tensor:
        return self._run(inputs, gates, key_dim, keep_states=False)[0]

    def with_final_states(
        self, inputs: Tensor, gates: Tensor, key_dim: int, initial: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        output, states = self._run(inputs, gates, key_dim, initial, keep_states=True)
        assert states is not None
        return output, states

    def _run(
        self, inputs: Tensor, gates: Tensor, key_dim: int, states: Tensor | None = None, *, keep_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        if self._orders:
            inputs, gates = (each.index_select(0, self._orders[0]) for each in (inputs, gates))
        sizes = [int(level.host_bounds[-1]) for level in self._levels]
        outputs = []
        for level, own, own_gates in zip(self._levels, inputs.split(sizes), gates.split(sizes), strict=True):
            query, key, value = own[None].split([key_dim, key_dim, own.shape[2] - 2 * key_dim], -1)
            log_decay, beta = own_gates[None].unbind(-1)
            output, states = chunk_gated_delta_rule(
                query,
                key,
                value.reshape(*beta.shape, -1),
                g=log_decay,
                beta=beta.to(own.dtype),
                initial_state=states
                if states is None or level.parents is None
                else states.index_select(0, level.parents),
                output_final_state=keep_states or level is not self._levels[-1],
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=level.bounds,
                # Without these the kernel would read the bounds back, and so make the host wait.
                cu_seqlens_cpu=level.host_bounds,
            )
            outputs.append(output.squeeze(0))
        return torch.cat(outputs).index_select(0, self._orders[1]) if self._orders else outputs[0], states
