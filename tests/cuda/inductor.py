"""Takes the compiled functions through Inductor and Triton to binaries for an H100, without a card.

Run as a script, it prints for each its number of kernels and the bytes that it allocates.
"""

import ast
import contextlib
import json
import math
import re
from types import SimpleNamespace
from unittest import mock

import sympy
import torch
from torch._subclasses import FakeTensorMode

from swift_megatron.ops import attention_function, divergence, grouped_matmul, logprobs, pointwise, prefix_attention
from swift_megatron.utils import compiled

TOKENS, VOCABULARY = 880, 151_936
_KERNEL_IMPORTS = """import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2_048,
    max_threads_per_block=1_024,
    warp_size=32,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=227 << 10,
)


def calls():
    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="cuda")

    def full(*shape):
        return torch.empty(shape, device="cuda")

    logits, ids = half(TOKENS, VOCABULARY), torch.empty(TOKENS, dtype=torch.int64, device="cuda")
    ends = torch.empty(16, dtype=torch.int32, device="cuda")
    compared = logits, half(TOKENS, VOCABULARY), full(3, 4, TOKENS), 30.0, None, 0.9, 0.5
    top_k = torch.empty(TOKENS, 20, dtype=torch.int64, device="cuda")
    present = torch.empty(TOKENS, 20, dtype=torch.bool, device="cuda")
    return [
        (divergence._block_terms, *compared),
        (divergence._block_loss_gradient, *compared, full(TOKENS), full(TOKENS), ids, full(TOKENS)),
        (divergence._picked_logits, half(TOKENS, 1536), half(VOCABULARY, 1536), top_k, present),
        (divergence._picked_input_gradient, full(TOKENS, 20), half(VOCABULARY, 1536), top_k),
        (divergence._top_k_loss, full(TOKENS, 20), full(TOKENS, 20), present, 30.0, 0.9, 0.5),
        (logprobs.block_statistics, logits, ids, 0.9, 30.0, True),
        (logprobs.block_gradient, logits, ids, 0.9, 30.0, full(3, TOKENS), full(TOKENS), full(TOKENS)),
        (pointwise._norm_forward, half(4096, 1, 1536), half(1536), 1e-6),
        (pointwise._norm_backward, half(4096, 1, 1536), half(4096, 1, 1536), half(1536), full(4096, 1, 1)),
        (pointwise._gate_forward, half(4096, 1, 8192), False),
        (pointwise._gate_backward, half(4096, 1, 4096), half(4096, 1, 8192), True),
        (pointwise._turn, half(4096, 2, 6, 128), full(2, 4096, 1, 1, 128), 1),
        (prefix_attention._merge, half(4096, 12, 128), full(4096, 12), ids, half(TOKENS, 12, 128), full(TOKENS, 12)),
        (attention_function._merge_sinks, half(4096, 12, 128), full(12, 4096).t(), half(12)),
        (attention_function._sink_gradient, half(4096, 12, 128), half(4096, 12, 128), full(4096, 12), half(12)),
        (grouped_matmul._add_for_busy_experts, full(16, 1536, 2048), half(16, 1536, 2048), ends),
    ]


def generated_code(function, arguments):
    """With dynamic shapes, as the product compiles it. Also returns the value that each symbol has in this call."""
    from torch._inductor.graph import GraphLowering

    results = []

    def stop_before_loading(graph):
        shapes = graph.sizevars.shape_env
        values = getattr(shapes, "backed_var_to_val", None) or shapes.var_to_val
        results.append((graph.codegen()[0].value, values))
        raise RuntimeError("There is no card to load it on.")

    try:
        with mock.patch.object(GraphLowering, "compile_to_module", stop_before_loading):
            compiled.compile_anew(function.__wrapped__)(*arguments)
    except Exception:
        if not results:
            raise
    return results[0]


def binaries_for_sm_90(code):
    import triton
    from torch._inductor.codecache import PyCodeCache
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    pattern = r"triton_meta=\{'signature': (\{.*?\}).*?(@triton.jit\ndef (\w+).*?\n)(?=\S)"
    for signature, source, name in re.findall(pattern, code, re.S):
        kernel = getattr(PyCodeCache.load(_KERNEL_IMPORTS + source), name)
        blocks = {
            each.name: 1 if each.name in ("XBLOCK", "NUM_STAGES") else 32 for each in kernel.params if each.is_constexpr
        }
        source = ASTSource(kernel, ast.literal_eval(signature), blocks)
        yield triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]


def allocated_bytes(code, symbols):
    total = 0
    for shape, dtype in re.findall(r"empty_strided_cuda\((\(.*?\)), \(.*torch\.(\w+)\)", code):
        sizes = sympy.sympify(shape, locals={str(symbol): value for symbol, value in symbols.items()})
        total += int(math.prod(sizes)) * getattr(torch, dtype).itemsize
    return total


@contextlib.contextmanager
def a_card_to_compile_for():
    from torch._dynamo.device_interface import CudaInterface
    from torch.utils import _triton

    answers = {"get_device_properties": H100, "get_device_capability": (9, 0), "current_device": 0, "device_count": 1}
    with contextlib.ExitStack() as stack:
        for owner, name, answer in (
            *((torch.cuda, name, answer) for name, answer in answers.items()),
            (CudaInterface.Worker, "get_device_properties", H100),
            (CudaInterface.Worker, "current_device", 0),
            (CudaInterface, "is_available", True),
            (CudaInterface, "is_bf16_supported", True),
            (CudaInterface, "is_dtype_supported", True),
            (CudaInterface, "get_device_properties", H100),
            (CudaInterface, "get_compute_capability", 90),
            (_triton, "triton_hash_with_backend", "sm_90"),
        ):
            stack.enter_context(mock.patch.object(owner, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch("torch._inductor.scheduler.has_triton", lambda: True, create=True))
        stack.enter_context(
            torch._inductor.config.patch(
                force_disable_caches=True, compile_threads=1, pattern_matcher=False, use_joint_graph_passes=False
            )
        )
        yield


def print_report(make_calls):
    report = {}
    with FakeTensorMode(allow_non_fake_inputs=True):
        cases = make_calls()
    with a_card_to_compile_for(), torch.no_grad():
        for function, *arguments in cases:
            code, symbols = generated_code(function, arguments)
            # A kernel for the host would need a C++ compiler too.
            assert "cpp_pybinding" not in code
            report[function.__name__] = len(list(binaries_for_sm_90(code))), allocated_bytes(code, symbols)
    print(json.dumps(report))


if __name__ == "__main__":
    print_report(calls)
