"""Copies of the policy's trained weights in host memory, for episodes that outlast a step."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor, nn


class OlderWeights:
    """Each rank keeps its own shards, so nothing here is collective."""

    def __init__(self, chunks: Sequence[nn.Module]) -> None:
        trained = dict.fromkeys(each for chunk in chunks for each in chunk.parameters() if each.requires_grad)
        self._live: list[Tensor] = [each.detach() for each in trained]
        self._copies: dict[int | None, list[Tensor]] = {}

    def __contains__(self, version: int | None) -> bool:
        return version in self._copies

    def keep_only(self, versions: Collection[int | None]) -> None:
        self._copies = {version: copy for version, copy in self._copies.items() if version in versions}

    def keep_present(self, version: int) -> None:
        """Before they change."""
        if version not in self._copies:
            self._copies[version] = [each.to("cpu", copy=True) for each in self._live]

    @contextlib.contextmanager
    def swapped_in(self, version: int | None) -> Iterator[None]:
        """In place, since CUDA graphs and the optimizer's buffers know the weights by their addresses.

        A version without a copy is the present one.
        """
        self._exchange(version)
        try:
            yield
        finally:
            self._exchange(version)

    @torch.no_grad()
    def _exchange(self, version: int | None) -> None:
        copies = self._copies.get(version, [])
        for index, live in enumerate(self._live if copies else ()):
            other, copies[index] = copies[index], live.to("cpu", copy=True)
            live.copy_(other)
