"""As a script, prints the H100 kernels that each compiled function of the sampler becomes, and the bytes it takes."""

import json

import torch
from torch._subclasses import FakeTensorMode

from swift_megatron.rollout.built_in import attention, moe_dispatch, sampling
from tests.cuda.inductor import a_card_to_compile_for, allocated_bytes, binaries_for_sm_90, generated_code

ROWS, VOCABULARY = 64, 151_665


def calls():
    def of(dtype):
        return lambda *shape: torch.empty(shape, dtype=dtype, device="cuda")

    half, full, ids, bits = map(of, (torch.bfloat16, torch.float32, torch.int64, torch.int32))
    probs, weights = full(ROWS, VOCABULARY), full(ROWS, 8)
    return [
        (attention._softmax, full(256, 8, 512), full(256, 1, 512), 128**-0.5, torch.bfloat16),
        (attention._merge, half(256, 8, 128), full(256, 8), half(768, 8, 128), full(768, 8), ids(256)),
        (sampling._with_log_probs, probs, ids(ROWS, 1)),
        (sampling._raise_cutoff, probs, full(ROWS, 1), bits(ROWS, 1), 1 << 28),
        (sampling._in_blocks, probs, full(ROWS, 1)),
        (moe_dispatch._sort_keys, weights, ids(ROWS, 8), 16),
        (moe_dispatch._permute, half(ROWS, 2048), weights, ids(8 * ROWS)),
        (moe_dispatch._unpermute, half(8 * ROWS, 2048), ids(8 * ROWS), weights),
    ]


if __name__ == "__main__":
    report, mode = {}, FakeTensorMode()
    with mode:
        cases = calls()
    with a_card_to_compile_for(), torch.no_grad():
        for function, *arguments in cases:
            code = generated_code(function, arguments, mode)
            report[function.__name__] = len(list(binaries_for_sm_90(code))), allocated_bytes(code)
    print(json.dumps(report))
