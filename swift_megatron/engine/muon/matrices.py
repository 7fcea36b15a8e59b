"""Which tensors take Muon, and the whole matrices that they form. No layout changes either."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from swift_megatron.models.blocks.base import Shape, WeightMap


class Matrix(NamedTuple):
    rows: int
    columns: int
    name: str

    @property
    def elements(self) -> int:
        return self.rows * self.columns


class Band(NamedTuple):
    """Rows of a Hugging Face tensor that are rows of one matrix. In a stack, each matrix's follow the one before.

    Attributes:
        start, stop: Which of the tensor's they are.
        first_row: Where they start in the matrix.
    """

    start: int
    stop: int
    matrix: Matrix
    first_row: int = 0


def takes_muon(mapped: WeightMap) -> bool:
    """Weight matrices do, and stacks of experts. Embeddings, heads, biases, norms and convolutions take Adam."""
    name, shape = next(iter(mapped.shapes.items()))
    if mapped.buffer or mapped.kind in ("embedding", "table", "head") or name.endswith("bias"):
        return False
    # A hosted model's experts are bare parameters, and so is the decay of a state-space layer.
    return len(shape) in (2, 3) if "expert" in mapped.path else len(shape) == 2 and name.endswith("weight")


def whole(name: str, shape: Shape) -> list[Band]:
    """A tensor that is one matrix, or a stack of them."""
    *stack, rows, columns = shape
    return _sections(name, [rows] * (stack[0] if stack else 1), columns)


def bands_of(mapped: WeightMap, expert: int, *, split_qkv: bool) -> Iterator[tuple[str, list[Band]]]:
    """Each of its tensors by name. A projection is a matrix of its own, even if a file or Megatron fuses it."""
    shapes = mapped.shapes_of(expert)
    first, (*_, columns) = next(iter(shapes.items()))
    if not split_qkv and mapped.path.endswith("linear_qkv.weight"):
        *starts, total = accumulate((shape[0] for shape in shapes.values()), initial=0)
        for (name, shape), start in zip(shapes.items(), starts, strict=True):
            yield name, [Band(0, shape[0], Matrix(total, columns, first), start)]
        return
    for name, shape in shapes.items():
        fused = mapped.sections and name == first
        yield name, _sections(name, list(mapped.sections), columns) if fused else whole(name, shape)


def _sections(name: str, counts: list[int], columns: int) -> list[Band]:
    return [
        Band(stop - rows, stop, Matrix(rows, columns, f"{name}[{index}]"))
        for index, (rows, stop) in enumerate(zip(counts, accumulate(counts), strict=True))
    ]
