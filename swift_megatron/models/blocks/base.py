"""What a block says about itself: how Megatron builds it, its tensors, its cache and its cost."""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from swift_megatron.models.blocks.cache import KVSpec

Shape = tuple[int, ...]
# A table is a hosted model's further embedding, such as that of positions.
Kind = Literal["embedding", "table", "head", "norm", "linear", "router", "expert", "gate", "convolution"]
Split = Literal["whole", "rows", "columns", "vocabulary"]
# The flag of a parallel size, a count that it must divide, and what is counted.
Divided = tuple[str, int, str]
TP = "tensor_model_parallel_size"


@dataclass(frozen=True)
class WeightMap:
    """A Megatron parameter or buffer, and the Hugging Face tensors that it joins along its first axis.

    Attributes:
        shapes: Each Hugging Face tensor's name and full shape.
        split: How TP, or ETP for experts, shards each of them: not at all, or along the first or the second axis.
        groups: Above 0, the tensors take turns, with one run of rows for each of this many groups.
        experts: Above 0, a rank stacks its share of this many, and each name has an `{expert}` field.
        buffer: Whether it is no parameter, and so never gets a gradient.
        sections: The row counts of the projections that the first tensor joins, such as q, k and v. Each is sharded,
            and takes its turns, as a tensor of its own would.
    """

    path: str
    shapes: Mapping[str, Shape]
    kind: Kind
    split: Split = "whole"
    groups: int = 0
    experts: int = 0
    buffer: bool = False
    sections: tuple[int, ...] = ()

    def shapes_of(self, expert: int) -> dict[str, Shape]:
        return {name.format(expert=expert): shape for name, shape in self.shapes.items()}


class StateSpec(NamedTuple):
    """What a sampler stores of a text for a recurrent layer, whatever its length, over all TP ranks.

    Attributes:
        history: How many of its last inputs the convolution needs, each with `channels` for every key head.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    history: int
    channels: int

    def shapes(self, tp: int) -> tuple[Shape, Shape]:
        """On one rank: of those inputs, which have the model's dtype, and of the fp32 state."""
        inputs = self.history, self.key_heads // tp, self.channels
        return inputs, (self.value_heads // tp, self.key_dim, self.value_dim)

    def nbytes(self, tp: int, itemsize: int) -> int:
        inputs, state = map(math.prod, self.shapes(tp))
        return inputs * itemsize + state * 4


@dataclass(frozen=True)
class ActivationSettings:
    """What decides, beside a block's sizes, how much autograd saves on one rank.

    Attributes:
        sequence_shards: TP under sequence parallelism, and otherwise 1.
        lora_copies: What each adapter saves for its dropout, in copies of its input.
        selective: Whether selective recompute is on.
        masks_windows: Whether attention within a window lacks a fused kernel.
        itemsize: The bytes of an element.
    """

    tp: int
    cp: int
    etp: int
    sequence_shards: int
    lora_copies: float
    selective: bool
    attention_dropout: bool
    masks_windows: bool
    itemsize: int
    on_gpu: bool = False

    def attention_backward(self, queries: float, keys: float) -> float:
        """The elements that attention's backward pass makes, given a token's own of queries and of keys."""
        keys, wide = keys * self.cp, 4 / self.itemsize
        # The gradients of the output and of the three inputs.
        gradients = 2 * queries + 2 * keys
        if self.on_gpu:
            # A kernel sums queries' gradients in fp32, and gives each head its own for keys and values. A shared
            # prefix takes copies of four tensors of the queries' size, and its keys' gradients are summed in fp32.
            return gradients + (wide + 2 + 4) * queries + wide * 2 * keys
        # A CPU takes fp32 copies of half-precision inputs, output and gradient, and sums the results in fp32.
        return gradients + (self.itemsize < 4) * wide * (4 * queries + 4 * keys)

    def linear_input(self, width: float, readers: int, *, recomputable: bool = False) -> float:
        """The saved elements of an input that `readers` Hugging Face modules multiply."""
        if self.lora_copies:
            return width * self.lora_copies * readers
        return 0 if recomputable and self.selective else width


@dataclass(frozen=True, kw_only=True)
class Block(ABC):
    """`name` is the Hugging Face module's, within its parent."""

    name: str

    @abstractmethod
    def module_spec(self, backend: Any) -> Any:
        """What Megatron builds it from. `backend` provides the linear layers."""

    @abstractmethod
    def weights(self) -> Iterable[WeightMap]:
        """Every parameter and stored buffer, named within the block and in the order in which Megatron lists them."""

    @abstractmethod
    def saved_activations(self, settings: ActivationSettings) -> float:
        """The elements that autograd saves for each token."""

    def backward_activations(self, settings: ActivationSettings) -> float:
        """The elements for each token that its backward pass makes, where those can be more than a layer saves."""
        return 0

    def flops(self) -> tuple[int, int]:
        """Of the forward matmuls: for each token, and for each pair of a query and a key."""
        return 0, 0

    def config_options(self) -> dict[str, Any]:
        """Fields of Megatron's `TransformerConfig`."""
        return {}

    def divided(self) -> Iterable[Divided]:
        return ()

    def cache(self) -> KVSpec | None:
        return None

    def state(self) -> StateSpec | None:
        return None

    def weights_at(self, path: str) -> Iterator[WeightMap]:
        """`weights`, named within the parent, which holds this block at `path`."""
        for each in self.weights():
            shapes = {f"{self.name}.{name}": shape for name, shape in each.shapes.items()}
            yield dataclasses.replace(each, path=f"{path}.{each.path}", shapes=shapes)
