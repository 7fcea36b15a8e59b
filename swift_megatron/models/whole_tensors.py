"""Puts pieces together into whole tensors, one at a time, so that no rank ever holds the model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from swift_megatron.models.adapter import factor_name
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.tensor_files import TensorInfo, write_tensors
from swift_megatron.models.weight_table import Piece
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.topology import Topology


class WholeTensors:
    """Every method, the constructor included, is collective."""

    def __init__(self, pieces: Sequence[Piece], topology: Topology, name: Callable[[Piece], str] | None = None) -> None:
        self._topology = topology
        self._own: dict[str, list[Piece]] = defaultdict(list)
        for piece in pieces:
            copies = topology.expert_dp if piece.expert else topology.dp_cp
            if not piece.duplicate and copies.rank() == 0:
                self._own[name(piece) if name else piece.name].append(piece)
        own = {key: (held[0].parameter.dtype, held[0].shape) for key, held in self._own.items()}
        self.infos = {key: info for infos in gather_objects(own) for key, info in infos.items()}

    def describe(self) -> list[TensorInfo]:
        in_layer_order = sorted(self.infos, key=lambda key: re.sub(r"\d+", lambda number: number[0].zfill(6), key))
        return [(key, *self.infos[key]) for key in in_layer_order]

    def gather(self, name: str) -> Tensor:
        return self.assemble(name, self.infos[name][0], lambda piece: piece.local)

    def assemble(self, name: str, dtype: torch.dtype, value: Callable[[Piece], Tensor]) -> Tensor:
        whole = torch.zeros(self.infos[name][1], dtype=dtype, device=self._topology.device)
        for piece in self._own.get(name, ()):
            whole[piece.block] = value(piece)
        if self._topology.layout.world > 1:
            # One rank holds each byte and the rest hold 0, so a sum of bytes keeps every bit.
            dist.all_reduce(whole.view(torch.uint8))
        return whole

    def stream(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.gather(name)) for name, _, _ in self.describe())

    def save(self, folder: Path, stem: str = "model") -> None:
        tensors = self.stream()
        if self._topology.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            write_tensors(folder, stem, self.describe(), tensors)
        for _ in tensors:
            pass
        dist.barrier()


class MergedWeights(WholeTensors):
    """A model's tensors as transformers names them, with its adapter added in."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__(model.pieces, model.topology)
        self._factors = WholeTensors(model.lora_pieces, model.topology)
        self._scale = model.recipe.adapter.scale if model.recipe.adapter else 0.0

    def gather(self, name: str) -> Tensor:
        whole = super().gather(name)
        a, b = (factor_name(name.removesuffix(".weight"), factor) for factor in "AB")
        if a not in self._factors.infos:
            return whole
        factors = (self._factors.gather(factor).float() for factor in (b, a))
        return whole.float().addmm_(*factors, alpha=self._scale).to(whole.dtype)
