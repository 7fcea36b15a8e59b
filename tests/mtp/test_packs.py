"""What each depth reads of a pack, against the sequences that the pack stands for."""

import random

import numpy as np
import pytest

from swift_megatron.ops.packing import Segment, cut_off_starts, lay_out, prefixes_of, previous_rows


def random_forest(seed):
    rng, segments = random.Random(seed), []
    for index in range(rng.randint(1, 9)):
        segments.append(Segment(rng.randint(0, 4), rng.choice([None, *range(index)])))
    return [*segments, Segment(4 + -sum(each.length for each in segments) % 4)]


def paths(segments):
    """For each token, the places of its sequence's tokens up to itself."""
    starts = np.cumsum([0, *(each.length for each in segments)]).tolist()
    for index in range(len(segments)):
        before = [place for each in prefixes_of(segments, index) for place in range(starts[each], starts[each + 1])]
        yield from (before + list(range(starts[index], place + 1)) for place in range(starts[index], starts[index + 1]))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_rest_of_a_sequence_sees_all_of_it_but_the_start(count):
    for segments in map(random_forest, range(200)):
        for whole, cut in zip(paths(segments), paths(cut_off_starts(segments, count)), strict=True):
            assert cut == whole[count:] if len(whole) > count else set(cut) <= set(whole)


@pytest.mark.parametrize("cp", [1, 2])
def test_each_token_finds_its_predecessor_on_any_rank(cp):
    for segments in map(random_forest, range(200)):
        layouts, expected = [lay_out(segments, cp, rank) for rank in range(cp)], list(paths(segments))
        gathered = np.concatenate([each.tokens for each in layouts])
        for layout in layouts:
            assert gathered[previous_rows(layout, cp)].tolist() == [expected[at][-2:][0] for at in layout.tokens]
