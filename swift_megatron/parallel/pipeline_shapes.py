"""The shapes that a pipeline stage will receive, known from the plan so that no stage has to be told them."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor

from swift_megatron.errors import RunError
from swift_megatron.parallel.layout import Layout

Shape = tuple[int, ...]


class PlannedShapes:
    """One run of a schedule on one stage, given the shape in which each micro-batch crosses between stages."""

    def __init__(self, shapes: Sequence[Shape], layout: Layout, stage: int) -> None:
        def in_order(chunks: int) -> deque[Shape]:
            # The interleaved schedule takes a group of micro-batches through each chunk before the next group.
            groups = (shapes[start : start + layout.pp] for start in range(0, len(shapes), layout.pp))
            return deque(shape for group in groups for _ in range(chunks) for shape in group)

        # The model's first chunk has no stage before it, and its last none behind it.
        before, behind = layout.vpp - (stage == 0), layout.vpp - (stage == layout.pp - 1)
        self._from_previous, self._from_next, self._to_next = in_order(before), in_order(behind), in_order(behind)

    def exchange(self, sent_on: Tensor | None, from_previous: bool, from_next: bool) -> tuple[Shape, Shape]:
        # The receiver would wait for ever, or read a part of the tensor as all of it.
        if sent_on is not None and sent_on.shape != (planned := self._to_next.popleft()):
            raise RunError(f"A pipeline stage was to send a tensor of shape {planned}, not {tuple(sent_on.shape)}.")
        return self._from_previous.popleft() if from_previous else (), self._from_next.popleft() if from_next else ()


planned_shapes: ContextVar[PlannedShapes | None] = ContextVar("planned_shapes", default=None)


@contextlib.contextmanager
def following(plan: PlannedShapes | None) -> Iterator[None]:
    """Without a plan, the stages exchange each shape and wait for it."""
    token = planned_shapes.set(plan)
    try:
        yield
    finally:
        planned_shapes.reset(token)
