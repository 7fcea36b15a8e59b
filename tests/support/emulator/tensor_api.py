"""The part of torch's Python API that names a device: attributes, `device=` arguments and moves."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.emulator import counts
from tests.support.emulator.placement import (
    HOST,
    DeviceFault,
    card,
    mark,
    mark_of,
    names_card,
    on_device,
    placing,
    state,
    tensors_in,
    unobserved,
)

_HANDLERS = {}


def _handles(*names):
    def register(handler):
        _HANDLERS.update(dict.fromkeys(names, handler))
        return handler

    return register


class TensorApi(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return _HANDLERS.get(getattr(func, "__name__", None), _call)(func, args, kwargs or {})


def _call(func, args, kwargs):
    if not kwargs:
        return func(*args)
    kwargs = dict(kwargs)
    pinned, device = kwargs.pop("pin_memory", False), kwargs.get("device")
    if device is None or str(device) == "meta":
        result = func(*args, **kwargs)
    else:
        with placing(names_card(device)):
            result = func(*args, **kwargs | {"device": HOST})
    return _pinned(result) if pinned else result


def _pinned(tensor):
    if on_device(tensor):
        raise DeviceFault("Only host memory can be pinned.")
    return mark(tensor, "pinned")


@_handles("_parse_to", "device")
def _unchanged(func, args, kwargs):
    return func(*args, **kwargs)


@_handles("__get__")
def _attribute(func, args, kwargs):
    name = getattr(func.__self__, "__name__", None)
    if name in ("device", "is_cuda", "is_cpu") and on_device(args[0]):
        return card() if name == "device" else name == "is_cuda"
    return func(*args, **kwargs)


@_handles("get_device")
def _device_index(func, args, kwargs):
    return card().index if on_device(args[0]) else -1


@_handles("type")
def _type_name(func, args, kwargs):
    result = func(*args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) and on_device(args[0]) else result


@_handles("numpy", "__array__")
def _as_array(func, args, kwargs):
    if kwargs.get("force"):
        return _moved(args[0].detach(), False).numpy()
    if on_device(args[0]):
        raise DeviceFault("numpy cannot read a tensor on the device.")
    return func(*args, **kwargs)


@_handles("tolist")
def _as_list(func, args, kwargs):
    if on_device(args[0]):
        counts.sync("tolist")
    counts.require_arrived(args[0])
    return func(*args, **kwargs)


@_handles("pin_memory")
def _pin(func, args, kwargs):
    return args[0] if mark_of(args[0], "pinned") else _pinned(args[0].clone())


@_handles("is_pinned")
def _is_pinned(func, args, kwargs):
    return bool(mark_of(args[0], "pinned"))


@_handles("cuda", "cpu")
def _move_by_name(func, args, kwargs):
    return _moved(args[0], func.__name__ == "cuda", non_blocking=kwargs.get("non_blocking", False))


@_handles("to")
def _move(func, args, kwargs):
    tensor, *rest = args
    options, switches = dict(kwargs), iter(("non_blocking", "copy"))
    for item in rest:
        if isinstance(item, Tensor):
            options |= {"device": card() if on_device(item) else HOST, "dtype": item.dtype}
        elif item is not None:
            kind = "dtype" if isinstance(item, torch.dtype) else next(switches) if type(item) is bool else "device"
            options[kind] = item
    device = options.pop("device", None)
    if device is None or str(device) == "meta":
        return func(*args, **kwargs)
    return _moved(tensor, names_card(device), **options)


def _moved(tensor, to_device, dtype=None, non_blocking=False, **options):
    if to_device == on_device(tensor):
        return tensor.to(dtype or tensor.dtype, **options)
    return _Transfer.apply(tensor, to_device, dtype, non_blocking)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_device, dtype, non_blocking):
        ctx.to_device, ctx.dtype = to_device, tensor.dtype
        with placing(to_device):
            target = torch.empty_like(tensor, dtype=dtype)
        if non_blocking and not to_device:
            mark(target, "pinned")
        return target.copy_(tensor, non_blocking=non_blocking)

    @staticmethod
    def backward(ctx, grad):
        return _moved(grad, not ctx.to_device, ctx.dtype), None, None, None


@_handles("tensor", "as_tensor", "asarray", "new_tensor")
def _from_data(func, args, kwargs):
    """torch builds the tensor on the host, and then copies it and waits."""
    kwargs = dict(kwargs)
    device, pinned = kwargs.pop("device", None), kwargs.pop("pin_memory", False)
    data = args[-1] if args else kwargs["data"]
    if isinstance(data, Tensor) or str(device) == "meta":
        result = func(*args, **kwargs)
        return result if device is None else _move(Tensor.to, (result, device), {})
    for scalar in tensors_in(data):
        if on_device(scalar):
            counts.sync("a tensor built from the device's scalars")
    with unobserved():
        result = func(*args, **kwargs)
    if names_card(device) or (device is None and func.__name__ == "new_tensor" and on_device(args[0])):
        return _moved(result.detach(), True).requires_grad_(result.requires_grad)
    return _pinned(result) if pinned else result


@_handles("one_hot")
def _one_hot(func, args, kwargs):
    """It makes its zeros in C++, beside its input."""
    with placing(on_device(args[0])):
        return func(*args, **kwargs)


@_handles("__getitem__", "__setitem__")
def _index(func, args, kwargs):
    """Lists and arrays become tensors in C++, which must take them for the host's."""
    indices = args[1] if isinstance(args[1], tuple) else (args[1],)
    if state.target is None or not any(isinstance(index, list | np.ndarray) for index in indices):
        return func(*args, **kwargs)
    with placing(None):
        return func(*args, **kwargs)
