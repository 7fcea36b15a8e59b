"""The operators that only CUDA has: the real kernels' demands, and their arithmetic in fp32."""

import torch
import torch.nn.functional as F

from tests.support.emulator.placement import DeviceFault

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)


def _require(condition, message):
    if not condition:
        raise DeviceFault(message)


def _scores(query, key, visible, scale):
    """[..., q, k] for [..., q, d] queries."""
    return (query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)).masked_fill(~visible, -torch.inf)


def _attention(query, key, value, visible, scale):
    scores = _scores(query, key, visible, scale)
    return scores.softmax(-1) @ value.float(), scores.logsumexp(-1)


def _attention_backward(grad, query, key, value, output, logsumexp, visible, scale):
    """Like the real kernels it trusts the output and log-sum-exp that it is given, which may cover more keys."""
    grad, weights = grad.float(), (_scores(query, key, visible, scale) - logsumexp[..., None]).exp()
    grad_scores = weights * (grad @ value.float().mT - (grad * output.float()).sum(-1, keepdim=True))
    grad_scores *= scale or query.shape[-1] ** -0.5
    return grad_scores @ key.float(), grad_scores.mT @ query.float(), weights.mT @ grad


def _flash_operands(query, key, value, bounds, longest, dropout, causal, left, right):
    """[heads, t, d] operands with the keys repeated for each head, and which keys each query sees."""
    _require(query.dtype == key.dtype == value.dtype in _HALF, "Flash attention needs half precision.")
    _require(all(each.dtype == torch.int32 and each.is_contiguous() for each in bounds), "Flash needs int32 bounds.")
    _require(query.stride(2) == key.stride(2) == value.stride(2) == 1, "Flash needs adjacent channels.")
    _require(query.shape[2] % 8 == 0 and query.shape[2] <= 256, "Flash needs a head size of 8, 16, ... 256.")
    _require(len(bounds[0]) == len(bounds[1]) > 1 and not dropout, "Flash needs a sequence, and no dropout here.")
    # The real kernel would take a path for decoding, which lays out the log-sum-exp in another way.
    _require(longest[0] > 1 or query.shape[1] == key.shape[1], "Flash was told of single queries with shared keys.")
    sequences, distances = [], []
    for tensor, edges, most in zip((query, key), bounds, longest, strict=True):
        _require(edges[0] == 0 and edges[-1] == len(tensor), "Flash's bounds do not cover its tokens.")
        _require(edges.diff().min() > 0 and edges.diff().max() <= most, "A sequence is empty or longer than declared.")
        sequences.append(torch.repeat_interleave(edges.diff().long()))
        distances.append(edges[1:][sequences[-1]] - torch.arange(len(tensor)))
    # The last query of a sequence is aligned with its last key.
    age, right = distances[1] - distances[0][:, None], 0 if causal else right
    visible = sequences[0][:, None] == sequences[1]
    if left is not None and left >= 0:
        visible &= age <= left
    if right is not None and right >= 0:
        visible &= age >= -right
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    return query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), visible


def _flash(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale=None, **window):
    sides = window.get("window_size_left"), window.get("window_size_right")
    operands = _flash_operands(query, key, value, (cu_q, cu_k), (max_q, max_k), dropout, causal, *sides)
    output, logsumexp = _attention(*operands, scale)
    unused = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)
    return output.transpose(0, 1).to(query.dtype).contiguous(), logsumexp, *unused


def _flash_backward(
    grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, causal, *_, scale=None, **window
):
    _require(grad.dtype == output.dtype == query.dtype, "Flash's backward needs one dtype.")
    _require(logsumexp.shape == (query.shape[1], len(query)), "Flash's log-sum-exp is [heads, tokens].")
    _require(logsumexp.is_contiguous() and logsumexp.dtype == torch.float32, "Flash reads a dense fp32 log-sum-exp.")
    sides = window.get("window_size_left"), window.get("window_size_right")
    *operands, visible = _flash_operands(query, key, value, (cu_q, cu_k), (max_q, max_k), dropout, causal, *sides)
    grads = _attention_backward(grad.transpose(0, 1), *operands, output.transpose(0, 1), logsumexp, visible, scale)
    return tuple(
        each.transpose(0, 1).unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype)
        for each, like in zip(grads, (query, key, value), strict=True)
    )


def _efficient_mask(query, key, value, bias, dropout, causal):
    _require(query.shape[:2] == key.shape[:2] == value.shape[:2], "The efficient kernel has no grouped queries.")
    _require(bias is None and not dropout, "The emulated efficient kernel takes no bias or dropout.")
    for each in (query, key, value):
        aligned = all(step * each.itemsize % 16 == 0 for step in (*each.stride()[1:3], each.storage_offset()))
        _require(each.stride(3) == 1 and aligned, "The efficient kernel needs rows aligned to 16 bytes.")
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool)
    return visible.tril() if causal else visible


def _efficient(query, key, value, bias, with_logsumexp, dropout=0.0, causal=False, *, scale=None):
    output, logsumexp = _attention(query, key, value, _efficient_mask(query, key, value, bias, dropout, causal), scale)
    logsumexp = F.pad(logsumexp, (0, -query.shape[2] % 32), value=torch.inf)
    output = output.to(query.dtype).transpose(1, 2).contiguous().transpose(1, 2)
    return output, logsumexp if with_logsumexp else logsumexp[..., :0], *torch.zeros(2, dtype=torch.int64)


def _efficient_backward(
    grad, query, key, value, bias, output, logsumexp, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    queries = query.shape[2]
    _require(logsumexp.is_contiguous() and logsumexp.shape[2] == queries + -queries % 32, "Pad the log-sum-exp to 32.")
    _require(output.transpose(1, 2).is_contiguous(), "The efficient kernel reads its output token by token.")
    visible = _efficient_mask(query, key, value, bias, dropout, causal)
    grads = _attention_backward(grad, query, key, value, output, logsumexp[..., :queries], visible, scale)
    return *(each.to(query.dtype) for each in grads), None


def _widened(left, right, out_dtype):
    _require(left.dtype == right.dtype, "A product needs operands of one dtype.")
    _require(out_dtype == left.dtype or (out_dtype == torch.float32 and left.dtype in _HALF), "Bad out_dtype.")
    return (left.float() @ right.float()).to(out_dtype)


def _widened_add(total, left, right, out_dtype, *, beta=1, alpha=1, out=None):
    _require(total.dtype in (out_dtype, left.dtype), "addmm's first operand has another dtype than the others.")
    result = _widened(left, right, out_dtype) * alpha + (total * beta if beta else 0)
    return result if out is None else out.copy_(result)


def _grouped(left, right, offs=None, bias=None, out_dtype=None):
    """Rows past the last group are not written, and nor is the result of a group with nothing to sum."""
    _require(left.dtype == right.dtype == torch.bfloat16 == (out_dtype or left.dtype), "The grouped kernel is bf16.")
    _require(offs.dtype == torch.int32 and bias is None and len(offs) < 1024, "Bad offsets for the grouped kernel.")
    for each in (left, right):
        steps = *(step for step in each.stride() if step != 1), each.storage_offset()
        _require(1 in each.stride()[-2:] and all(step % 8 == 0 for step in steps), "Groups must align to 16 bytes.")
    groups = list(map(slice, [0, *offs[:-1].tolist()], offs.tolist()))
    if right.dim() == 2:
        products = [left[:, rows].float() @ right[rows].float() for rows in groups]
        empty = torch.tensor([rows.start == rows.stop for rows in groups])
        return torch.stack(products).masked_fill_(empty[:, None, None], torch.nan).to(left.dtype)
    result = left.new_full((len(left), right.shape[2]), torch.nan)
    for rows, matrix in zip(groups, right, strict=True):
        result[rows] = left[rows].float() @ matrix.float()
    return result


def _in_fp32(operator):
    """A card sums half-precision products in fp32, and many CPUs are also far slower without this."""

    def run(*operands, **options):
        if operands[0].dtype not in _HALF or any(each.dtype != operands[0].dtype for each in operands):
            return operator(*operands, **options)
        return operator(*(each.float() for each in operands), **options).to(operands[0].dtype)

    return run


CUDA_KERNELS = {
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
    aten.mm.dtype: _widened,
    aten.bmm.dtype: _widened,
    aten.addmm.dtype: _widened_add,
    aten.addmm.dtype_out: _widened_add,
    aten._grouped_mm.default: _grouped,
    **{operator: _in_fp32(operator) for operator in (aten.mm.default, aten.bmm.default, aten.addmm.default)},
}
