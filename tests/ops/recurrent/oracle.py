"""The convolution and the gated delta rule, token by token and sequence by sequence, and random packs for them."""

import random

import torch
import torch.nn.functional as F

from swift_megatron.ops.packing import Segment, prefixes_of

KEY_DIM, VALUE_DIM = 8, 6


def delta_rule(query, key, value, log_decay, beta, state):
    """[t, value heads, d] operands. Returns the outputs and the last state."""
    query, key = (each / (each.square().sum(-1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
    outputs = []
    for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
        state = state * g.exp()[:, None, None]
        error = v - torch.einsum("hk,hkv->hv", k, state)
        state = state + torch.einsum("h,hk,hv->hkv", b, k, error)
        outputs.append(torch.einsum("hk,hkv->hv", q, state) / q.shape[-1] ** 0.5)
    return torch.stack(outputs), state


def sequence(inputs, weight, gates):
    channels, heads = inputs.flatten(1).t(), gates.shape[1]
    taps = weight.flatten(1).t()[:, None]
    mixed = F.silu(F.conv1d(F.pad(channels, (len(weight) - 1, 0)), taps, groups=len(taps))).t().reshape(inputs.shape)
    query, key = (mixed[..., at : at + KEY_DIM].repeat_interleave(heads // inputs.shape[1], 1) for at in (0, KEY_DIM))
    value = mixed[..., 2 * KEY_DIM :].reshape(len(inputs), heads, VALUE_DIM)
    return delta_rule(query, key, value, *gates.unbind(-1), inputs.new_zeros(heads, KEY_DIM, VALUE_DIM))


def pack(segments, inputs, weight, gates):
    """Each segment after a copy of its own of all its prefixes."""
    rows, outputs = torch.arange(len(inputs), device=inputs.device).split([each.length for each in segments]), []
    for index, segment in enumerate(segments):
        if segment.length:
            whole = torch.cat([rows[each] for each in (*prefixes_of(segments, index), index)])
            outputs.append(sequence(inputs[whole], weight, gates[whole])[0][-segment.length :])
    return torch.cat(outputs)


def random_segments(seed, lengths=(0, 1, 1, 2, 3, 4, 5, 8, 13), multiple=1):
    """Nested prefixes, some empty or shorter than a kernel, and then padding."""
    rng = random.Random(seed)
    segments = [Segment(rng.choice(lengths), rng.choice([None, *range(index)])) for index in range(rng.randint(1, 7))]
    return [*segments, Segment(multiple - sum(each.length for each in segments) % multiple)]


def random_operands(tokens, seed, heads=2, readers=2, kernel=4, decay=0.3):
    generator = torch.Generator().manual_seed(seed)
    channels = 2 * KEY_DIM + readers * VALUE_DIM
    inputs, weight = (torch.randn(rows, heads, channels, generator=generator) for rows in (tokens, kernel))
    return inputs, weight, torch.rand(tokens, heads * readers, 2, generator=generator) * torch.tensor([-decay, 1])
