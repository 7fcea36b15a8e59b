import random

import numpy as np
import pytest
import torch

from swift_megatron.ops.attention import PackedAttention, choose_kernel, uses_flash
from swift_megatron.ops.packing import Segment, lay_out


def random_pack(rng, multiple):
    segments = [Segment(rng.randint(1, 5))]
    for _ in range(rng.randint(1, 4)):
        root = len(segments)
        segments.append(Segment(rng.randint(1, 9), prefix=rng.choice([None, 0])))
        segments += [Segment(rng.randint(0, 7), prefix=root) for _ in range(rng.randint(1, 3))]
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
        segments = random_pack(random.Random(seed), 2 * cp)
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
            for rows, run, causal in layout.parts():
                for at, row in enumerate(range(rows.start, rows.stop)):
                    in_parts[row] += gathered[run][: at + 1 if causal else None].tolist()
            assert list(map(sorted, in_parts)) == seen


def test_a_group_meets_its_prompt_in_one_part():
    parts = lay_out([Segment(10), *(Segment(5, 0) for _ in range(8))]).parts()
    assert [(part.queries, part.keys) for part in parts if not part.causal] == [(slice(15, 50), slice(0, 10))]


def test_attention_work_follows_each_sequence_and_not_the_pack():
    layout = lay_out([segment for root in range(0, 40, 2) for segment in (Segment(10), Segment(5, root))])
    assert layout.query_lengths == layout.key_lengths == [15] * 20


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 5e-2),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, 5e-2, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize("engine", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_outputs_and_gradients_match_a_dense_mask_in_float64(window, device, dtype, tolerance, engine):
    if engine:
        pytest.importorskip("transformer_engine")
    behind_a_short_prefix = [Segment(20), Segment(3, 0), Segment(600, 0)]
    for seed, segments in enumerate([*(random_pack(random.Random(n), 1) for n in range(5)), behind_a_short_prefix]):
        torch.manual_seed(seed)
        visible = torch.zeros(2 * [len(histories(segments))], dtype=torch.bool)
        for token, history in enumerate(histories(segments)):
            visible[token, history[-(window or 0) :]] = True
        inputs = [torch.randn(len(visible), heads, 32).to(device, dtype).requires_grad_() for heads in (4, 2, 2)]
        query, key, value = exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
        scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(2, 1)) / 32**0.5
        expected = torch.einsum(
            "hqk,khd->qhd", scores.where(visible, -torch.inf).softmax(-1), value.repeat_interleave(2, 1)
        )
        attention = PackedAttention(lay_out(segments), torch.device(device), transformer_engine=engine)
        actual = attention.attend(*inputs, 0, window, 0.0)
        direction = torch.randn_like(expected)
        results = [actual, *torch.autograd.grad(actual, inputs, direction.to(device, dtype))]
        for result, wanted in zip(results, [expected, *torch.autograd.grad(expected, exact, direction)], strict=True):
            torch.testing.assert_close(result.cpu().double(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("device", "dtype", "dropout", "capability", "expected"),
    [
        ("cuda", torch.bfloat16, 0.0, (9, 0), True),
        ("cuda", torch.float16, 0.0, (8, 0), True),
        ("cuda", torch.float16, 0.0, (7, 5), False),
        ("cuda", torch.float32, 0.0, (9, 0), False),
        ("cuda", torch.bfloat16, 0.1, (9, 0), False),
        ("cpu", torch.bfloat16, 0.0, (9, 0), False),
    ],
)
def test_flash_is_chosen_only_where_its_kernel_works(device, dtype, dropout, capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert uses_flash(torch.device(device), dtype, dropout) is expected
    kernels = [
        choose_kernel(torch.device(device), dtype, dropout, window, engine)
        for window, engine in ((None, False), (None, True), (4, True))
    ]
    asked = "transformer_engine" if capability == (9, 0) else "flash"
    assert kernels == (["flash", asked, "flash"] if expected else ["spans"] * 3)


def test_torch_accepts_the_flash_call():
    # Meta tensors reach torch's own argument checks and shape rules without a GPU.
    layout = lay_out([Segment(5), Segment(3, 0), Segment(2, 0)])
    query, key = (
        torch.empty(rows, heads, 32, device="meta", dtype=torch.bfloat16) for rows, heads in ((10, 4), (15, 2))
    )
    assert PackedAttention(layout, torch.device("meta"))._flash(query, key, key, window=4).shape == query.shape
