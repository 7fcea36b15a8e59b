"""Small functions that CUDA runs as one fused kernel, through `torch.compile`, and a CPU runs as they are."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Hashable
from pathlib import Path
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


@functools.cache
def missing_toolchain() -> str | None:
    """What Triton lacks to build the C launcher of each kernel, which it does at the kernel's first call."""
    if importlib.util.find_spec("triton") is None:
        return "the triton package"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"a C compiler ({' or '.join(compilers)})"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Python's C headers (python3-dev)"
    return None


def compiled_on_cuda(function: Kernel) -> Kernel:
    """Dynamo compiles one function at most 8 times and then runs it eagerly, so each kind of call gets its own copy."""

    @functools.cache
    def variant(signature: Hashable) -> Callable[..., Any]:
        return compile_anew(function)

    @functools.wraps(function)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        first = next((each for each in arguments if isinstance(each, Tensor)), None)
        if torch.compiler.is_compiling() or first is None or not first.is_cuda or missing_toolchain():
            return function(*arguments, **options)
        if not torch.is_grad_enabled():
            # Dynamo would tell parameters, views and results of a recorded pass apart.
            arguments = tuple(each.detach() if isinstance(each, Tensor) else each for each in arguments)
        signature = torch.is_grad_enabled(), *map(_specialised_on, (*arguments, *options.values()))
        return variant(signature)(*arguments, **options)

    return cast(Kernel, dispatch)


def _specialised_on(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        trivial_sizes = tuple(min(size, 2) for size in argument.shape)
        return argument.dtype, trivial_sizes, argument.is_contiguous(), argument.requires_grad
    return argument if isinstance(argument, bool | float) else type(argument)


def compile_anew(function: Any) -> Callable[..., Any]:
    """Dynamo keeps what it has compiled on the code object, so this compiles a copy."""
    copy = FunctionType(
        function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return torch.compile(copy, dynamic=True)
