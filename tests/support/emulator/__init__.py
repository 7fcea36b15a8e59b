"""An H100 for machines without one: the product's CUDA branch runs unchanged, with the CPU's arithmetic.

Every tensor really lives on the host, and its storage remembers whether it is "on the device". What a card would refuse
raises `DeviceFault`, and what would cost it time is counted. The emulator cannot see races between streams, NCCL's
deadlocks, CUDA's generator, memory use, the real kernels, Transformer Engine, FP8 or vLLM.

`run_ranks(..., cuda=True)` installs it in each rank when the machine has too few cards.
"""

import threading

import torch

from tests.support.emulator import compiler, nccl, runtime
from tests.support.emulator.compiler import tracing
from tests.support.emulator.counts import Counts, counting
from tests.support.emulator.dispatch import Operators
from tests.support.emulator.placement import DeviceFault, on_device, placing, tensors_in
from tests.support.emulator.tensor_api import TensorApi

__all__ = ["Counts", "DeviceFault", "counting", "install", "is_installed", "tracing"]


def is_installed():
    return torch.compile is compiler.emulated_compile


def install():
    """For the rest of this process. Call it before the process group starts."""
    runtime.install()
    nccl.install()
    compiler.install()
    _follow_backward()
    _follow_threads()
    TensorApi().__enter__()
    Operators().__enter__()


def _follow_backward():
    run_backward = torch.autograd._engine_run_backward

    def on_the_outputs_device(outputs, *args, **kwargs):
        # The engine makes zeros for absent gradients in C++, where every device is the CPU.
        with TensorApi(), placing(any(map(on_device, tensors_in(outputs))), only_factories=True):
            return run_backward(outputs, *args, **kwargs)

    torch.autograd._engine_run_backward = on_the_outputs_device


def _follow_threads():
    run = threading.Thread.run

    def within_modes(thread):
        with TensorApi(), Operators():
            run(thread)

    threading.Thread.run = within_modes
