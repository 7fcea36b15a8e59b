"""As a script, prints the H100 kernels that each compiled function of the delta net becomes, and the bytes it takes."""

import torch

from swift_megatron.ops.recurrent import convolution, gated_norm, step
from tests.cuda.inductor import print_report

TOKENS, ROWS = 4096, 64


def calls():
    def of(dtype):
        return lambda *shape: torch.empty(shape, dtype=dtype, device="cuda")

    half, full, ids, flag = map(of, (torch.bfloat16, torch.float32, torch.int64, torch.bool))
    projected, weight, heads = half(TOKENS, 16, 772), full(4, 16, 512), half(TOKENS, 16, 2, 128)
    inputs, gate = projected[..., :512], projected[..., 512:768].unflatten(2, (2, 128))
    stored = half(ROWS, 3, 16, 512), full(ROWS, 32, 128, 128)
    return [
        (convolution._convolution_forward, inputs, weight, ids(36, 4)),
        (convolution._convolution_backward, half(TOKENS, 16, 512), inputs, weight, ids(36, 4), True),
        (gated_norm._gated_norm_forward, heads, gate, full(128), 1e-6),
        (gated_norm._gated_norm_backward, torch.empty_like(heads), heads, gate, full(128), 1e-6),
        (step.step, inputs[:ROWS], weight, full(ROWS, 32, 2), *stored, flag()),
    ]


if __name__ == "__main__":
    print_report(calls)
