"""As a script, prints the H100 kernels that each compiled function of the sampler becomes, and the bytes it takes."""

import torch

from swift_megatron.rollout.engines.built_in import attention, moe_dispatch, sampling
from tests.cuda.inductor import print_report

ROWS, VOCABULARY = 64, 151_665


def calls():
    def of(dtype):
        return lambda *shape: torch.empty(shape, dtype=dtype, device="cuda")

    half, full, ids, bits = map(of, (torch.bfloat16, torch.float32, torch.int64, torch.int32))
    probs, weights = full(ROWS, VOCABULARY), full(ROWS, 8)
    return [
        (attention._softmax, full(256, 8, 512), full(256, 1, 512), 128**-0.5, 50.0, torch.bfloat16),
        (attention._merge, half(256, 8, 128), full(256, 8), half(768, 8, 128), full(768, 8), ids(256), half(32)),
        (sampling._with_log_probs, probs, ids(ROWS, 1)),
        (sampling._raise_cutoff, probs, full(ROWS, 1), bits(ROWS, 1), bits(1)),
        (sampling._in_blocks, probs, full(ROWS, 1)),
        (moe_dispatch._sort_keys, weights, ids(ROWS, 8), 16),
        (moe_dispatch._permute, half(ROWS, 2048), weights, ids(8 * ROWS)),
        (moe_dispatch._unpermute, half(8 * ROWS, 2048), ids(8 * ROWS), weights),
    ]


if __name__ == "__main__":
    print_report(calls)
