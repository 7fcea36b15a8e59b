"""What the run in the requested layout leaves for the others: small values in memory, whole tensors on disk."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from torch import Tensor

from swift_megatron.models.files.tensor_files import TensorFiles, TensorInfo, write_tensors
from swift_megatron.rollout.collector import Group

Kind = Literal["weights", "gradients"]


@dataclass
class Recording:
    """A role names a trained model: "policy", and for PPO "critic". Only rank 0 has the files.

    Attributes:
        rollouts: Every draw of completions with its rewards, in order.
        plans: For each step, the units in each round of micro-batches that the data-parallel ranks ran together.
        scores: For each step and role, the log-prob or value of every scored token.
        lines: Each step's metrics.
    """

    folder: Path
    rollouts: list[list[Group]] = field(default_factory=list)
    plans: dict[int, list[list[int]]] = field(default_factory=dict)
    scores: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    lines: list[dict[str, float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def write(
        self, kind: Kind, step: int, role: str, infos: Sequence[TensorInfo], tensors: Iterable[tuple[str, Tensor]]
    ) -> None:
        write_tensors(self.folder, f"{kind}-{step}-{role}", infos, tensors)

    def read(self, kind: Kind, step: int, role: str) -> TensorFiles:
        """The trained weights that a step ran with, or their gradients before clipping."""
        return TensorFiles(self.folder, f"{kind}-{step}-{role}")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)
