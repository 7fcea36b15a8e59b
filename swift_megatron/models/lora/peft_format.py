"""The names and the config of an adapter as PEFT stores it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from swift_megatron.models.lora.adapter import PEFT_PREFIX, Adapter
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.weights.mapping import modules


def live_name(name: str, architecture: ModelSpec) -> str:
    """A checkpoint's name once transformers has loaded it: every mixture is an `mlp`, with its experts stacked."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name.replace(f".{_moe_name(architecture)}.", ".mlp."))


def _moe_name(architecture: ModelSpec) -> str:
    return architecture.experts.name if architecture.experts else "mlp"


def file_name(tensor: str, adapted: Collection[str], architecture: ModelSpec) -> str:
    """The name of one of our tensors in an adapter's file."""
    if tensor.startswith(PEFT_PREFIX):
        return tensor
    module, _, leaf = tensor.rpartition(".")
    # PEFT translates a checkpoint's names for the factors alone.
    return f"{PEFT_PREFIX}{live_name(module, architecture)}{'.base_layer' * (module in adapted)}.{leaf}"


def stored_names(adapter: Adapter, architecture: ModelSpec) -> dict[str, str]:
    """Our name for each tensor to read from an adapter's file -> its name there."""
    names = {}
    for stored in adapter.files.shapes:
        # PEFT also stores the frozen weight of an adapted head, and a scalar head replaces a language model's.
        if stored.endswith(".base_layer.weight") or (architecture.head == "scalar" and ".lm_head." in stored):
            continue
        name = stored.replace(".base_layer.", ".").replace(".mlp.gate.", f".{_moe_name(architecture)}.gate.")
        names[name if ".lora_" in name else name.removeprefix(PEFT_PREFIX)] = stored
    return names


def peft_config(
    adapter: Adapter, architecture: ModelSpec, base_model: str, adapted: Collection[str], trained: Collection[str]
) -> dict[str, Any]:
    listed = list(modules(architecture))
    kinds = {module.kind for module in listed if module.name in adapted}
    saved = {module.name for module in listed if f"{module.name}.weight" in trained}
    # PEFT doubles the rank and alpha of stacked gate and up projections, which keeps only a plain scale the same.
    rescaled = adapter.rslora and "expert" in kinds
    return {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if architecture.head == "scalar" else "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapter.rank,
        "lora_alpha": adapter.scale * adapter.rank if rescaled else adapter.alpha,
        "use_rslora": adapter.rslora and not rescaled,
        # PEFT adapts experts and routers as bare weights, and refuses to load those with dropout.
        "lora_dropout": 0.0 if kinds & {"expert", "router"} else adapter.dropout,
        "bias": adapter.bias,
        "target_modules": _shortest_endings(adapted, architecture),
        "modules_to_save": _shortest_endings(saved, architecture) or None,
    }


def _shortest_endings(names: Collection[str], architecture: ModelSpec) -> list[str]:
    """Name modules as people do, by as few last components as pick no others."""

    def endings(name: str) -> Iterable[str]:
        components = live_name(name, architecture).split(".")
        return (".".join(components[start:]) for start in reversed(range(len(components))))

    taken = {ending for module in modules(architecture) if module.name not in names for ending in endings(module.name)}
    return sorted({next(ending for ending in endings(name) if ending not in taken) for name in names})
