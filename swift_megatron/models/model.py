"""A model spread over the ranks: its chunks here, and the pieces of whole tensors that they hold."""

import zlib
from collections.abc import Iterable

import torch
from torch import Tensor

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.adapter import PEFT_PREFIX, Adapter, endings_matching
from swift_megatron.models.build import build_chunks
from swift_megatron.models.lora import attach_lora
from swift_megatron.models.recipe import EMBEDDING, HEAD, Recipe
from swift_megatron.models.tensor_files import TensorFiles
from swift_megatron.models.weight_table import Piece, Placement, mark_sharding, placements
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.parallel.topology import Topology

_NOT_LINEAR = ("layernorm", "word_embeddings", "shared_experts")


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
        self.chunks = build_chunks(self.architecture, config, topology, dtype)
        self._seed = config.seed
        borrowed = self._borrow(lender) if lender and lender.recipe.folder == recipe.folder else set()
        placed = [placement for chunk in self.chunks for placement in placements(chunk, topology)]
        self.pieces = [piece for placement in placed for piece in placement.pieces()]
        self.lora_pieces: list[Piece] = []
        if recipe.adapter:
            lora_dtype = getattr(torch, config.lora_dtype) if config.lora_dtype else dtype
            self._attach(recipe.adapter, placed, lora_dtype)
        self._check_files()
        for chunk in self.chunks:
            chunk.to(topology.device).train(trainable)
        for placement in placed:
            if placement.split == "vocabulary" and placement.weight not in borrowed:
                placement.weight.data[placement.parts[0].runs[0][2] :] = 0
        for piece in self.pieces:
            if piece.parameter not in borrowed:
                piece.local.copy_(self._initial_value(piece))
        if recipe.adapter:
            self._fill_adapter(recipe.adapter)
        for piece in self.pieces + self.lora_pieces:
            mark_sharding(piece)
            if not trainable:
                piece.parameter.requires_grad_(False)

    @property
    def trainable_pieces(self) -> list[Piece]:
        return [piece for piece in self.pieces + self.lora_pieces if piece.parameter.requires_grad]

    def peft_name(self, piece: Piece) -> str:
        """The name of a piece's tensor in a PEFT adapter file."""
        if piece.name.startswith(PEFT_PREFIX):
            return piece.name
        module, _, leaf = piece.name.rpartition(".")
        return f"{PEFT_PREFIX}{module}{'.base_layer' * (module in self._adapted)}.{leaf}"

    def _borrow(self, lender: "ShardedModel") -> set[Tensor]:
        own = self.recipe.adapter
        borrowed: set[Tensor] = set()
        for chunk, source in zip(self.chunks, lender.chunks, strict=True):
            lent = dict(source.named_parameters())
            for placement in placements(chunk, self.topology):
                for leaf, parameter in list(placement.module.named_parameters(recurse=False)):
                    other = lent.get(f"{placement.path}.{leaf}")
                    replaced = own is not None and self._is_trained_whole(own, placement, leaf)
                    if (
                        other is not None
                        and not other.requires_grad
                        and other.shape == parameter.shape
                        and not replaced
                    ):
                        setattr(placement.module, leaf, other)
                        borrowed.add(other)
        return borrowed

    @staticmethod
    def _is_trained_whole(adapter: Adapter, placement: Placement, leaf: str) -> bool:
        names = [part.name for part in placement.parts]
        saved = endings_matching(adapter.modules_to_save, placement.path, *names)
        return bool(saved) or names == ["score"] or (leaf == "bias" and adapter.bias == "all")

    def _attach(self, adapter: Adapter, placed: list[Placement], dtype: torch.dtype) -> None:
        self._adapted: set[str] = set()
        matched: set[tuple[str, str]] = set()
        for placement in placed:
            for leaf, parameter in placement.module.named_parameters(recurse=False):
                parameter.requires_grad_(self._is_trained_whole(adapter, placement, leaf))
            for part in placement.parts:
                saved = endings_matching(adapter.modules_to_save, placement.path, part.name)
                matched |= {("modules_to_save", name) for name in saved}
            if placement.path.endswith(_NOT_LINEAR):
                continue
            picks = {part: adapter.targets_matching(part.name, placement.path) for part in placement.parts}
            matched |= {("target_modules", name) for names in picks.values() for name in names}
            parts = [part for part, names in picks.items() if names]
            if parts and not placement.weight.requires_grad:
                self._adapted |= {part.name for part in parts}
                for factors in attach_lora(placement, parts, adapter, dtype, self.topology.layout.sequence_parallel):
                    self.lora_pieces += factors.pieces()
        matched = set().union(*gather_objects(matched))
        targets = (adapter.targets,) if isinstance(adapter.targets, str) else adapter.targets
        asked = [("target_modules", name) for name in targets]
        asked += [("modules_to_save", name) for name in adapter.modules_to_save]
        # A saved adapter is checked tensor by tensor instead: PEFT lists names that a model need not have.
        for flag, name in [entry for entry in asked if entry not in matched and adapter.folder is None]:
            flag = "target_regex" if flag == "target_modules" and isinstance(adapter.targets, str) else flag
            raise ConfigError(
                f"--{flag} {name} matches no module that it could apply to. Use Hugging Face names such as q_proj, "
                "down_proj and lm_head, Megatron names such as linear_qkv, or all-linear."
            )

    def _check_files(self) -> None:
        wanted = _whole_shapes((piece.name, piece.shape) for piece in self.pieces)
        stored = dict(self.recipe.files.shapes)
        if self.architecture.hf_config.tie_word_embeddings and EMBEDDING in stored:
            stored.setdefault(HEAD, stored[EMBEDDING])
        if self.architecture.head == "scalar":
            stored.setdefault("score.weight", wanted["score.weight"])
        for name in (EMBEDDING, HEAD):
            if name in stored and name in wanted and stored[name][0] == self.architecture.hf_config.vocab_size:
                stored[name] = (self.architecture.vocab_size, *stored[name][1:])
        # What this architecture drops on purpose: the other head, old rotary buffers, and layers past a cut.
        cut = tuple(
            f"model.layers.{i}." for i in range(self.architecture.layers, self.architecture.hf_config.num_hidden_layers)
        )
        dropped = [name for name in stored if name.endswith("rotary_emb.inv_freq") or name.startswith((HEAD, *cut))]
        _compare(
            wanted, {name: stored[name] for name in stored if name in wanted or name not in dropped}, self.recipe.files
        )

    def _initial_value(self, piece: Piece) -> Tensor:
        files = self.recipe.files
        name = EMBEDDING if piece.name == HEAD and HEAD not in files.shapes else piece.name
        if name not in files.shapes:
            spread = self.architecture.hf_config.initializer_range
            return torch.empty(piece.shape).normal_(std=spread, generator=self._generator(name))[piece.block]
        if files.shapes[name] == piece.shape:
            return files.read(name, piece.block)
        # Tokens added to the vocabulary start at the mean of the known ones.
        known = files.read(name)
        added = known.float().mean(0).to(known.dtype).expand(piece.shape[0] - len(known), -1)
        return torch.cat([known, added])[piece.block]

    def _fill_adapter(self, adapter: Adapter) -> None:
        if adapter.folder is None:
            for piece in self.lora_pieces:
                if piece.name.endswith("lora_A.weight"):
                    bound = piece.shape[1] ** -0.5
                    whole = torch.empty(piece.shape).uniform_(-bound, bound, generator=self._generator(piece.name))
                    piece.local.copy_(whole[piece.block])
            return
        files = TensorFiles(adapter.folder, "adapter_model")
        # A language model's adapter has no scalar head, which then starts as it would without one.
        pieces = [
            piece
            for piece in self.trainable_pieces
            if piece.name != "score.weight" or self.peft_name(piece) in files.shapes
        ]
        wanted = _whole_shapes((self.peft_name(piece), piece.shape) for piece in pieces)
        # PEFT also stores the frozen weight of an adapted head.
        _compare(
            wanted, {name: shape for name, shape in files.shapes.items() if ".base_layer.weight" not in name}, files
        )
        for piece in pieces:
            piece.local.copy_(files.read(self.peft_name(piece), piece.block))

    def _generator(self, name: str) -> torch.Generator:
        """Seeded by the tensor's name, so that no layout changes its initial value."""
        return torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))


def _whole_shapes(own: Iterable[tuple[str, tuple[int, ...]]]) -> dict[str, tuple[int, ...]]:
    return {name: shape for shapes in gather_objects(dict(own)) for name, shape in shapes.items()}


def _compare(wanted: dict[str, tuple[int, ...]], stored: dict[str, tuple[int, ...]], files: TensorFiles) -> None:
    remedy = "Check that the weights and their config belong together."
    for name in sorted(wanted.keys() | stored.keys()):
        if name not in stored:
            raise ModelError(f"{files.folder} lacks the tensor {name}. {remedy}")
        if name not in wanted:
            raise ModelError(f"{files.folder} holds the tensor {name}, which this model has no place for. {remedy}")
        if stored[name] != wanted[name]:
            raise ModelError(f"{files.folder}: {name} has shape {stored[name]}, not {wanted[name]}. {remedy}")
