"""Every change that this package makes to Megatron-Core, each with its reason and versions.

Nothing happens on import. `adapt_megatron` changes names inside Megatron's own modules only, never `torch`.
"""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swift_megatron.cpu.matmul import input_gradient, matmul, strided_linear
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
    _define_missing_router_gemm()
    _drop_advice_to_developers()
    _accumulate_weight_gradients()
    if device_type == "cuda":
        _spare_triton_without_a_compiler()
    else:
        for module in modules:
            _forget_cuda_libraries(module)
            if vars(module).get("torch") is torch:
                vars(module)["torch"] = _CPU_TORCH
        _choose_torch_optimizers()
        _restore_rng_on_cpu()
        _choose_products_in_backward()
        _share_groups_of_the_same_ranks()
        _skip_exchanges_with_oneself()
        _shorten_eager_swiglu()
        _shorten_inference()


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


def _forget_cuda_libraries(module: ModuleType) -> None:
    """All versions: Megatron takes Transformer Engine's and Apex's kernels if they import, whatever the device."""
    names = vars(module)
    names.update({name: False for name in ("HAVE_TE", "HAVE_APEX", "HAVE_APEX_OR_TE") if name in names})
    names.update({name: None for name in ("te_general_gemm", "get_cpu_offload_context") if name in names})


def _choose_torch_optimizers() -> None:
    """All versions: likewise it builds their optimizers before `Learner` replaces them, and copies by their kernel."""
    from megatron.core import optimizer, utils

    vars(optimizer).update(Adam=torch.optim.AdamW, SGD=torch.optim.SGD, USING_PYTORCH_OPTIMIZER=True)
    optimizer.distrib_optimizer.Adam = torch.optim.Adam
    vars(optimizer.optimizer).update(
        multi_tensor_applier=utils.local_multi_tensor_applier, multi_tensor_scale_impl=utils.local_multi_tensor_scale
    )


def _restore_rng_on_cpu() -> None:
    """All versions: recompute and the RNG tracker save and restore the CUDA generator; use the CPU's."""
    from megatron.core.tensor_parallel import random

    random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    # Megatron warns when the CPU's generator moves inside a fork, which here is the point.
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state changed" not in record.getMessage())


def _accumulate_weight_gradients() -> None:
    """All versions: adding a weight's gradient straight into its buffer needs Apex, though torch can do it."""
    from megatron.core.tensor_parallel import layers

    def accumulate(inputs: Tensor, grad_output: Tensor, main_grad: Tensor) -> None:
        add_weight_gradient(main_grad, grad_output, inputs)

    layers.F = _StandIn(F, embedding=embedding)
    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate
    )


def _choose_products_in_backward() -> None:
    """All versions: a linear layer's backward multiplies by a tensor's method, which no module name can replace."""
    from megatron.core.tensor_parallel import layers

    class Products(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            # An unfused weight's gradient comes here too, and is the same product with other operands.
            return (input_gradient if func is Tensor.matmul else func)(*args, **(kwargs or {}))

    def within_mode(backward: Callable[..., Any]) -> Any:
        def run(*args: Any) -> Any:
            with Products():
                return backward(*args)

        return staticmethod(run)

    for owner in (layers.LinearWithFrozenWeight, layers.LinearWithGradAccumulationAndAsyncCommunication):
        owner.backward = within_mode(owner.backward)


def _share_groups_of_the_same_ranks() -> None:
    """All versions: Megatron makes some twenty groups a rank, and each Gloo group polls from a thread of its own.

    Most have the same members. Those issue their collectives in one order, so one group can serve them all.
    """
    from megatron.core import parallel_state

    create, destroy, groups = parallel_state.create_group, parallel_state.destroy_model_parallel, {}

    def shared(ranks: list[int], timeout: Any = None, **options: Any) -> Any:
        key = dist.group.WORLD, tuple(ranks), timeout
        if key not in groups:
            groups[key] = create(ranks, timeout=timeout, **options)
        return groups[key]

    def forget() -> None:
        # 0.21 destroys the groups themselves, so the next run in this process needs new ones.
        groups.clear()
        destroy()

    parallel_state.create_group, parallel_state.destroy_model_parallel = shared, forget


def _skip_exchanges_with_oneself() -> None:
    """All versions: with one DP rank a shard is its whole buffer, which Gloo would copy twice in every step."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    def among_several(collective: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, group, **kwargs: collective(*args, group=group, **kwargs) if group.size() > 1 else None

    buffers.dist_all_gather_func = among_several(buffers.dist_all_gather_func)
    buffers.dist_reduce_scatter_func = among_several(buffers.dist_reduce_scatter_func)


def _shorten_eager_swiglu() -> None:
    """All versions: SwiGLU's backward is written for a compiler, and makes ten passes over memory without one."""
    from megatron.core.fusions import fused_bias_swiglu

    def forward(inputs: Tensor) -> Tensor:
        gate, up = inputs.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def backward(grad: Tensor, inputs: Tensor) -> Tensor:
        gate, up = inputs.chunk(2, dim=-1)
        result = torch.empty_like(inputs)
        grad_gate, grad_up = result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward(torch.mul(grad, up, out=grad_gate), gate, grad_input=grad_gate)
        torch.ops.aten.silu(gate, out=grad_up).mul_(grad)
        return result

    fused_bias_swiglu.swiglu, fused_bias_swiglu.swiglu_back = forward, backward


def _shorten_inference() -> None:
    """All versions: a decoded token spends as long in wrappers for autograd and unused features as in products.

    A GPU replays a graph instead. Modules are still called, so that LoRA's and the DDP's hooks run.
    """
    from megatron.core.fusions import fused_bias_swiglu
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer.mlp import MLP
    from megatron.core.transformer.transformer_layer import TransformerLayer

    def product(self: Any, inputs: Tensor) -> tuple[Tensor, None]:
        return strided_linear(inputs, self.weight), None

    def swiglu(self: Any, hidden: Tensor, **_: Any) -> Any:
        return self.linear_fc2(fused_bias_swiglu.swiglu(self.linear_fc1(hidden)[0]))

    def layer(self: Any, hidden_states: Tensor, **inputs: Any) -> tuple[Tensor, None]:
        hidden = hidden_states + self.self_attention(self.input_layernorm(hidden_states), **inputs)[0]
        return hidden + self.mlp(self.pre_mlp_layernorm(hidden))[0], None

    def shorten(owner: Any, short: Callable[..., Any], suits: Callable[[Any], bool]) -> None:
        full = owner.forward

        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            plain = not (self.training or torch.is_grad_enabled() or self.config.num_moe_experts) and suits(self)
            return (short if plain else full)(self, *args, **kwargs)

        owner.forward = forward

    for owner in (ColumnParallelLinear, RowParallelLinear):
        shorten(owner, product, lambda self: self.config.tensor_model_parallel_size == 1 and self.bias is None)
    shorten(MLP, swiglu, lambda self: True)
    shorten(TransformerLayer, layer, lambda self: True)


def cuda_tensor_methods(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """All versions: model and optimizer code calls `tensor.cuda()` and compares `tensor.type()` with CUDA's names.

    Methods cannot be swapped for one module, so on a CPU this context answers them around those calls alone.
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
        self.wait = self.wait_stream = self.wait_event = self.record = self.synchronize = _do_nothing

    def record_event(self, *args: Any) -> "_Finished":
        return self


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


@contextlib.contextmanager
def _no_context(*args: Any, **kwargs: Any) -> Iterator[None]:
    yield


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
_CPU_TORCH = _StandIn(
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
        stream=_no_context,
        synchronize=_do_nothing,
        Event=_Finished,
        Stream=_Finished,
    ),
    matmul=matmul,
    distributed=_StandIn(dist, all_gather=_all_gather, all_to_all_single=_all_to_all_single),
    **{name: _on_cpu(getattr(torch, name)) for name in ("arange", "empty", "full", "ones", "tensor", "zeros")},
)
