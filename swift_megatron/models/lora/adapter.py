"""A LoRA adapter's settings, from flags or from a PEFT folder."""

import functools
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ModelError
from swift_megatron.models.files.conversions import Conversion, ConvertedFiles, Renamed, Stacked
from swift_megatron.models.files.description import Description
from swift_megatron.models.files.shard_files import open_tensors
from swift_megatron.models.files.tensor_files import TensorFiles

PEFT_PREFIX = "base_model.model."
GATE_UP = "experts.gate_up_proj"

# PEFT options that change the arithmetic and that we lack.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "arrow_config",
    "ensure_weight_tying",
    "fan_in_fan_out",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "rank_pattern",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
    "velora_config",
)
# PEFT's other initialisations, such as PiSSA, rewrite the base weights or freeze a factor when the adapter loads.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    """Attributes:
    targets: Name endings or groups such as all-linear; a string is a regular expression for a whole name.
    folder: Where its weights are, which then decide what it covers. None for a new adapter.
    stacks_experts: Whether its file may hold all of a layer's experts in one tensor. `stacks` then says how.
    doubles_rank: Whether gate and up each have a half of their stack's rank.
    """

    rank: int
    alpha: float
    dropout: float
    rslora: bool
    bias: str
    targets: tuple[str, ...] | str = ()
    modules_to_save: tuple[str, ...] = ()
    folder: Path | None = None
    description: Description = field(default=Description(), compare=False)
    stacks_experts: bool = False
    doubles_rank: bool = False
    stacks: tuple[Stacked, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def from_flags(cls, config: TrainConfig) -> "Adapter":
        return cls(
            rank=config.lora_rank,
            alpha=config.lora_alpha,
            dropout=config.lora_dropout,
            rslora=config.use_rslora,
            bias=config.lora_bias,
            targets=config.target_regex or tuple(config.target_modules),
            modules_to_save=tuple(config.modules_to_save),
        )

    @classmethod
    def read(cls, folder: Path, flag: str) -> "Adapter":
        path = folder / "adapter_config.json"
        try:
            peft = json.loads(path.read_bytes())
            for key in _unsupported(peft):
                raise ModelError(
                    f"{path} asks for {key} = {peft[key]!r}, and only plain LoRA is supported. "
                    "Merge the adapter with PEFT and use the merged model instead."
                )
            return cls(
                rank=int(peft["r"]),
                alpha=float(peft["lora_alpha"]),
                dropout=float(peft.get("lora_dropout", 0.0)),
                rslora=peft.get("use_rslora", False),
                bias=peft.get("bias", "none"),
                folder=folder,
                description=Description.read(folder),
                stacks_experts=bool(peft.get("target_parameters")),
                doubles_rank=bool(peft.get("rank_pattern")),
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{flag}: {path} cannot be read ({error}). Give a PEFT adapter's folder.") from None

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    @functools.cached_property
    def files(self) -> TensorFiles:
        assert self.folder is not None
        files = open_tensors(self.folder, "adapter_model")
        return _unstacked(files, self.stacks) if self.stacks else files


def doubled_gate_up(rank: int, alpha: float) -> dict[str, Any]:
    """The keys of a PEFT config that give the stack of gate and up room for both, at the same scale."""
    return {"rank_pattern": {GATE_UP: 2 * rank}, "alpha_pattern": {GATE_UP: 2 * alpha}}


def _unstacked(files: TensorFiles, stacks: tuple[Stacked, ...]) -> TensorFiles:
    conversions: dict[str, Conversion] = {name: Renamed(name, name) for name in files.shapes}
    shapes = dict(files.shapes)
    for stack in (stack for stack in stacks if files.shapes.get(stack.stored) == stack.shape):
        del conversions[stack.stored], shapes[stack.stored]
        conversions |= dict.fromkeys(stack.names, stack)
        shapes |= {name: stack.shape_of(name) for name in stack.names}
        rest = files.read(stack.stored).clone()
        for name in stack.names:
            rest[stack.index(name)] = 0
        if rest.any():
            raise ModelError(
                f"{files.folder}: {stack.stored} mixes the factors of gate and up, which are apart here. "
                "Merge the adapter with PEFT and use the merged model instead."
            )
    return ConvertedFiles(files, conversions, shapes)


def factor_name(module: str, factor: str) -> str:
    """The name of a module's factor "A" or "B"."""
    return f"{PEFT_PREFIX}{module}.lora_{factor}.weight"


def _unsupported(peft: dict[str, Any]) -> list[str]:
    asked = {"peft_type": peft["peft_type"] != "LORA"} | {key: peft.get(key) for key in _UNSUPPORTED}
    asked["init_lora_weights"] = peft.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS
    doubled = doubled_gate_up(peft["r"], peft["lora_alpha"])
    if peft.get("target_parameters") and not peft.get("use_rslora") and doubled.items() <= peft.items():
        asked |= dict.fromkeys(doubled)
    return [key for key, value in asked.items() if value]
