"""`torch.cuda`. The product, Megatron and the tests see a card; torch itself and the oracles still see none."""

import logging
import sys
from types import SimpleNamespace

import torch

from tests.support.emulator import counts, graphs
from tests.support.emulator.placement import DeviceFault, card, on_device, state

NAME, MEMORY, CAPABILITY = "NVIDIA H100 80GB HBM3", 80 << 30, (9, 0)
_CALLERS = ("swift_megatron", "megatron", "tests", "benchmarks")


class Event:
    """Work is done as soon as it is asked for, so only the host's waiting is left to count."""

    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    wait = record

    def query(self):
        return True

    def elapsed_time(self, end):
        return 0.0

    def synchronize(self):
        counts.sync(type(self).__name__.lower())


class Stream(Event):
    def wait_stream(self, other):
        pass

    wait_event = wait_stream

    def record_event(self, event=None):
        return event or Event()

    def __enter__(self):
        self._before = _streams.current
        _streams.current = self
        return self

    def __exit__(self, *error):
        _streams.current = self._before


class _Device:
    def __init__(self, device):
        pass

    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


_default_stream = Stream()
_streams = SimpleNamespace(current=_default_stream)


def _ignored(*args, **kwargs):
    pass


def _record_stream(tensor, stream):
    if not on_device(tensor):
        raise DeviceFault("record_stream needs a tensor on the device.")


def _set_rng_state(saved, *args, **kwargs):
    if state.graph is not None:
        raise DeviceFault("The generator was given another seed while a graph was being captured.")
    torch.set_rng_state(saved)


def _always(value):
    return lambda *args, **kwargs: value


_FUNCTIONS = {
    "is_available": _always(True),
    "is_initialized": _always(True),
    "device_count": _always(8),
    "current_device": lambda: card().index,
    "get_device_name": _always(NAME),
    "get_device_capability": _always(CAPABILITY),
    "get_device_properties": _always(
        SimpleNamespace(name=NAME, total_memory=MEMORY, major=CAPABILITY[0], minor=CAPABILITY[1])
    ),
    "mem_get_info": _always((MEMORY, MEMORY)),
    **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), _always(0)),
    **dict.fromkeys(("set_device", "empty_cache", "reset_peak_memory_stats"), _ignored),
    "device": _Device,
    "synchronize": lambda device=None: counts.sync("synchronize"),
    "current_stream": lambda device=None: _streams.current,
    "default_stream": _always(_default_stream),
    "set_stream": lambda stream: setattr(_streams, "current", stream),
    "stream": lambda stream: stream or _Device(None),
    "graph": graphs.capture,
    "graph_pool_handle": _always((0, 0)),
    "is_current_stream_capturing": lambda: state.graph is not None,
    # Dropout draws from the CPU's generator.
    "manual_seed": lambda seed: torch.default_generator.manual_seed(seed),
    "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
    "set_rng_state": _set_rng_state,
}


def _by_caller(real, emulated):
    def either(*args, **kwargs):
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        return (emulated if package in _CALLERS else real)(*args, **kwargs)

    return either


def install():
    from megatron.core.tensor_parallel import random

    for name, emulated in _FUNCTIONS.items():
        setattr(torch.cuda, name, _by_caller(getattr(torch.cuda, name), emulated))
    torch.cuda.Stream, torch.cuda.Event, torch.cuda.CUDAGraph = Stream, Event, graphs.Graph
    torch.Tensor.record_stream = _record_stream
    # These two reach past `torch.cuda`'s functions to its generators.
    random._get_cuda_rng_state = _FUNCTIONS["get_rng_state"]
    random._set_cuda_rng_state = _FUNCTIONS["set_rng_state"]
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())
