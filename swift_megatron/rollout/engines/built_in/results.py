"""Gives every rank every completion, with two reads by the host however many ranks there are."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.built_in.scheduler import PartialCompletion
from swift_megatron.rollout.engines.interface import Request
from swift_megatron.types import CompletionOutput, ExpertIndices, RoutedExperts
from swift_megatron.utils.transfer import to_device


def gather_completions(
    requests: Sequence[Request],
    own: Iterable[PartialCompletion],
    device: torch.device,
    experts: Sequence[ExpertIndices] | None = None,
) -> list[list[CompletionOutput]]:
    """Collective. Each completion is in `own` on exactly one rank, so a sum over ranks is an exact gather.

    The `experts` of `own` stay on this rank.
    """
    firsts = [0, *itertools.accumulate(request.count for request in requests)]
    placed = {firsts[each.share.index] + each.member: each for each in own}
    endings = np.zeros((2, firsts[-1]), np.int64)
    for place, each in placed.items():
        endings[:, place] = len(each.tokens), each.stopped
    lengths, stopped = _sum_over_ranks(endings, device)
    bounds = [0, *itertools.accumulate(lengths.tolist())]
    samples = np.zeros((2, bounds[-1]), np.float32)
    for place, each in placed.items():
        samples[:, bounds[place] : bounds[place + 1]] = each.tokens, each.logprobs
    tokens, logprobs = _sum_over_ranks(samples, device)
    check_finite(logprobs)
    completions = [
        CompletionOutput(tokens[start:end].astype(np.int32), logprobs[start:end].copy(), truncated=not ended)
        for (start, end), ended in zip(itertools.pairwise(bounds), stopped, strict=True)
    ]
    if experts is not None:
        held = dict(zip(placed, experts, strict=True))
        completions = [replace(each, routed_experts=RoutedExperts(held.get(n))) for n, each in enumerate(completions)]
    return [completions[start:end] for start, end in itertools.pairwise(firsts)]


def check_finite(logprobs: NDArray[np.float32]) -> None:
    if not np.isfinite(logprobs).all():
        raise RunError(
            "The policy gave a log-prob that is not a finite number while sampling. Its weights may have "
            "diverged: lower --lr, or use --torch_dtype bfloat16 if float16 overflowed."
        )


def _sum_over_ranks(values: NDArray[Any], device: torch.device) -> NDArray[Any]:
    if dist.get_world_size() == 1:
        return values
    total = to_device(values, device)
    dist.all_reduce(total)
    return total.cpu().numpy()
