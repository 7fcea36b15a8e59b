"""A LoRA adapter's settings, from flags or from a PEFT folder."""

import functools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ModelError
from swift_megatron.models.files.conversions import Conversion, ConvertedFiles, Renamed, Stacked
from swift_megatron.models.files.description import Description
from swift_megatron.models.files.shard_files import open_tensors
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.models.vision.spec import Part, frozen_parts

PEFT_PREFIX = "base_model.model."
GATE_UP = "experts.gate_up_proj"
MAGNITUDE = "lora_magnitude_vector"

# PEFT options that change the arithmetic and that we lack.
REFUSED_OPTIONS = (
    "alora_invocation_tokens",
    "arrow_config",
    "ensure_weight_tying",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "monteclora_config",
    "trainable_token_indices",
    "use_bdlora",
    "use_qalora",
    "velora_config",
)
# PEFT's other initialisations, such as PiSSA, rewrite the base weights or freeze a factor when the adapter loads.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")

# How the experts' gate and up use the one A of their stack: together, a half each, or each a copy of its own.
GateUp = Literal["shared", "halves", "copies"]


@dataclass(frozen=True)
class Adapter:
    """Attributes:
    targets: Name endings or groups such as all-linear; a string is a regular expression for a whole name.
    folder: Where its weights are, which then decide what it covers. None for a new adapter.
    rank_pattern, alpha_pattern, target_parameters: As in PEFT's config.
    stacks: The tensors in its file that hold a factor of all of a layer's experts.
    stacked_in: The parameter of transformers' in which each of those experts' modules lies.
    frozen_parts: Those in which name endings and groups pick nothing.
    full_parts: Those that are trained in full.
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
    dora: bool = False
    rank_pattern: tuple[tuple[str, int], ...] = ()
    alpha_pattern: tuple[tuple[str, float], ...] = ()
    target_parameters: tuple[str, ...] = ()
    gate_up: GateUp = "halves"
    stacks: tuple[Stacked, ...] = field(default=(), compare=False, repr=False)
    stacked_in: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    frozen_parts: tuple[Part, ...] = ()
    full_parts: tuple[Part, ...] = ()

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
            dora=config.use_dora,
            frozen_parts=frozen_parts(config),
            full_parts=("vit", "aligner") if config.lora_full_vit else (),
        )

    @classmethod
    def read(cls, folder: Path, flag: str) -> "Adapter":
        path = folder / "adapter_config.json"
        try:
            peft = json.loads(path.read_bytes())
            for key in _refused(peft):
                raise ModelError(
                    f"{path} asks for {key} = {peft[key]!r}, and only LoRA and DoRA are supported. "
                    "Merge the adapter with PEFT and use the merged model instead."
                )
            ranks, alphas = (_pattern(peft.get(key) or {}) for key in ("rank_pattern", "alpha_pattern"))
            parameters = peft.get("target_parameters") or []
            if not isinstance(parameters, list) or not all(isinstance(name, str) for name in parameters):
                raise ValueError("target_parameters is no list of names")
            if not 0 <= (dropout := float(peft.get("lora_dropout") or 0)) < 1:
                raise ValueError("lora_dropout is not from 0 to below 1")
            return cls(
                rank=_rank(peft["r"]),
                alpha=_alpha(peft["lora_alpha"]),
                dropout=dropout,
                rslora=peft.get("use_rslora", False),
                bias=peft.get("bias", "none"),
                folder=folder,
                description=Description.read(folder),
                dora=bool(peft.get("use_dora")),
                rank_pattern=tuple((key, _rank(value)) for key, value in ranks),
                alpha_pattern=tuple((key, _alpha(value)) for key, value in alphas),
                target_parameters=tuple(parameters),
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, re.error) as error:
            raise ModelError(f"{flag}: {path} cannot be read ({error}). Give a PEFT adapter's folder.") from None

    def rank_of(self, key: str) -> int:
        """Of the module or parameter that PEFT calls `key`. The first pattern that fits decides."""
        return next((rank for pattern, rank in self.rank_pattern if _ending(pattern).match(key)), self.rank)

    def scale_of(self, key: str) -> float:
        alpha = next((alpha for pattern, alpha in self.alpha_pattern if _ending(pattern).match(key)), self.alpha)
        return alpha / (math.sqrt(self.rank_of(key)) if self.rslora else self.rank_of(key))

    @property
    def scale(self) -> float:
        """Where no pattern applies."""
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in self.target_parameters)

    @functools.cached_property
    def files(self) -> TensorFiles:
        assert self.folder is not None
        files = open_tensors(self.folder, "adapter_model")
        return _unstacked(files, self.stacks) if self.stacks else files


def _unstacked(files: TensorFiles, stacks: tuple[Stacked, ...]) -> TensorFiles:
    conversions: dict[str, Conversion] = {name: Renamed(name, name) for name in files.shapes}
    shapes = dict(files.shapes)
    for stack in stacks:
        del conversions[stack.stored], shapes[stack.stored]
        conversions |= dict.fromkeys(stack.names, stack)
        shapes |= {name: stack.shape_of(name) for name in stack.names}
    return ConvertedFiles(files, conversions, shapes)


def factor_name(module: str, factor: str) -> str:
    """The name of a module's factor "A" or "B"."""
    return f"{PEFT_PREFIX}{module}.lora_{factor}.weight"


def magnitude_name(module: str) -> str:
    return f"{PEFT_PREFIX}{module}.{MAGNITUDE}"


@functools.cache
def _ending(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})$")


def _pattern(values: dict[str, Any]) -> list[tuple[str, Any]]:
    for pattern in values:
        _ending(pattern)
    return list(values.items())


def _rank(value: Any) -> int:
    if not 1 <= int(value) == float(value):
        raise ValueError(f"{value!r} is no rank")
    return int(value)


def _alpha(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(f"{value!r} is no alpha")
    return float(value)


def _refused(peft: dict[str, Any]) -> list[str]:
    asked = {"peft_type": peft["peft_type"] != "LORA"} | {key: peft.get(key) for key in REFUSED_OPTIONS}
    asked["init_lora_weights"] = peft.get("init_lora_weights", True) not in _PLAIN_INITIALISATIONS
    return [key for key, value in asked.items() if value]
