"""Prefill and decode over the KV cache, against attention over each whole text in float64."""

import itertools
from types import SimpleNamespace as Has

import pytest
import torch

from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.rollout.engines.built_in.attention import DecodeAttention, PrefillAttention
from swift_megatron.rollout.engines.built_in.kv_cache import KVCache
from swift_megatron.rollout.engines.built_in.scheduler import Move
from swift_megatron.rollout.engines.built_in.shapes import DecodeShape
from tests.ops.cases import dense_attention
from tests.support.ranks import run_ranks

PROMPTS, STEPS, HEADS, SCALE = [9, 2], 9, 4, 0.3


def model_with(specs, device, dtype=torch.float32, tp=1):
    return Has(
        chunks=[Has(decoder=Has(layers=[Has(layer_number=1 + each) for each in range(len(specs))]))],
        architecture=Has(caches=lambda layers: {layer: specs[layer] for layer in layers}),
        topology=Has(layout=Has(tp=tp), device=device),
        dtype=dtype,
    )


def decode_state(slots, offset, device):
    grid = [[row for row, slot in enumerate(slots) if slot == each] for each in range(len(PROMPTS))]
    tables = {
        "grid": [[*rows, 0][:2] for rows in grid],
        "slots": slots,
        "columns": [grid[slot].index(row) for row, slot in enumerate(slots)],
        "prompt_lengths": [PROMPTS[slot] for slot in slots],
        "first_positions": [PROMPTS[slot] for slot in slots],
        "offsets": [offset] * len(slots),
    }
    shape = DecodeShape(len(slots), len(PROMPTS), 2, max(PROMPTS), min(offset + 2, STEPS))
    return Has(shape=shape, **{name: torch.tensor(table, device=device) for name, table in tables.items()})


def compare_texts(spec, with_sinks, softcap, device, dtype, tolerance):
    def random(tokens):
        sizes = (HEADS, spec.head_dim), *((spec.heads, width) for width in spec.widths)
        return [torch.randn(tokens, *size).to(dtype) for size in sizes]

    def expected(*parts):
        query, key, value = (torch.cat(each).double() for each in zip(*parts, strict=True))
        visible = torch.ones(len(key), len(key)).tril().triu(1 - (spec.window or len(key)))
        return dense_attention(query, key, value, visible, SCALE, sinks.double() if with_sinks else None, softcap)

    def check(attention, operands, wanted):
        operands = [torch.cat(each).to(device) for each in zip(*operands, strict=True)]
        options = {"sinks": sinks.to(device) if with_sinks else None, "softcap": softcap}
        # The second call is that of a later layer which shares these keys.
        for stored in (False, True):
            actual = attention.attend(*operands, 1, SCALE, spec.window, 0.0, stored=stored, **options)
            torch.testing.assert_close(actual.cpu().double(), wanted, rtol=tolerance, atol=tolerance)

    sinks, model = torch.randn(HEADS).to(dtype), model_with([None, spec, KVSpec(1, 8)], device, dtype)
    stored_prompts, stored_completions = KVCache(model, 2, max(PROMPTS) + 3), KVCache(model, 3, STEPS)
    prompts, rows = list(map(random, PROMPTS)), [(slot, random(STEPS)) for slot in (0, 1, 0)]
    check(PrefillAttention(stored_prompts, [0, 1], PROMPTS, 0, device), prompts, torch.cat([*map(expected, prompts)]))
    for step in range(STEPS):
        if step == 6:
            rows[0] = rows.pop()
            stored_completions.move([Move(2, 0, step)])
        state = decode_state([slot for slot, _ in rows], step, device)
        stored_completions.reach(state.shape.completion_length)
        wanted = torch.stack([expected(prompts[slot], own)[PROMPTS[slot] + step] for slot, own in rows])
        new = [[each[step : step + 1] for each in own] for _, own in rows]
        check(DecodeAttention(stored_prompts, stored_completions, state), new, wanted)


@torch.no_grad()
def compare_variants(device, dtype, tolerance):
    variants = [(None, False, None), (None, True, None), (8, False, None), (24, True, 1.5), (None, False, 1.5)]
    cases = list(itertools.product(variants, [None, 1, 4, 10]))
    for seed, ((value_dim, with_sinks, softcap), window) in enumerate(cases):
        torch.manual_seed(seed)
        compare_texts(KVSpec(2, 16, value_dim, window), with_sinks, softcap, torch.device(device), dtype, tolerance)
    return len(cases)


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cpu", torch.bfloat16, 5e-2, marks=pytest.mark.slow),
        pytest.param("cuda", torch.float32, 1e-4, marks=[pytest.mark.gpu, pytest.mark.slow]),
        pytest.param("cuda", torch.bfloat16, 5e-2, marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
    ids=str,
)
def test_every_step_equals_attention_over_the_whole_text(device, dtype, tolerance):
    assert run_ranks(1, compare_variants, device, dtype, tolerance, cuda=device == "cuda") == [20]


def test_a_windowed_layer_stores_its_window_and_no_more():
    specs = [KVSpec(4, 16, window=8), KVSpec(1, 24, 16), KVSpec(4, 16, window=500)]
    cache = KVCache(model_with([*specs, None, "a recurrent state"], torch.device("cpu"), tp=2), slots=3, length=100)
    elements = [2 * 8 * 32, 100 * 40, 2 * 100 * 32]
    assert [spec.elements(100, tp=2) for spec in specs] == elements
    assert cache.nbytes == 3 * sum(elements) * 4
