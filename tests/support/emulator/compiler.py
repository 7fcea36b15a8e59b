"""`torch.compile` and Triton: a compiled function is one launch, and a Triton kernel runs in Triton's interpreter."""

import contextlib
import functools
import importlib.util

import torch

from swift_megatron.utils import compiled
from tests.support.emulator import counts
from tests.support.emulator.dispatch import place_new
from tests.support.emulator.placement import DeviceFault, on_device, state, tensors_in, unobserved

_real_compile = torch.compile
_backends = []


@contextlib.contextmanager
def tracing(backend="eager"):
    """Send compiled functions through the real Dynamo, so that guards and recompiles are those of a card."""
    _backends.append(backend)
    try:
        yield
    finally:
        _backends.pop()


def _launch(name, kernel, args, kwargs):
    operands = tensors_in((args, kwargs))
    if any(each.dim() and not on_device(each) for each in operands):
        raise DeviceFault(f"The kernel {name} got a tensor on the host.")
    with unobserved():
        if state.graph is None:
            counts.count("launches", name)
            return place_new(kernel(*args, **kwargs), operands)
        return place_new(state.graph.record(kernel, args, kwargs, operands), operands)


def emulated_compile(function=None, **options):
    if function is None:
        return functools.partial(emulated_compile, **options)
    traced = functools.cache(lambda backend: _real_compile(function, **options | {"backend": backend}))

    @functools.wraps(function)
    def run(*args, **kwargs):
        if torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        if differentiated or not any(map(on_device, operands)):
            return function(*args, **kwargs)
        if not _backends:
            # Its operators are checked like any others, but count as one.
            with counts.fused(function.__name__):
                return function(*args, **kwargs)
        return _launch(function.__name__, traced(_backends[-1]), args, kwargs)

    run._torchdynamo_orig_callable = function
    return run


def install():
    torch.compile = emulated_compile
    # Nothing is really built, so the machine needs no Triton or C compiler.
    compiled.missing_toolchain = lambda: None
    if importlib.util.find_spec("triton"):
        _interpret_triton()


def _interpret_triton():
    """`TRITON_INTERPRET` was set before any kernel was defined."""
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        return _launch(kernel.fn.__name__, functools.partial(run, kernel), args, kwargs)

    InterpretedFunction.run = launch
