import contextlib
import itertools
import random
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

from swift_megatron.ops import plain_attention
from swift_megatron.ops.attention import PackedAttention, fused_kernel
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.parallel.megatron_patches import adapt_megatron
from tests.ops.cases import dense_attention
from tests.support.cards import require_card
from tests.support.ranks import run_ranks


def random_pack(rng, multiple):
    segments = [Segment(rng.randint(1, 5))]
    for _ in range(rng.randint(1, 4)):
        root = len(segments)
        segments.append(Segment(rng.randint(1, 9), prefix=rng.choice([None, 0])))
        segments += [Segment(rng.randint(0, 7), prefix=root) for _ in range(rng.randint(1, 3))]
    return [*segments, Segment(-sum(segment.length for segment in segments) % multiple)]


def deep_pack(rng, multiple):
    """Short turns behind a long system prompt, each with a leaf. CUDA takes its prefixes in several rounds."""
    segments = [Segment(30)]
    for _ in range(2):
        trunk = 0
        for _ in range(rng.randint(4, 8)):
            segments += [Segment(rng.randint(1, 3), trunk), Segment(rng.randint(0, 2), len(segments))]
            trunk = len(segments) - 2
    return [*segments, Segment(-sum(segment.length for segment in segments) % multiple)]


def histories(segments):
    """For each token, the tokens of its own sequence up to and including it."""
    whole, seen = {None: []}, []
    for index, segment in enumerate(segments):
        whole[index] = whole[segment.prefix]
        for _ in range(segment.length):
            whole[index] = [*whole[index], len(seen)]
            seen.append(whole[index])
    return seen


@pytest.mark.parametrize("cp", [1, 2, 3])
def test_every_token_is_on_one_rank_and_sees_exactly_its_own_sequence(cp):
    for seed in range(100):
        segments = (random_pack if seed % 5 else deep_pack)(random.Random(seed), 2 * cp)
        expected = histories(segments)
        layouts = [lay_out(segments, cp, rank) for rank in range(cp)]
        gathered = np.concatenate([layout.tokens for layout in layouts])
        assert sorted(gathered) == list(range(len(expected)))
        for layout in layouts:
            keys = np.split(gathered if layout.keys is None else gathered[layout.keys], np.cumsum(layout.key_lengths))
            seen = [
                span[: len(span) - queries + at + 1].tolist()
                for span, queries in zip(keys, layout.query_lengths, strict=False)
                for at in range(queries)
            ]
            assert seen == [expected[token] for token in layout.tokens]
            assert layout.positions.tolist() == [len(history) - 1 for history in seen]
            in_parts = [[] for _ in seen]
            for rows, run, causal in layout.tiles():
                for at, row in enumerate(range(rows.start, rows.stop)):
                    in_parts[row] += gathered[run][: at + 1 if causal else None].tolist()
            assert list(map(sorted, in_parts)) == seen
            behind_prefixes = [
                layout.tokens[start : row + 1].tolist()
                for start, stop in itertools.pairwise(np.cumsum([0, *layout.query_lengths]))
                for row in range(start, stop)
            ]
            for blocks in reversed(layout.shared_prefixes()):
                assert np.bincount(np.concatenate([rows for rows, _ in blocks])).max() == 1
                for rows, prefix in blocks:
                    for row in rows:
                        behind_prefixes[row][:0] = gathered[prefix].tolist()
            assert behind_prefixes == seen


def test_a_group_meets_its_prompt_in_one_part():
    parts = lay_out([Segment(10), *(Segment(5, 0) for _ in range(8))]).tiles()
    assert [(part.queries, part.keys) for part in parts if not part.causal] == [(slice(15, 50), slice(0, 10))]


def test_attention_work_follows_each_sequence_and_not_the_pack():
    layout = lay_out([segment for root in range(0, 40, 2) for segment in (Segment(10), Segment(5, root))])
    assert layout.query_lengths == layout.key_lengths == [15] * 20


def test_a_group_reads_its_prompt_once_on_cuda_too():
    layout = lay_out([Segment(6), Segment(10, 0), *(Segment(5, 1) for _ in range(8))])
    [[(rows, keys)]] = layout.shared_prefixes()
    assert (rows.tolist(), keys.tolist()) == ([*range(21, 56)], [*range(16)])


@pytest.mark.parametrize("tokens", [1_600, 16_000])
def test_the_work_of_a_sliding_window_grows_with_the_tokens_and_not_their_square(tokens):
    layout = lay_out([Segment(tokens)]).in_window(512, 256)
    assert np.dot(layout.query_lengths, layout.key_lengths) <= tokens * (512 + 256)
    assert len(set(zip(layout.query_lengths, layout.key_lengths, strict=True))) <= 4


class Case(NamedTuple):
    window: int | None = None
    sinks: bool = False
    softcap: float | None = None
    depth: int = 32
    width: int = 32
    heads: int = 4
    groups: int = 2
    cp_comm_type: str = "all_gather"
    two_way: bool = False


def compare_case(segments, case, device, dtype, tolerance, engine=False, images=()):
    """`images` are the first token and the end of each run whose tokens see each other both ways."""
    group = dist.group.WORLD
    visible = torch.zeros(2 * [len(histories(segments))], dtype=torch.bool)
    for token, history in enumerate(histories(segments)):
        visible[token, history[-(case.window or 0) :]] = True
    in_image = np.zeros(len(visible), bool)
    for first, stop in images:
        in_image[first:stop] = True
        if case.two_way:
            visible[first:stop, first:stop] |= torch.ones(stop - first, stop - first, dtype=torch.bool).triu()
    sizes = (case.heads, case.depth), (case.groups, case.depth), (case.groups, case.width)
    whole = [torch.randn(len(visible), *size).to(dtype) for size in sizes] + [torch.randn(case.heads).to(dtype) + 1]
    exact = [tensor.double().requires_grad_() for tensor in whole[: 3 + case.sinks]]
    # Not the kernels' default of 1 / sqrt(depth).
    scale = 0.85 * case.depth**-0.5
    expected = dense_attention(*exact[:3], visible, scale, exact[3] if case.sinks else None, case.softcap)
    layout, direction = lay_out(segments, group.size(), group.rank()), torch.randn_like(expected)
    inputs = [tensor[layout.tokens] for tensor in whole[:3]] + whole[3:] * case.sinks
    inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    attention = PackedAttention(
        layout, device, group, cp_comm_type=case.cp_comm_type, transformer_engine=engine, in_image=in_image
    )
    sinks = inputs[3] if case.sinks else None
    actual = attention.attend(
        *inputs[:3], 0, scale, case.window, 0.0, sinks=sinks, softcap=case.softcap, two_way=case.two_way
    )
    results = [actual, *torch.autograd.grad(actual, inputs, direction[layout.tokens].to(device, dtype))]
    wanted = [expected, *torch.autograd.grad(expected, exact, direction)]
    if case.sinks:
        dist.all_reduce(results[4])
        # A sum over all tokens, so its error is measured against the largest.
        size = wanted[4].abs().max().clamp(min=1)
        torch.testing.assert_close(results[4].cpu().double() / size, wanted[4] / size, rtol=0, atol=tolerance)
    for result, whole_pack in zip(results[:4], wanted[:4], strict=True):
        torch.testing.assert_close(result.cpu().double(), whole_pack[layout.tokens], rtol=tolerance, atol=tolerance)


def compare_with_a_dense_mask(device, dtype, tolerance, engine):
    """On each CP rank. Returns how many cases it has compared."""
    adapt_megatron(device)
    cp = dist.get_world_size()
    behind_a_short_prefix = [Segment(20), Segment(3, 0), Segment(601, 0)]
    packs = [*(random_pack(random.Random(n), 2 * cp) for n in range(5)), behind_a_short_prefix, [Segment(1)] * 4]
    cases = [*itertools.product(packs, [None, 4, 300]), (deep := deep_pack(random.Random(0), 2 * cp), None)]
    assert cp > 1 or len(lay_out(deep).shared_prefixes()) > 1
    for seed, (segments, window) in enumerate(cases):
        torch.manual_seed(seed)
        compare_case(segments, Case(window), torch.device(device), dtype, tolerance, engine)
    return len(cases)


def compare_variants(device, dtype, tolerance):
    adapt_megatron(device)
    cp = dist.get_world_size()
    variants = [
        Case(sinks=True),
        Case(softcap=1.5),
        Case(sinks=True, softcap=1.5, width=16),
        Case(depth=192, width=128, groups=4),
        Case(depth=16, sinks=True),
        Case(depth=512, width=512, groups=1),
        Case(depth=20, width=20, sinks=True),
        Case(heads=6, groups=3),
    ]
    cases = list(itertools.product(variants, [None, 4], ["all_gather", "a2a"][:cp]))
    for seed, (variant, window, exchange) in enumerate(cases):
        torch.manual_seed(seed)
        case = variant._replace(window=window, cp_comm_type=exchange)
        # So few that a span has several chunks.
        with mock.patch.object(plain_attention, "_MOST_SCORES", 200):
            compare_case(random_pack(random.Random(seed), 2 * cp), case, torch.device(device), dtype, tolerance)
    return len(cases)


ON_EVERY_KERNEL = pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 5e-2),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 5e-2, marks=pytest.mark.gpu),
    ],
    ids=str,
)


@pytest.mark.parametrize("cp", [1, 2])
@ON_EVERY_KERNEL
def test_outputs_and_gradients_match_a_dense_mask_in_float64(device, dtype, tolerance, cp):
    assert run_ranks(cp, compare_with_a_dense_mask, device, dtype, tolerance, False, cuda=device == "cuda") == [22] * cp


@pytest.mark.slow
@pytest.mark.parametrize("cp", [1, 2])
@ON_EVERY_KERNEL
def test_sinks_softcaps_head_sizes_and_the_all_to_all_match_float64(device, dtype, tolerance, cp):
    assert run_ranks(cp, compare_variants, device, dtype, tolerance, cuda=device == "cuda") == [16 * cp] * cp


@pytest.mark.gpu
def test_transformer_engines_attention_matches_a_dense_mask_in_float64():
    require_card("transformer_engine")
    assert run_ranks(1, compare_with_a_dense_mask, "cuda", torch.bfloat16, 5e-2, True, cuda=True) == [22]


def saved_elements(dtype, completions):
    """Of the keys and values that backward keeps, for a group behind a prompt of 200 tokens."""
    layout = lay_out([Segment(200), *(Segment(2, 0) for _ in range(completions))])
    query, key, value = (
        torch.randn(len(layout.tokens), heads, 8, dtype=dtype, device="cuda", requires_grad=True) for heads in (4, 2, 2)
    )
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.update({x.data_ptr(): x.numel()}), lambda x: x):
        PackedAttention(layout, query.device).attend(query, key, value, 0, 1.0, None, 0.0)
    return sum(saved.values()) / len(layout.tokens)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_cuda_keeps_neither_scores_nor_copies_of_a_prompt(dtype):
    # Queries, outputs, keys and values, and a log-sum-exp for each head.
    assert run_ranks(1, saved_elements, dtype, 16, cuda=True) == [(4 + 4 + 2 + 2) * 8 + 4]


def costs_of_a_window(device, dtype):
    """For each token: the elements that backward keeps, and the FLOPs of plain matmuls, at two lengths."""
    costs = []
    for tokens, options in itertools.product((1024, 2048), ("plain", "sinks", "softcap")):
        inputs = [torch.randn(tokens, heads, 8, dtype=dtype, device=device, requires_grad=True) for heads in (2, 1, 1)]
        sinks = torch.zeros(2, device=device, requires_grad=True) if options == "sinks" else None
        attention, saved = PackedAttention(lay_out([Segment(tokens)]), inputs[0].device), {}
        keep = torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.update({x.data_ptr(): x.numel()}), id
        )
        with keep, FlopCounterMode(display=False) if device == "cpu" else contextlib.nullcontext() as counter:
            attention.attend(*inputs, 0, 1.0, 16, 0.0, sinks=sinks, softcap=5.0 if options == "softcap" else None)
        costs.append([sum(saved.values()) / tokens, counter.get_total_flops() / tokens if counter else 0])
    return np.reshape(costs, (2, 3, 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_under_a_window_a_token_costs_no_more_in_a_longer_sequence(device, dtype):
    [(short, long)] = run_ranks(1, costs_of_a_window, device, dtype, cuda=device == "cuda")
    assert short[:, 0].all() and (long <= 1.02 * short).all()
    # No scores are kept: a token's would be 2 heads x 271 keys.
    assert long[1:, 0].max() < 60


def dropout_products(device):
    """The output is linear in the values, so these two agree only if backward drops the weights that forward did."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(40, heads, 8, device=device, requires_grad=True) for heads in (4, 2, 2))
    attention = PackedAttention(lay_out([Segment(20), Segment(10, 0), Segment(10, 0)]), query.device)
    dropped, whole = (
        attention.attend(query, key, value, 0, 0.3, None, dropout, sinks=query.new_zeros(4)) for dropout in (0.5, 0.0)
    )
    (grad,) = torch.autograd.grad(dropped.sum(), value)
    return [each.sum().item() for each in (dropped, grad * value, whole)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_dropout_with_sinks_is_replayed_in_backward(device):
    [(forward, backward, without)] = run_ranks(1, dropout_products, device, cuda=device == "cuda")
    assert backward == pytest.approx(forward, abs=1e-3) and abs(forward - without) > 0.1


@pytest.mark.parametrize(
    ("on_cuda", "dtype", "depth", "dropout", "capability", "expected"),
    [
        (True, torch.bfloat16, 128, 0.0, (9, 0), "flash"),
        (True, torch.float16, 64, 0.0, (8, 0), "flash"),
        (True, torch.float16, 64, 0.0, (7, 5), "memory_efficient"),
        (True, torch.float32, 64, 0.0, (9, 0), "memory_efficient"),
        (True, torch.bfloat16, 512, 0.0, (9, 0), "memory_efficient"),
        (True, torch.bfloat16, 100, 0.0, (9, 0), None),
        (True, torch.bfloat16, 64, 0.1, (9, 0), None),
        (False, torch.bfloat16, 64, 0.0, (9, 0), None),
    ],
)
def test_a_kernel_is_chosen_only_where_it_works(on_cuda, dtype, depth, dropout, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    query = SimpleNamespace(is_cuda=on_cuda, dtype=dtype, shape=(5, 4, depth), device=None)
    assert fused_kernel(query, dropout) == expected
