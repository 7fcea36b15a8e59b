"""Where a rank's weights and optimizer state lie in whole tensors with Hugging Face names."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weight_table import Piece


@dataclass(frozen=True, eq=False)
class Block:
    """`data` is a view of live memory, at `offset` in the whole tensor `key`. Of its copies, one is `written`."""

    key: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    data: Tensor
    written: bool


def weight_blocks(role: str, model: ShardedModel) -> Iterator[Block]:
    """What training changes: every weight, or an adapter's."""
    for piece in model.trainable_pieces:
        key = f"{role}/weights/{stored_name(model, piece)}"
        if piece.local.numel():
            yield Block(key, piece.shape, piece.offset, piece.local, writes_copy(model, piece))


def stored_name(model: ShardedModel, piece: Piece) -> str:
    return model.peft_name(piece) if model.recipe.adapter else piece.name


def writes_copy(model: ShardedModel, piece: Piece) -> bool:
    """Data-parallel ranks share out the tensors that all of them hold."""
    copies = model.topology.expert_dp if piece.expert else model.topology.dp_cp
    return not piece.duplicate and zlib.crc32(piece.name.encode()) % copies.size() == copies.rank()


def flat_blocks(key: str, piece: Piece, flat: Tensor, first: int, written: bool) -> Iterable[Block]:
    """The part of `piece` within `flat`, which has one value for each element of its parameter from `first` on."""
    width = math.prod(piece.parameter.shape[1:])
    base = piece.rows.start * width
    start, stop = max(first, base), min(first + flat.numel(), piece.rows.stop * width)
    dimensions = len(piece.shape)
    for row, column, rows, columns in rectangles(start - base, stop - base, width):
        at = base + row * width + column - first
        offset = tuple(origin + shift for origin, shift in zip(piece.offset, (row, column)[:dimensions], strict=True))
        yield Block(
            key, piece.shape, offset, flat[at : at + rows * columns].view((rows, columns)[:dimensions]), written
        )


def rectangles(start: int, stop: int, width: int) -> Iterator[tuple[int, int, int, int]]:
    """A range of a row-major matrix as (row, column, rows, columns): a row's end, whole rows, and a row's start."""
    while start < stop:
        row, column = divmod(start, width)
        rows = 1 if column else max(1, (stop - start) // width)
        columns = min(width - column, stop - start)
        yield row, column, rows, columns
        start += rows * columns
