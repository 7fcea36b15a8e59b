"""CUDA's path on a CPU. Like a CUDA graph, a recording repeats fixed operations on fixed memory and runs no Python."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from swift_megatron.rollout.built_in import cache, passes
from tests.rollout.built_in_ranks import generate_on_rank

_UNCAPTURABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.index.Tensor:
            assert all(index is None or index.dtype == torch.int64 for index in args[1])
        else:
            assert not _UNCAPTURABLE & set(operation.tags), f"{operation} would wait for the device"
        assert operation is not torch.ops.aten.lift_fresh.default, "a tensor made on the host would need a copy"
        result = operation(*args, **(kwargs or {}))
        if not operation.is_view:
            self.calls.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        Recording.replays += 1
        for operation, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=True):
                output.data.copy_(value)


def generate_with_recorded_graphs(config, jobs):
    streams = dict.fromkeys(["Stream", "stream", "current_stream", "graph_pool_handle"], mock.MagicMock())
    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=Recording, graph=lambda graph, **_: graph, **streams),
        mock.patch.object(passes, "uses_graphs", return_value=True),
        mock.patch.object(cache, "attend_part", cache.attend_part_by_products),
    ):
        return generate_on_rank(config, jobs), Recording.replays
