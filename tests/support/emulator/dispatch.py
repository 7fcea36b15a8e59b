"""Sees every operator: checks where its operands are, counts it, and places its results."""

import functools

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.emulator import counts, nccl
from tests.support.emulator.kernels import CUDA_KERNELS
from tests.support.emulator.placement import DeviceFault, mark_of, on_device, state, storage_of, tensors_in

# The host needs a value, or the size of the result.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_BOOKKEEPING = {
    *("set_", "resize_", "_has_compatible_shallow_copy_type", "_unsafe_view", "_local_scalar_dense"),
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("squeeze_", "unsqueeze_", "transpose_", "t_", "detach_", "as_strided_"),
}


class Operators(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if func.is_view:
                return func(*args, **(kwargs or {}))
            return (nccl.run if func.namespace == "c10d" else _run)(func, args, kwargs or {})


def _run(func, args, kwargs):
    name, operands = func._opname, tensors_in((args, kwargs))
    if name == "copy_" and on_device(args[0]) != on_device(args[1]):
        return _copy_across(func, args, kwargs)
    launches, there = name not in _BOOKKEEPING, any(map(on_device, operands))
    if there and (launches or name == "_local_scalar_dense"):
        _check_operands(func, args, kwargs, operands)
    elif launches or name == "_local_scalar_dense":
        for operand in operands:
            counts.require_arrived(operand)
    # In backward, a zero without dimensions stands for a Python scalar, which was on the host.
    if state.target is not None and not (state.only_factories and (operands or name == "zeros" and not args[0])):
        there = state.target
    if not there:
        return func(*args, **kwargs)
    kernel = CUDA_KERNELS.get(func, func)
    if state.graph is not None and launches:
        result = state.graph.record(kernel, args, kwargs, written_by(func, args, kwargs))
    else:
        result = kernel(*args, **kwargs)
        if launches and not (isinstance(result, Tensor) and not result.numel()):
            counts.count("launches", name)
    return place_new(result, operands)


def place_new(result, operands):
    given = {id(storage_of(operand)) for operand in operands}
    for tensor in tensors_in(result):
        if id(storage := storage_of(tensor)) not in given:
            storage.on_device = True
            if state.graph is not None:
                storage.graph = state.graph.identity
    return result


@functools.cache
def _written_arguments(func):
    arguments = enumerate(func._schema.arguments)
    return [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write]


def written_by(func, args, kwargs):
    return tensors_in(
        [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(func)]
    )


def _check_operands(func, args, kwargs, operands):
    name = func._opname
    if name in _INDEXING:
        return _check_indexing(name, *args)
    # A scalar on the host is passed by value; anything else would be a host pointer.
    if any(each.dim() and not on_device(each) for each in operands) or not all(
        map(on_device, written_by(func, args, kwargs))
    ):
        raise DeviceFault(f"{func} got tensors on both the host and the device.")
    if name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None):
        counts.sync(name)


def _check_indexing(name, tensor, indices, values=None, *_):
    indices = [index for index in indices if isinstance(index, Tensor)]
    if not on_device(tensor):
        raise DeviceFault(f"{name} got indices or values on the device for a tensor on the host.")
    if values is not None and values.dim() and not on_device(values):
        raise DeviceFault(f"{name} got values on the host for a tensor on the device.")
    masked = any(index.dtype == torch.bool for index in indices)
    host_scalar = values is not None and not on_device(values)
    if not all(map(on_device, indices)):
        counts.sync("indices on the host")
    elif masked != host_scalar:
        # A mask needs its count, and a scalar a copy. Only both together become a masked fill.
        counts.sync("a mask as index" if masked else "a scalar written by index")


def _copy_across(func, args, kwargs):
    target, source = args[:2]
    non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
    if state.graph is not None:
        raise DeviceFault("A copy between the host and the device was captured in a graph.")
    if not non_blocking or not (on_device(target) or mark_of(target, "pinned")):
        counts.sync("a blocking copy to the " + ("device" if on_device(target) else "host"))
    elif not on_device(target):
        counts.note_copy_in_flight(target)
    counts.count("launches", "copy to the " + ("device" if on_device(target) else "host"))
    return func(target, source)
