"""Which memory a tensor is in. Marks sit on storages, so every view shares them."""

import contextlib
import os
import threading

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

HOST = torch.device("cpu")


class DeviceFault(RuntimeError):
    """What would fail on a card, or silently give a wrong result there."""


class _ThreadState(threading.local):
    # Whether the running call's new tensors are on the device; None leaves it to the operands.
    target = None
    only_factories = False
    # The graph that this thread is capturing.
    graph = None
    # Whether it is inside a compiled function.
    fused = False


state = _ThreadState()


def card():
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def names_card(device):
    return type(device) is int or str(device).startswith("cuda")


def tensors_in(value):
    """The dense tensors in nested lists, tuples and dicts. torch's pytree would double the emulator's time."""
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunction():
            return [value] if value.layout is torch.strided and torch._C._has_storage(value) else []
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, list | tuple):
        return [
            tensor for item in value if isinstance(item, Tensor | list | tuple | dict) for tensor in tensors_in(item)
        ]
    return []


def storage_of(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def mark_of(tensor, name):
    try:
        return getattr(storage_of(tensor), name, None)
    except (NotImplementedError, RuntimeError):  # Sparse tensors and wrappers have no storage.
        return None


def mark(value, name, to=True):
    for tensor in tensors_in(value):
        setattr(storage_of(tensor), name, to)
    return value


def on_device(tensor):
    return bool(mark_of(tensor, "on_device"))


@contextlib.contextmanager
def placing(target, only_factories=False):
    before = state.target, state.only_factories
    state.target, state.only_factories = target, only_factories
    try:
        yield
    finally:
        state.target, state.only_factories = before


@contextlib.contextmanager
def unobserved():
    """Plain torch on the CPU."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
