"""Where each piece of a model starts: in an adapter's file, in the model's files, or at a seeded random value."""

import zlib

import torch
from torch import Tensor

from swift_megatron.models.peft_format import stored_names
from swift_megatron.models.recipe import Recipe
from swift_megatron.models.weight_table import Piece


class InitialValues:
    def __init__(self, recipe: Recipe, seed: int) -> None:
        self._recipe, self._seed = recipe, seed
        adapter = recipe.adapter
        self._in_adapter = stored_names(adapter, recipe.architecture) if adapter and adapter.folder else {}

    def of(self, piece: Piece) -> Tensor:
        recipe = self._recipe
        if recipe.adapter and piece.name in self._in_adapter:
            return recipe.adapter.files.read(self._in_adapter[piece.name], piece.block)
        name = recipe.stored_name(piece.name)
        if name not in recipe.files.shapes:
            return self._fresh(piece)[piece.block]
        if recipe.files.shapes[name] == piece.shape:
            return recipe.files.read(name, piece.block)
        # Tokens added to the vocabulary start at the mean of the known ones.
        known = recipe.files.read(name)
        added = known.float().mean(0).to(known.dtype).expand(piece.shape[0] - len(known), -1)
        return torch.cat([known, added])[piece.block]

    def _fresh(self, piece: Piece) -> Tensor:
        """A whole new factor or scalar head, seeded by its name so that no layout changes it."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {piece.name}".encode()))
        whole = torch.zeros(piece.shape)
        if piece.name.endswith("lora_B.weight"):
            return whole
        if piece.name.endswith("lora_A.weight"):
            bound = piece.shape[1] ** -0.5
            return whole.uniform_(-bound, bound, generator=generator)
        return whole.normal_(std=self._recipe.architecture.hf_config.initializer_range, generator=generator)
