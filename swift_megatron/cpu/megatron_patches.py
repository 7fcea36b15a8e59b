"""Patches that let Megatron-Core run on a CPU, or run faster there, each with its reason and versions.

None knows what a layer computes, so each holds for any model.
"""

import contextlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swift_megatron.cpu.matmul import input_gradient, linear
from swift_megatron.cpu.stand_ins import CPU_TORCH


def adapt_to_cpu(modules: list[ModuleType]) -> None:
    """`modules` are all of Megatron's."""
    for module in modules:
        _forget_cuda_libraries(module)
        if vars(module).get("torch") is torch:
            vars(module)["torch"] = CPU_TORCH
    _choose_torch_optimizers()
    _restore_rng_on_cpu()
    _choose_matmuls_in_backward()
    _share_groups_of_the_same_ranks()
    _skip_exchanges_with_oneself()
    _skip_autograd_without_gradients()


def _forget_cuda_libraries(module: ModuleType) -> None:
    """All versions: Megatron takes Transformer Engine's and Apex's kernels if they import, whatever the device."""
    names = vars(module)
    names.update({name: False for name in ("HAVE_TE", "HAVE_APEX", "HAVE_APEX_OR_TE") if name in names})
    names.update({name: None for name in ("te_general_gemm", "get_cpu_offload_context") if name in names})


def _choose_torch_optimizers() -> None:
    """All versions: likewise it builds their optimizers before `Learner` replaces them, and copies by their kernel."""
    from megatron.core import optimizer, utils

    vars(optimizer).update(Adam=torch.optim.AdamW, SGD=torch.optim.SGD, USING_PYTORCH_OPTIMIZER=True)
    optimizer.distrib_optimizer.Adam = torch.optim.Adam
    vars(optimizer.optimizer).update(
        multi_tensor_applier=utils.local_multi_tensor_applier, multi_tensor_scale_impl=utils.local_multi_tensor_scale
    )


def _restore_rng_on_cpu() -> None:
    """All versions: recompute and the RNG tracker save and restore the CUDA generator; use the CPU's."""
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    # Megatron warns when the CPU's generator moves inside a fork, which here is the point.
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())


def _choose_matmuls_in_backward() -> None:
    """All versions: a linear layer's backward multiplies by a tensor's method, which no module name can replace."""
    from megatron.core.tensor_parallel import layers

    class Matmuls(TorchFunctionMode, contextlib.ContextDecorator):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # An unfused weight's gradient comes here too, and is the same matmul with other operands.
            return (input_gradient if func is Tensor.matmul else func)(*args, **(kwargs or {}))

    for owner in (layers.LinearWithFrozenWeight, layers.LinearWithGradAccumulationAndAsyncCommunication):
        owner.backward = staticmethod(Matmuls()(owner.backward))


def _share_groups_of_the_same_ranks() -> None:
    """All versions: Megatron makes some twenty groups a rank, and each Gloo group polls from a thread of its own.

    Most have the same members. Those issue their collectives in one order, so one group can serve them all.
    """
    from megatron.core import parallel_state

    create, destroy, groups = parallel_state.create_group, parallel_state.destroy_model_parallel, {}

    def shared(ranks: list[int], timeout: Any = None, **options: Any) -> Any:
        key = dist.group.WORLD, tuple(ranks), timeout
        if key not in groups:
            groups[key] = create(ranks, timeout=timeout, **options)
        return groups[key]

    def forget() -> None:
        # 0.21 destroys the groups themselves, so the next run in this process needs new ones.
        groups.clear()
        destroy()

    parallel_state.create_group, parallel_state.destroy_model_parallel = shared, forget


def _skip_exchanges_with_oneself() -> None:
    """All versions: with one DP rank a shard is its whole buffer, which Gloo would copy twice in every step.

    With one TP rank, entering and leaving a linear layer's tensor-parallel region change nothing, but take time.
    """
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.tensor_parallel import layers

    def among_several(exchange: Callable[..., Any], alone: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, group, **kw: exchange(*args, group=group, **kw) if group.size() > 1 else alone(*args)

    for name in ("dist_all_gather_func", "dist_reduce_scatter_func"):
        setattr(buffers, name, among_several(getattr(buffers, name), lambda output, own: None))
    for name in ("copy_to_tensor_model_parallel_region", "reduce_from_tensor_model_parallel_region"):
        setattr(layers, name, among_several(getattr(layers, name), lambda hidden: hidden))


def _skip_autograd_without_gradients() -> None:
    """All versions: a linear layer prepares for a backward that may never come. A GPU decodes from a graph instead."""
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    def bare_where_possible(full: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def multiply(self: Any, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
            is_bare = not (torch.is_grad_enabled() or options["sequence_parallel"]) and options["bias"] is None
            return linear(input, weight) if is_bare else full(self, input, weight, **options)

        return multiply

    for owner in (ColumnParallelLinear, RowParallelLinear):
        owner._forward_impl = bare_where_possible(owner._forward_impl)
