import itertools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist

from swift_megatron.ops.attention import PackedAttention
from swift_megatron.ops.packing import Segment, lay_out
from swift_megatron.ops.two_way import LaterKeys, tokens_ahead
from swift_megatron.parallel.megatron_patches import adapt_megatron
from tests.ops.test_attention import ON_EVERY_KERNEL, Case, compare_case, deep_pack, random_pack
from tests.support.ranks import run_ranks


def random_images(rng, segments):
    """Runs that text keeps apart. One may start a sequence and end a segment, and so touch another sequence's."""
    images, start = [], 0
    for segment in segments:
        at, start = start + (segment.prefix is not None), start + segment.length
        while (at := at + rng.randint(0, 1)) < start:
            images.append((at, min(at + rng.randint(1, 12), start)))
            at = images[-1][1] + 1
    return images


def marked(images, length):
    return np.isin(np.arange(length), [token for image in images for token in range(*image)])


@pytest.mark.parametrize("cp", [1, 2, 3])
def test_the_parts_hold_each_later_token_of_an_image_once(cp):
    for rng in map(random.Random, range(25)):
        segments = random_pack(rng, 2 * cp)
        images, layouts = random_images(rng, segments), [lay_out(segments, cp, rank) for rank in range(cp)]
        gathered, seen = np.concatenate([layout.tokens for layout in layouts]), []
        for layout in layouts:
            for part in LaterKeys(marked(images, len(gathered)), layout, torch.device("cpu")).parts:
                assert len(set(part.queries.tolist())) == len(part.queries)
                for rows, keys in part.spans:
                    its_keys = gathered[part.keys[keys].numpy()]
                    for at, query in enumerate(layout.tokens[part.queries[rows].numpy()]):
                        seen += [(query, key) for key in its_keys[: at + 1 if part.causal else None]]
        assert sorted(seen) == [pair for image in images for pair in itertools.combinations(range(*image), 2)]


def test_a_prefix_that_ends_inside_an_image_is_refused():
    with pytest.raises(ValueError, match="ends inside an image"):
        tokens_ahead(marked([(1, 4)], 5), [Segment(3), Segment(0, 0), Segment(2, 1)])


def compare_with_images(device, dtype, tolerance):
    adapt_megatron(device)
    cp, rng = dist.get_world_size(), random.Random(0)
    packs = [(each, random_images(rng, each)) for each in (random_pack(rng, 2 * cp), deep_pack(rng, 2 * cp))]
    # Over several masked blocks and several ranks' chunks; then with no image on the second rank; then with none.
    packs += [([Segment(20), Segment(3, 0), Segment(601, 0)], [(2, 19), (30, 500), (501, 624)])]
    packs += [([Segment(16)], [(0, 3)]), ([Segment(8)], [])]
    cases = [
        (pack, Case(window, cp_comm_type=exchange, two_way=True))
        for pack, window, exchange in itertools.product(packs, [None, 4], ["all_gather", "a2a"][:cp])
    ]
    # A causal layer, heads too large for flash attention, and heads that no fused kernel takes.
    others = Case(4), Case(depth=512, width=512, two_way=True), Case(depth=20, width=20, two_way=True)
    cases += [(packs[0], case) for case in others]
    for seed, ((segments, images), case) in enumerate(cases):
        torch.manual_seed(seed)
        compare_case(segments, case, torch.device(device), dtype, tolerance, images=images)
    return len(cases)


@pytest.mark.parametrize("cp", [pytest.param(1, marks=pytest.mark.medium), pytest.param(2, marks=pytest.mark.slow)])
@ON_EVERY_KERNEL
def test_outputs_and_gradients_match_a_dense_mask_in_float64(device, dtype, tolerance, cp):
    assert run_ranks(cp, compare_with_images, device, dtype, tolerance, cuda=device == "cuda") == [10 * cp + 3] * cp


def test_dropout_sees_the_later_tokens_too():
    torch.manual_seed(0)
    operands = [torch.randn(12, heads, 8) for heads in (4, 2, 2)]
    attention = PackedAttention(lay_out([Segment(12)]), torch.device("cpu"), in_image=marked([(2, 9)], 12))
    torch.testing.assert_close(*(attention.attend(*operands, 0, 0.3, None, p, two_way=True) for p in (1e-12, 0.0)))
