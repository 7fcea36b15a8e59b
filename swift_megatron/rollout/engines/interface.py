"""What a trainer asks of a sampler."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from swift_megatron.types import CompletionOutput, Image, Tokens, TurnRequest

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from swift_megatron.models.model import ShardedModel
    from swift_megatron.models.routed_layers import RoutedLayers

# A prompt stays until its slowest completion ends, so a full batch holds more groups than would fit it whole.
PROMPT_SLACK = 3
# The share of a GPU that a colocated vLLM leaves for what comes later and outside torch, such as NCCL's buffers.
VLLM_HEADROOM = 0.1


@dataclass(frozen=True)
class SamplingParams:
    """How to sample tokens. A temperature of 0 is greedy; a `top_k` of 0 or less is off.

    Attributes:
        eos_ids: Every id that ends a completion.
        vocab_size: Ids from this one up are unknown to the tokenizer and are never sampled.
        stop_length: Given a completion's ids, how many it takes to finish a stop word; None if they hold none.
            A sampler may use it to end early. `cut` is applied to whatever it returns.
        routing: If set, each completion comes with its `routed_experts`, in these layers.
        banned_ids: Never sampled, as the placeholders of images. Like the filters, this changes no log-prob.
    """

    max_tokens: int
    eos_ids: tuple[int, ...]
    vocab_size: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop_length: Callable[[Sequence[int]], int | None] | None = None
    routing: RoutedLayers | None = None
    banned_ids: tuple[int, ...] = ()

    def cut(self, completion: CompletionOutput) -> CompletionOutput:
        """The completion up to the end of its first stop word."""
        length = self.stop_length(completion.tokens.tolist()) if self.stop_length else None
        if length is None:
            return completion
        return completion.first(length, truncated=False)


@dataclass(frozen=True, eq=False)
class Request:
    """A prompt, the number of completions wanted, and the seed that decides them.

    Attributes:
        max_tokens: At most the parameters'. The caller discards any tokens beyond it, so a sampler may stop there.
        routed_from: The prompt's first token whose routed experts are wanted.
        images: Those whose ids are in the prompt.
    """

    prompt: Tokens
    count: int
    seed: int
    max_tokens: int | None = None
    routed_from: int = 0
    images: tuple[Image, ...] = ()


class Policy(Protocol):
    """The model that samples: a `Learner`, or one without an optimizer."""

    @property
    def model(self) -> ShardedModel: ...

    @property
    def chunks(self) -> Sequence[nn.Module]: ...

    def sync_params(self) -> None: ...


class PolicyWeights(Protocol):
    """The policy's current weights under Hugging Face names, with any adapter merged in once.

    `stream` and `save` are collective: every rank calls them and runs the stream to its end.
    """

    def describe(self) -> list[tuple[str, torch.dtype, tuple[int, ...]]]:
        """Name, dtype and shape of each tensor, in the order of `stream`."""

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole tensor in turn, on every rank."""

    def save(self, folder: Path) -> None:
        """Write safetensors files, complete on return."""


class Sampler(Protocol):
    """Every method is collective: all ranks call it with the same arguments and get the same result."""

    def sync(self) -> None:
        """Make the next `generate` use the policy's current weights."""

    def generate(self, requests: Sequence[Request], params: SamplingParams) -> list[list[CompletionOutput]]:
        """The completions of each request, in order."""

    def close(self) -> None: ...


class InferenceEngine(Protocol):
    """Samples the turns of one rollout's episodes, each as soon as it is asked for. Every rank has one."""

    async def generate(self, request: TurnRequest) -> CompletionOutput:
        """On a replica leader's event loop. The caller cuts the turn at its stop words."""

    def release(self, episode: int) -> None:
        """On that loop: the episode will ask for no more turns."""

    def serve(self, done: Future[Any]) -> None:
        """Collective, on the main thread. Returns once every rank's `done` is, and leaves nothing cached.

        If sampling fails or is given up, this raises, and the turns that were asked for stay pending.
        """


@runtime_checkable
class OffersEngine(Protocol):
    """A sampler that can do better for episodes than one `generate` after another."""

    def engine(self, params: SamplingParams) -> InferenceEngine:
        """Collective."""


class TurnBatcher(Protocol):
    """The core of an engine whose ranks sample together: all ranks make the same calls and get the same results."""

    def add(self, ticket: int, request: TurnRequest) -> None: ...

    def step(self) -> dict[int, CompletionOutput]:
        """Work a little, so that new turns can join soon. Returns the turns that ended, by ticket."""

    def cancel(self, ticket: int) -> None:
        """Nobody waits for the turn any longer."""

    def release(self, episode: int) -> None:
        """The episode has no turns left, and will ask for none."""

    def close(self) -> None:
        """Forget all turns, finished or not."""
