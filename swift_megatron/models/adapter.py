"""What a LoRA adapter covers, from flags or from a PEFT folder."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ModelError

PEFT_PREFIX = "base_model.model."

# PEFT options that change the arithmetic and that we lack.
_UNSUPPORTED = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "fan_in_fan_out",
    "layer_replication",
    "lora_bias",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_dora",
    "use_qalora",
)


@dataclass(frozen=True)
class Adapter:
    """Attributes:
    targets: Name endings or groups such as all-linear; a string is a regular expression for a whole name.
    folder: Where its weights are. None for a new adapter.
    """

    rank: int
    alpha: float
    dropout: float
    rslora: bool
    bias: str
    targets: tuple[str, ...] | str
    modules_to_save: tuple[str, ...]
    folder: Path | None = None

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
            asked = [key for key in _UNSUPPORTED if peft.get(key)]
            asked += ["peft_type"] * (peft["peft_type"] != "LORA") + ["bias"] * (peft.get("bias") == "lora_only")
            if asked:
                raise ModelError(f"{path} asks for {asked[0]} = {peft[asked[0]]!r}. Only plain LoRA is supported.")
            targets = peft["target_modules"]
            return cls(
                rank=peft["r"],
                alpha=peft["lora_alpha"],
                dropout=peft.get("lora_dropout", 0.0),
                rslora=peft.get("use_rslora", False),
                bias=peft.get("bias", "none"),
                targets=targets if isinstance(targets, str) else tuple(targets),
                modules_to_save=tuple(peft.get("modules_to_save") or ()),
                folder=folder,
            )
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{flag}: {path} cannot be read ({error}). Give a PEFT adapter's folder.") from None

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def targets_matching(self, hf_name: str, megatron_name: str) -> set[str]:
        """Which of the targets pick a linear module, known by either name."""
        if isinstance(self.targets, str):
            pattern = self.targets
            return {pattern} if any(re.fullmatch(pattern, name) for name in (hf_name, megatron_name)) else set()
        kind = {"router": "all-router", "output_layer": None}.get(megatron_name.rpartition(".")[2], "all-linear")
        return endings_matching(self.targets, hf_name, megatron_name) | {name for name in self.targets if name == kind}

    def peft_config(self, base_model: str, scalar_head: bool, targets: list[str], saved: list[str]) -> dict[str, Any]:
        return {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if scalar_head else "CAUSAL_LM",
            "base_model_name_or_path": base_model,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "use_rslora": self.rslora,
            "bias": self.bias,
            "target_modules": targets,
            "modules_to_save": saved or None,
        }


def endings_matching(endings: tuple[str, ...], *names: str) -> set[str]:
    return {ending for ending in endings if any(f".{name}".endswith(f".{ending}") for name in names)}
