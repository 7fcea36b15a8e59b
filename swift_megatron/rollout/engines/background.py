"""What asynchronous training asks of a sampler that works while the trainer does."""

from typing import Protocol, runtime_checkable

from swift_megatron.rollout.engines.interface import Request, SamplingParams
from swift_megatron.types import CompletionOutput, TurnRequest


class BackgroundSampler(Protocol):
    """The coroutines run on one event loop of rank 0, off the main thread, and use no collective.

    A version is the number of optimizer steps behind some weights. Each output has `versions`. The coroutines outlast
    the loss of a server, and raise `RunError` once none is left.
    """

    def capture(self, version: int) -> None:
        """Collective and quick, on the main thread: keep a copy of the present weights. Versions only rise."""

    async def load(self, version: int) -> None:
        """Sample with that captured version from here on, and discard the older ones. Calls never overlap.

        In the long-tail mode, open requests go on under the new weights. Otherwise none is open.
        """

    async def complete(self, request: Request, params: SamplingParams) -> list[CompletionOutput]:
        """The completions of one prompt. Cancelling it aborts them."""

    async def turn(self, request: TurnRequest, params: SamplingParams) -> CompletionOutput:
        """One turn of an episode. Raises `LimitReached` if the servers have no room for it."""


@runtime_checkable
class OffersBackground(Protocol):
    def background(self, *, in_flight: bool) -> BackgroundSampler:
        """Collective. From here on only `close` is called on the sampler itself, once that loop's work is cancelled."""
