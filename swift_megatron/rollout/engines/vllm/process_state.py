"""The process-wide settings that vLLM changes for itself, kept apart from the trainer's."""

import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch._dynamo


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


class VllmProcessState:
    """vLLM's own side of each setting, which is in force only while its code runs.

    Undoing its changes once would not do: the engine keeps the stream that it started on, its compiled model is
    guarded on the thread count, and a later call may import modules that change more.
    """

    def __init__(self, *, cuda: bool) -> None:
        self._settings = _TORCH_SETTINGS + (_CUDA_SETTINGS if cuda else [])
        self._values: dict[_Setting, Any] = {}
        # vLLM makes a stream of its own only if none was set since its import, and cannot capture on the default one.
        self._stream = torch.cuda.Stream() if cuda else None

    @contextmanager
    def active(self, *, beside_episodes: bool = False) -> Iterator[None]:
        """Tools run on other threads `beside_episodes`, so the settings that they use too then stay the trainer's."""
        settings = self._settings if beside_episodes else _PYTHON_SETTINGS + self._settings
        trainers = {setting: setting.read() for setting in settings}
        trainers_stream = _switch_stream(self._stream)
        try:
            for setting in settings:
                setting.write(self._values.get(setting, trainers[setting]))
            yield
        finally:
            self._stream = _switch_stream(trainers_stream)
            self._values |= {setting: setting.read() for setting in settings}
            for setting in settings:
                setting.write(trainers[setting])


def _switch_stream(stream: torch.cuda.Stream | None) -> torch.cuda.Stream | None:
    """Go on in `stream` after all that the current one has queued. Returns the one that was current."""
    if stream is None:
        return None
    previous = torch.cuda.current_stream()
    stream.wait_stream(previous)
    # vLLM wraps this very function to track the current stream.
    torch.cuda.set_stream(stream)
    return previous


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})


def _option(read: Callable[[], Any], write: Callable[[Any], object]) -> _Setting:
    """Written only when it differs, since a write can restart a thread pool or reset related options."""
    return _Setting(read, lambda value: value == read() or write(value))


def _attribute(owner: Any, name: str) -> _Setting:
    return _option(partial(getattr, owner, name), partial(setattr, owner, name))


_PYTHON_SETTINGS = [
    # Starting an engine reseeds every generator, alike on all ranks.
    _Setting(random.getstate, random.setstate),
    _Setting(np.random.get_state, np.random.set_state),
    # It limits Inductor to one compile thread, and moves Inductor's and Triton's caches into its own.
    _Setting(os.environ.copy, _set_environment),
]
# Functions that vLLM or a device's backend may replace are looked up at each call.
_TORCH_SETTINGS = [
    _Setting(torch.get_rng_state, torch.set_rng_state),
    _option(torch.get_num_threads, lambda count: torch.set_num_threads(count)),
    _option(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _option(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp),
    _attribute(torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(torch._dynamo.config, "recompile_limit"),
]
_CUDA_SETTINGS = [_Setting(lambda: torch.cuda.get_rng_state(), lambda state: torch.cuda.set_rng_state(state))]
