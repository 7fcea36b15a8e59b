"""The sampler's experts on their way from its outputs into episodes, and from there to a trainer or a checkpoint."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch.distributed as dist

from swift_megatron.engine.router_replay import decoded, encoded
from swift_megatron.errors import RunError
from swift_megatron.parallel.collectives import exchange_objects, gather_objects
from swift_megatron.rollout.episodes import Episode
from swift_megatron.types import CompletionOutput, ExpertIndices, RoutedExperts


def of_single_turn(output: CompletionOutput) -> RoutedExperts | None:
    """With a row for the last token too."""
    routed = output.routed_experts
    if routed is None or routed.indices is None:
        return routed
    return RoutedExperts(np.pad(routed.indices, [(0, 1), (0, 0), (0, 0)]))


def held_indices(episodes: Sequence[Episode]) -> dict[int, ExpertIndices]:
    """Those that this rank has, by the episode's place."""
    routed = (each.routed_experts for each in episodes)
    return {place: each.indices for place, each in enumerate(routed) if each and each.indices is not None}


def require_experts(episodes: Sequence[Episode], host_group: dist.ProcessGroup) -> None:
    """Collective. Some rank must hold those of each episode that is trained."""
    held = set(chain(*gather_objects(list(held_indices(episodes)), host_group)))
    if any(place not in held and not each.failure for place, each in enumerate(episodes)):
        raise RunError(
            "--router_replay_mode R3 needs the sampler's experts, and an episode came without them. "
            "A custom sampler or rollout source must fill `routed_experts`; R2 needs neither to."
        )


def experts_to_json(episodes: Sequence[Episode]) -> list[str | None]:
    """Collective, if any episode has experts. Only the main rank gets them."""
    if not any(each.routed_experts for each in episodes):
        return [None] * len(episodes)
    held = {place: each for part in exchange_objects({0: held_indices(episodes)}) for place, each in part.items()}
    return [encoded(held[place]) if place in held else None for place in range(len(episodes))]


def experts_from_json(text: str | None) -> RoutedExperts | None:
    return None if text is None else RoutedExperts(decoded(text))
