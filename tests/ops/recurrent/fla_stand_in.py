"""flash-linear-attention 0.6's chunk kernel: what it demands of its operands, and its arithmetic in fp32."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import torch

from swift_megatron.ops.recurrent import fla_rule
from tests.ops.recurrent.oracle import delta_rule


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    (batch, tokens, key_heads, key_dim), (heads, value_dim) = k.shape, v.shape[2:]
    assert all(each.is_cuda for each in (q, k, v, g, beta, cu_seqlens)) and not cu_seqlens_cpu.is_cuda
    assert q.dtype == k.dtype == v.dtype == beta.dtype != torch.float32 == g.dtype and use_qk_l2norm_in_kernel
    assert batch == 1 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3] == (1, tokens, heads)
    assert heads % key_heads == 0 and key_dim <= 256 and cu_seqlens.dtype == torch.int64
    lengths = cu_seqlens_cpu.diff().tolist()
    assert cu_seqlens_cpu[0] == 0 and sum(lengths) == tokens and min(lengths) > 0
    assert cu_seqlens.shape == cu_seqlens_cpu.shape
    shape = len(lengths), heads, key_dim, value_dim
    states = g.new_zeros(shape) if initial_state is None else initial_state
    assert states.shape == shape and states.dtype == torch.float32 and states.is_cuda
    q, k = (each.repeat_interleave(heads // key_heads, 2) for each in (q, k))
    sequences = zip(*(each[0].float().split(lengths) for each in (q, k, v, g, beta)), states, strict=True)
    outputs, finals = zip(*(delta_rule(*each) for each in sequences), strict=True)
    return torch.cat(outputs)[None].to(v.dtype), torch.stack(finals) if output_final_state else None


@contextlib.contextmanager
def installed():
    """Yields the kernel, which counts its calls. On a card with the real package, that is the real one."""
    name = "fla.ops.gated_delta_rule"
    if fla_rule.is_installed() and torch.version.cuda:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule as kernel
    else:
        kernel = chunk_gated_delta_rule
    module = SimpleNamespace(chunk_gated_delta_rule=mock.Mock(side_effect=kernel))
    with mock.patch.object(fla_rule, "is_installed", lambda: True):
        real, sys.modules[name] = sys.modules.get(name), module
        try:
            yield module.chunk_gated_delta_rule
        finally:
            del sys.modules[name]
            sys.modules.update({name: real} if real else {})
