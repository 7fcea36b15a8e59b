"""Patches to Megatron-Core's modules, each with its reason and versions. Those that only a CPU needs are in `cpu/`.

Nothing happens on import. `adapt_megatron` changes names inside Megatron's own modules only, never `torch`.
"""

import functools
import importlib
import logging
import sys
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.cpu.megatron_patches import adapt_to_cpu
from swift_megatron.parallel.collectives import all_gather_single, reduce_scatter_single
from swift_megatron.parallel.main_grad import add_weight_gradient, embedding
from swift_megatron.parallel.pipeline_shapes import planned_shapes
from swift_megatron.utils import compiled

# Megatron imports these late or not at all; they must be loaded to be adapted.
_MODULES = (
    "megatron.core.dist_checkpointing.strategies.torch",
    "megatron.core.distributed",
    "megatron.core.models.gpt.gpt_layer_specs",
    "megatron.core.models.gpt.gpt_model",
    "megatron.core.optimizer",
    "megatron.core.pipeline_parallel.schedules",
)


@functools.cache
def adapt_megatron(device_type: str) -> None:
    for name in _MODULES:
        importlib.import_module(name)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("megatron.") and module]
    for module in modules:
        _compile_as_we_do(module, device_type)
        _use_current_collectives(module)
    _plan_shape_exchange()
    _send_zeros_for_no_gradient()
    _define_missing_router_gemm()
    _drop_advice_to_developers()
    _accumulate_weight_gradients()
    if device_type == "cuda":
        _spare_triton_without_a_compiler()
    else:
        adapt_to_cpu(modules)


def _plan_shape_exchange() -> None:
    """All versions: stages send each other every shape, and the host waits for it, though the plan knows them all.

    Where there is no plan: with two interleaved stages the previous and next rank are one peer, and Megatron's shapes
    cross. Messages between two ranks match in order, so both must post the forward direction first.
    """
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    def exchange(
        self: Any, send_next: Tensor | None, send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> Any:
        if plan := planned_shapes.get():
            return plan.exchange(send_next, recv_prev, recv_next)
        device = "cpu" if dist.get_backend(self.pp_group) == "gloo" else "cuda"
        from_prev, from_next = (torch.zeros(3, dtype=torch.int64, device=device) for _ in range(2))
        operations = []
        for sent, target, wanted, buffer, source in (
            (send_next, self.next_rank, recv_prev, from_prev, self.prev_rank),
            (send_prev, self.prev_rank, recv_next, from_next, self.next_rank),
        ):
            if sent is not None:
                operations.append(
                    dist.P2POp(dist.isend, torch.tensor(sent.shape, device=device), target, self.pp_group)
                )
            if wanted:
                operations.append(dist.P2POp(dist.irecv, buffer, source, self.pp_group))
        for request in dist.batch_isend_irecv(operations) if operations else ():
            request.wait()
        return from_prev.tolist(), from_next.tolist()

    P2PCommunicator._communicate_shapes = exchange


def _send_zeros_for_no_gradient() -> None:
    """All versions: a stage waits for a gradient even if it is frozen, and the next stage has computed none for it."""
    from megatron.core.pipeline_parallel import schedules

    backward_step = schedules.backward_step

    def filled(received: Any, gradient: Any) -> Any:
        if isinstance(received, list):
            return list(map(filled, received, gradient))
        return torch.zeros_like(received) if gradient is None and isinstance(received, Tensor) else gradient

    schedules.backward_step = lambda received, *rest, **named: filled(received, backward_step(received, *rest, **named))


def _define_missing_router_gemm() -> None:
    """0.16: the router reads `te_general_gemm`, which is defined only when Transformer Engine imports."""
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)


def _drop_advice_to_developers() -> None:
    """0.21: every model and optimizer logs a warning about Megatron's own API, on which no user can act."""
    advice = ("GPTModel IS DEPRECATED", "DistributedDataParallel: full_param_layout")
    for name in ("models.gpt.gpt_model", "distributed.distributed_data_parallel"):
        logging.getLogger(f"megatron.core.{name}").addFilter(lambda record: not record.getMessage().startswith(advice))


def _compile_as_we_do(module: ModuleType, device_type: str) -> None:
    """All versions: Megatron's `torch.compile` fails without a compiler, and can pass Dynamo's limit of recompiles."""
    classes = [item for item in vars(module).values() if type(item) is not ModuleType and isinstance(item, type)]
    for owner in (module, *(item for item in classes if item.__module__ == module.__name__)):
        for name, item in list(vars(owner).items()):
            if type(item) is FunctionType and hasattr(item, "_torchdynamo_orig_callable"):
                plain = vars(item)["_torchdynamo_orig_callable"]
                setattr(owner, name, compiled.compiled_on_cuda(plain) if device_type == "cuda" else plain)


def _spare_triton_without_a_compiler() -> None:
    """0.21: SwiGLU is a Triton kernel wherever Triton imports."""
    from megatron.core.fusions import fused_bias_swiglu

    if compiled.missing_toolchain():
        fused_bias_swiglu.HAVE_TRITON = False


def _use_current_collectives(module: ModuleType) -> None:
    """All versions: Megatron calls two collectives by names for which torch 2.13 and later print a warning."""
    for name, current in (
        ("dist_all_gather_func", all_gather_single),
        ("dist_reduce_scatter_func", reduce_scatter_single),
    ):
        if name in vars(module):
            vars(module)[name] = current


def _accumulate_weight_gradients() -> None:
    """All versions: adding a weight's gradient straight into its buffer needs Apex, though torch can do it."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
        add_weight_gradient(main_grad, grad_output, inputs)

    layers.F = SimpleNamespace(**vars(F) | {"embedding": embedding})
    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )
