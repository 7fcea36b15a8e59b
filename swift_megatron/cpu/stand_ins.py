"""What Megatron-Core sees in place of torch's CUDA API, which it calls whatever the device."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swift_megatron.cpu.matmul import matmul


def cuda_tensor_methods(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """All versions: model and optimizer code calls `tensor.cuda()` and compares `tensor.type()` with CUDA's names.

    Methods cannot be swapped for one module, so on a CPU this context handles them around those calls alone.
    """
    return _CudaMethodsOnCpu() if device.type == "cpu" else contextlib.nullcontext()


class _CudaMethodsOnCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cuda:
            return args[0]
        result = func(*args, **(kwargs or {}))
        if func is Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


class _StandIn(ModuleType):
    """A module with some names replaced."""

    def __init__(self, real: ModuleType, **replaced: Any) -> None:
        super().__init__(real.__name__)
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Finished:
    """A stream or an event on a device where all work is already done."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.wait = self.wait_stream = self.wait_event = self.record = self.synchronize = lambda *args, **kwargs: None
        self.record_event = _Finished


def _on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def create(*args: Any, **kwargs: Any) -> Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return create


def _all_to_all_single(*args: Any, **kwargs: Any) -> Any:
    """All versions: the MoE dispatcher passes split sizes as arrays or tensors, and Gloo wants lists."""
    for name in ("output_split_sizes", "input_split_sizes"):
        if hasattr(kwargs.get(name), "tolist"):
            kwargs[name] = kwargs[name].tolist()
    return dist.all_to_all_single(*args, **kwargs)


def _all_gather(outputs: list[Tensor], own: Tensor, group: dist.ProcessGroup, **options: Any) -> Any:
    """All versions: under ETP the MoE dispatcher gathers unequal numbers of tokens, and Gloo wants equal ones."""
    if all(output.shape == own.shape for output in outputs):
        return dist.all_gather(outputs, own, group=group, **options)
    outputs[group.rank()].copy_(own)
    for rank, output in enumerate(outputs):
        dist.broadcast(output, group=group, group_src=rank)


# All versions: Megatron names CUDA devices, streams and events outright. Its modules see this as `torch`.
CPU_TORCH = _StandIn(
    torch,
    cuda=_StandIn(
        torch.cuda,
        current_device=lambda: "cpu",
        current_stream=_Finished,
        default_stream=_Finished,
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        get_rng_state=lambda *args: torch.get_rng_state(),
        set_rng_state=lambda state, *args: torch.set_rng_state(state),
        stream=contextlib.nullcontext,
        synchronize=lambda *args: None,
        Event=_Finished,
        Stream=_Finished,
    ),
    matmul=matmul,
    distributed=_StandIn(dist, all_gather=_all_gather, all_to_all_single=_all_to_all_single),
    **{name: _on_cpu(getattr(torch, name)) for name in ("arange", "empty", "full", "ones", "tensor", "zeros")},
)
