"""A model spread over the ranks: its chunks here, and the pieces of whole tensors that they hold."""

import torch
from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.models.adapter import Adapter
from swift_megatron.models.build import build_chunks
from swift_megatron.models.initial_values import InitialValues
from swift_megatron.models.lora import attach_lora, keep_bias_gradient
from swift_megatron.models.peft_format import file_name
from swift_megatron.models.recipe import Recipe
from swift_megatron.models.weight_table import Piece, Placement, mark_sharding, placements
from swift_megatron.parallel.topology import Topology


class ShardedModel:
    """Building one is collective.

    Attributes:
        pieces: This rank's pieces of the base model's tensors.
        lora_pieces: Its pieces of the adapter's A and B.
    """

    def __init__(
        self,
        recipe: Recipe,
        config: TrainConfig,
        topology: Topology,
        dtype: torch.dtype,
        *,
        trainable: bool,
        lender: "ShardedModel | None" = None,
    ) -> None:
        """With a `lender` built from the same files, its frozen weights are used here too, not copied."""
        self.recipe, self.topology, self.dtype = recipe, topology, dtype
        self.architecture = recipe.architecture
        self.chunks = build_chunks(self.architecture, config, topology, dtype, trainable=trainable)
        for placement in self._placements():
            for piece in placement.pieces():
                piece.parameter.requires_grad_(trainable and recipe.trains(piece.name))
        borrowed = self._borrow(lender) if lender and lender.recipe.folder == recipe.folder else set()
        placed = self._placements()
        self.pieces = [piece for placement in placed for piece in placement.pieces()]
        self.lora_pieces: list[Piece] = []
        if recipe.adapter:
            self._attach(recipe.adapter, placed, getattr(torch, config.lora_dtype) if config.lora_dtype else dtype)
        for chunk in self.chunks:
            chunk.to(topology.device).train(trainable)
        for placement in placed:
            if placement.split == "vocabulary" and placement.weight not in borrowed:
                placement.weight.data[placement.parts[0].runs[0][2] :] = 0
        values = InitialValues(recipe, config.seed)
        for piece in self.pieces + self.lora_pieces:
            if piece.parameter not in borrowed:
                piece.local.copy_(values.of(piece))
                mark_sharding(piece)
        for piece in self.lora_pieces:
            piece.parameter.requires_grad_(trainable)

    @property
    def trainable_pieces(self) -> list[Piece]:
        return [piece for piece in self.pieces + self.lora_pieces if piece.parameter.requires_grad]

    def peft_name(self, piece: Piece) -> str:
        """The name of a piece's tensor in a PEFT adapter file."""
        return file_name(piece.name, self.recipe.coverage.adapted, self.architecture)

    def _placements(self) -> list[Placement]:
        return [placement for chunk in self.chunks for placement in placements(chunk, self.topology)]

    def _borrow(self, lender: "ShardedModel") -> set[Tensor]:
        """Take the lender's parameter wherever both models hold the same block of the files and neither changes it."""
        frozen = {
            (piece.name, piece.shape, piece.offset): piece.parameter
            for piece in lender.pieces
            if not piece.parameter.requires_grad and piece.name not in lender.recipe.coverage.trained
        }
        borrowed: set[Tensor] = set()
        for placement in self._placements():
            leaves = {parameter: leaf for leaf, parameter in placement.module.named_parameters(recurse=False)}
            for piece in list(placement.pieces()):
                lent = frozen.get((piece.name, piece.shape, piece.offset))
                changes = piece.parameter.requires_grad or piece.name in self.recipe.coverage.trained
                if lent is not None and not changes:
                    setattr(placement.module, leaves[piece.parameter], lent)
                    borrowed.add(lent)
        return borrowed

    def _attach(self, adapter: Adapter, placed: list[Placement], dtype: torch.dtype) -> None:
        for placement in placed:
            keep_bias_gradient(placement.module)
            adapted = [parts for parts in placement.projections if parts[0].name in self.recipe.coverage.adapted]
            if adapted:
                for factors in attach_lora(placement, adapted, adapter, dtype, self.topology.layout.sequence_parallel):
                    self.lora_pieces += factors.pieces()
