"""Muon on the shares of Megatron's distributed optimizer.

Momentum and weight decay act on each element alone, so a rank applies them to its own share. Only the orthogonalisation
needs a whole matrix. Its pieces travel to one rank of the pipeline stage, and the pieces of the update travel back.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.engine.muon.matrices import Band, Matrix, bands_of, takes_muon, whole
from swift_megatron.engine.muon.newton_schulz import orthogonalise, scale_factor
from swift_megatron.engine.muon.plan import ROUND_ELEMENTS, Piece, Route, plan_rounds, workspace_bytes
from swift_megatron.engine.shares import Share
from swift_megatron.models.lora.adapter import PEFT_PREFIX
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.vision.spec import Part
from swift_megatron.models.weights.flat_ranges import shard_boxes


class _Held(NamedTuple):
    """A piece is the elements of `master` from `start` on."""

    master: Tensor
    start: int


class _Round(NamedTuple):
    """This rank's part in one.

    Attributes:
        batches: The matrices that it orthogonalises, by shape and learning rate.
        local: The pieces of them that it holds itself.
        incoming: For each rank, the pieces of them that that rank holds.
        outgoing: For each rank, the pieces here of the matrices which that rank orthogonalises.
        exchanges: Whether anything passes between any two ranks.
    """

    batches: list[list[Matrix]]
    local: list[Piece]
    incoming: list[list[Route]]
    outgoing: list[list[Route]]
    exchanges: bool


class Muon:
    """The constructor and `step` are collective within a pipeline stage.

    Attributes:
        momenta: For each master weight that takes Muon.
        workspace_bytes: About what `step` allocates.
    """

    def __init__(self, model: ShardedModel, config: TrainConfig, shares: Iterable[Share]) -> None:
        self._config, self._device = config, model.topology.device
        # Dense weights and experts are spread over the same ranks, each in their own way.
        self._stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        self._held = dict(_held_pieces(model, config, {share.parameter: share for share in shares}))
        masters = dict.fromkeys(each.master for each in self._held.values())
        self.momenta = {master: torch.zeros_like(master) for master in masters}
        self._architecture = model.architecture
        self._parts = {each.master: self._part_of(piece.matrix) for piece, each in self._held.items()}
        held = [list(self._held)] * self._stage.size()
        if len(held) > 1:
            dist.all_gather_object(held, list(self._held), self._stage)
        self._rounds = [self._own_part(each.routes) for each in plan_rounds(held, ROUND_ELEMENTS)]
        sizes = [matrix.elements for matrix in {piece.matrix for pieces in held for piece in pieces}]
        self.workspace_bytes = workspace_bytes(max(sizes, default=0), sum(sizes))

    def step(self, lr: Mapping[Part, float]) -> None:
        """The masters have their gradients, unscaled and clipped. With Nesterov's momentum those are overwritten."""
        config, directions = self._config, self.momenta
        if self.momenta:
            masters, momenta = list(self.momenta), list(self.momenta.values())
            gradients = [master.grad for master in masters if master.grad is not None]
            torch._foreach_lerp_(momenta, gradients, 1 - config.muon_momentum)
            if config.muon_use_nesterov:
                torch._foreach_lerp_(gradients, momenta, config.muon_momentum)
                directions = dict(zip(masters, gradients, strict=True))
            torch._foreach_mul_(masters, [1 - lr[self._parts[each]] * config.weight_decay for each in masters])
        for each in self._rounds:
            self._update(each, directions, lr)

    def _part_of(self, matrix: Matrix) -> Part:
        return self._architecture.part_of(matrix.name.removeprefix(PEFT_PREFIX))

    def _own_part(self, routes: list[Route]) -> _Round:
        rank, ranks = self._stage.rank(), range(self._stage.size())
        part = _Round([], [], [[] for _ in ranks], [[] for _ in ranks], any(r.holder != r.owner for r in routes))
        by_shape: dict[tuple[int, int, Part], list[Matrix]] = defaultdict(list)
        for matrix in dict.fromkeys(route.piece.matrix for route in routes if route.owner == rank):
            by_shape[matrix.rows, matrix.columns, self._part_of(matrix)].append(matrix)
        part.batches.extend(by_shape.values())
        for route in routes:
            if route.holder == route.owner == rank:
                part.local.append(route.piece)
            elif route.owner == rank:
                part.incoming[route.holder].append(route)
            elif route.holder == rank:
                part.outgoing[route.owner].append(route)
        return part

    def _update(self, part: _Round, directions: dict[Tensor, Tensor], lr: Mapping[Part, float]) -> None:
        stacks = [torch.empty(len(batch), *batch[0][:2], device=self._device) for batch in part.batches]
        matrices = {
            matrix: values
            for batch, stack in zip(part.batches, stacks, strict=True)
            for matrix, values in zip(batch, stack, strict=True)
        }

        def in_matrix(piece: Piece) -> Tensor:
            rows = matrices[piece.matrix].narrow(0, piece.row, piece.rows)
            return rows.narrow(1, piece.column, piece.columns)

        def in_share(piece: Piece, *, direction: bool = False) -> Tensor:
            master, start = self._held[piece]
            flat = (directions[master] if direction else master).view(-1)
            return flat.narrow(0, start, piece.elements).view(piece.rows, piece.columns)

        for piece in part.local:
            in_matrix(piece).copy_(in_share(piece, direction=True))
        if part.exchanges:
            sent = [[in_share(each.piece, direction=True) for each in routes if each.read] for routes in part.outgoing]
            self._exchange(sent, [[in_matrix(each.piece) for each in routes if each.read] for routes in part.incoming])
        for batch, stack in zip(part.batches, stacks, strict=True):
            self._replace_by_update(stack, lr[self._part_of(batch[0])])
        for piece in part.local:
            in_share(piece).add_(in_matrix(piece))
        if part.exchanges:
            sent = [[in_matrix(each.piece) for each in routes] for routes in part.incoming]
            self._exchange(sent, [[in_share(each.piece) for each in routes] for routes in part.outgoing], add=True)

    def _replace_by_update(self, stack: Tensor, lr: float) -> None:
        config = self._config
        scale = scale_factor(stack.shape[1], stack.shape[2], config.muon_scale_mode) * config.muon_extra_scale_factor
        settings = config.muon_coefficient_type, config.muon_num_ns_steps, config.muon_fp32_matmul_prec
        stack.copy_(orthogonalise(stack, *settings)).mul_(-lr * scale)

    def _exchange(self, sent: list[list[Tensor]], targets: list[list[Tensor]], *, add: bool = False) -> None:
        """Send each rank its tensors, and write or add what each rank sends to its targets."""
        sizes = [[sum(map(Tensor.numel, tensors)) for tensors in side] for side in (sent, targets)]
        leaving, arriving = (torch.empty(sum(each), device=self._device) for each in sizes)
        for tensor, place in _places(sent, leaving):
            place.copy_(tensor)
        dist.all_to_all_single(arriving, leaving, sizes[1], sizes[0], group=self._stage)
        for tensor, place in _places(targets, arriving):
            (tensor.add_ if add else tensor.copy_)(place)


def _places(by_rank: Sequence[Sequence[Tensor]], buffer: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    start = 0
    for tensor in (tensor for tensors in by_rank for tensor in tensors):
        yield tensor, buffer.narrow(0, start, tensor.numel()).view(tensor.shape)
        start += tensor.numel()


def _held_pieces(
    model: ShardedModel, config: TrainConfig, shares: dict[Tensor, Share]
) -> Iterator[tuple[Piece, _Held]]:
    bands: dict[str, list[Band]] = {}
    for mapped in filter(takes_muon, model.architecture.weights()):
        for expert in range(mapped.experts or 1):
            bands.update(bands_of(mapped, expert, split_qkv=config.muon_split_qkv))
    bands |= {shard.name: whole(shard.name, shard.shape) for shard in model.lora_shards if len(shard.shape) == 2}
    for shard in model.trainable_shards:
        if shard.name not in bands or shard.parameter not in shares:
            continue
        _, master, first = shares[shard.parameter]
        for start, offset, sizes in shard_boxes(shard, first, master.numel()):
            # A stack is never split along its rows or columns, so a box of it is a run of rows too.
            top = offset[0] * shard.shape[1] + offset[1] if len(offset) == 3 else offset[0]
            bottom, columns = top + math.prod(sizes[:-1]), sizes[-1]
            for band in bands[shard.name]:
                if (row := max(top, band.start)) < (stop := min(bottom, band.stop)):
                    piece = Piece(band.matrix, band.first_row + row - band.start, offset[-1], stop - row, columns)
                    yield piece, _Held(master, start + (row - top) * columns)
