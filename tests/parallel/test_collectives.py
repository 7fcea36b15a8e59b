from unittest import mock

import torch.distributed as dist

from swift_megatron.parallel import collectives
from tests.support.ranks import run_ranks


def reduce_and_count(key_counts):
    """For each pair of key counts: the merged metrics, and how many collectives they took."""
    results = []
    for counts in key_counts:
        rank = dist.get_rank()
        state = {f"rewards/é{index}": ("sum", 0.1 * index + rank, 1.0) for index in range(counts[rank])}
        with mock.patch.object(collectives, "all_gather_single", wraps=collectives.all_gather_single) as gather:
            results.append((collectives.reduce_metrics(state, dist.group.WORLD), gather.call_count))
    return results


def test_a_log_line_holds_any_number_of_keys_and_a_usual_one_takes_one_collective():
    key_counts = [(100, 0), (3, 5000), (5000, 2000)]
    first, second = run_ranks(2, reduce_and_count, key_counts)

    assert first == second and [calls for _, calls in first] == [1, 2, 2]
    for counts, (merged, _) in zip(key_counts, first, strict=True):
        values = [[0.1 * index + rank for rank in (0, 1) if index < counts[rank]] for index in range(max(counts))]
        assert merged == {f"rewards/é{index}": ("sum", sum(each), len(each)) for index, each in enumerate(values)}
