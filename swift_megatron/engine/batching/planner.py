"""Partitions a step's pack groups into micro-batches. Pure, so every rank derives one plan without talking."""

from collections.abc import Sequence
from dataclasses import dataclass

from swift_megatron.config import TrainConfig
from swift_megatron.data.packing import pack_tightly, spread_evenly

_Bins = list[list[int]]
# The tokens that one row of `--micro_batch_size` stands for in a multi-turn run, and the room beside a longer episode.
_TOKENS_OF_A_ROW, _HEADROOM = 4096, 1.25


@dataclass(frozen=True)
class StepPlan:
    """`micro_batches[rank][k]` holds the indices of the pack groups in a micro-batch; an empty tuple is filler."""

    micro_batches: tuple[tuple[tuple[int, ...], ...], ...]


def plan_step(
    sizes: Sequence[int], *, ranks: int, micro_batch_size: int, max_tokens: int | None = None, multiple_of: int = 1
) -> StepPlan:
    """Give every data-parallel rank the same number of micro-batches, a positive multiple of `multiple_of`.

    Args:
        sizes: Tokens in each pack group.
        micro_batch_size: Pack groups in a micro-batch, when there is no token budget.
        max_tokens: Token budget of a micro-batch. A pack group above it sits alone.
    """
    pack_groups = range(len(sizes))
    if max_tokens is None:
        runs = [list(pack_groups[start : start + micro_batch_size]) for start in pack_groups[::micro_batch_size]]
        count = _count_per_rank(len(runs), ranks, multiple_of)
        shares = [runs[rank::ranks] for rank in range(ranks)]
    else:
        sizes = [int(size) for size in sizes]
        tight = pack_tightly(sizes, pack_groups, max_tokens)
        count = _count_per_rank(len(tight), ranks, multiple_of)
        shares = _balance(sizes, tight, ranks, count, max_tokens)
    return StepPlan(
        tuple(tuple(tuple(sorted(batch)) for batch in batches) + ((),) * (count - len(batches)) for batches in shares)
    )


def episode_budget(config: TrainConfig, largest_episode: int) -> int:
    """The tokens in a micro-batch of episodes that share, where `--max_tokens_per_microbatch` does not say.

    A row stands for a length that the flags allow any row to have, or for little more than must fit in any case.
    """
    allowed = min(_TOKENS_OF_A_ROW, (config.max_length or _TOKENS_OF_A_ROW) + config.max_completion_length)
    return config.micro_batch_size * max(allowed, int(_HEADROOM * largest_episode))


def _count_per_rank(batches: int, ranks: int, multiple_of: int) -> int:
    return max(1, -(-batches // (ranks * multiple_of))) * multiple_of


def _balance(sizes: Sequence[int], tight: _Bins, ranks: int, count: int, budget: int) -> list[_Bins]:
    """Even out the ranks' tokens, but never at the price of one more micro-batch."""
    shares = [_split(sizes, share, count, budget) for share in spread_evenly(sizes, range(len(sizes)), ranks)]
    if all(len(batches) <= count for batches in shares):
        return shares
    loads = [sum(sizes[pack_group] for pack_group in batch) for batch in tight]
    return [[tight[number] for number in share] for share in spread_evenly(loads, range(len(tight)), ranks, count)]


def _split(sizes: Sequence[int], share: list[int], count: int, budget: int) -> _Bins:
    """Equal micro-batches keep a pipeline busy; tight ones are the fallback when those overflow."""
    even = spread_evenly(sizes, share, count)
    if all(len(batch) == 1 or sum(sizes[pack_group] for pack_group in batch) <= budget for batch in even):
        return even
    return pack_tightly(sizes, share, budget)
