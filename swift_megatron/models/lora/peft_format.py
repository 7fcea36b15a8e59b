"""The names and the config of an adapter as PEFT stores it."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from swift_megatron.models.files.skeleton import Skeleton
from swift_megatron.models.lora.adapter import GATE_UP, PEFT_PREFIX, Adapter, doubled_gate_up
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.weights.mapping import end_names, modules

# What vision-language models put before the names of their text model, now and in older releases of transformers.
_WRAPPED = re.compile(
    r"(?<=^base_model\.model\.)(language_model\.)|(?<=^base_model\.model\.model\.)(language|text)_model\."
)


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
    names, text_only = {}, not _WRAPPED.search(PEFT_PREFIX + end_names(architecture)[0])
    for stored in adapter.files.shapes:
        # PEFT also stores the frozen weight of an adapted head, and a scalar head replaces a language model's.
        if stored.endswith(".base_layer.weight") or (architecture.head == "scalar" and ".lm_head." in stored):
            continue
        name = _WRAPPED.sub("", stored) if text_only else stored
        name = name.replace(".base_layer.", ".").replace(".mlp.gate.", f".{_moe_name(architecture)}.gate.")
        names[name if ".lora_" in name else name.removeprefix(PEFT_PREFIX)] = stored
    return names


def peft_config(
    adapter: Adapter,
    architecture: ModelSpec,
    base_model: str,
    adapted: Collection[str],
    trained: Collection[str],
    skeleton: Skeleton | None,
    *,
    stacked: bool,
) -> dict[str, Any]:
    """`skeleton` is needed for a vision-language or hosted model, and where the adapter has `stacked` experts."""
    listed = list(modules(architecture))
    kinds = {module.kind for module in listed if module.name in adapted}
    # PEFT doubles the rank and alpha of stacked gate and up projections, which keeps only a plain scale the same.
    rescaled = adapter.rslora and "expert" in kinds
    alpha = adapter.scale * adapter.rank if rescaled else adapter.alpha
    live = {module.name: live_name(module.name, architecture) for module in listed}
    others: set[str] = set()
    parameters: dict[str, str] = {}
    if skeleton:
        live = {name: skeleton.wrapped(each) for name, each in live.items()}
        others = {name.rsplit(".", up)[0] for name in skeleton.tower for up in range(1, name.count(".") + 1)}
        parameters = _bare_weights(skeleton, live) if stacked else {}
    if skeleton and architecture.hosting:
        # A short name must pick no other module, and PEFT also finds stacked experts by their old projections' names.
        others |= {name for name, _ in skeleton.model.named_modules()}
        stacks = [name.removesuffix("gate_up_proj") for name in skeleton.shapes if name.endswith(".gate_up_proj")]
        others |= {stack + old for stack in stacks for old in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")}
    others |= set(live.values())
    saved = {each for name, each in live.items() if f"{name}.weight" in trained}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if architecture.head == "scalar" else "CAUSAL_LM",
        "base_model_name_or_path": base_model,
        "r": adapter.rank,
        "lora_alpha": alpha,
        "use_rslora": adapter.rslora and not rescaled,
        # PEFT adapts experts and routers as bare weights, and refuses to load those with dropout.
        "lora_dropout": 0.0 if kinds & {"expert", "router"} else adapter.dropout,
        "bias": adapter.bias,
        "target_modules": _shortest_endings({live[name] for name in adapted if name not in parameters}, others),
        "modules_to_save": _shortest_endings(saved, others) or None,
    }
    if skeleton and (bare := {parameters[name] for name in adapted if name in parameters}):
        config["target_parameters"] = _shortest_endings(bare, skeleton.shapes)
        config |= doubled_gate_up(adapter.rank, alpha) if any(name.endswith(GATE_UP) for name in bare) else {}
    return config


def _bare_weights(skeleton: Skeleton, live: dict[str, str]) -> dict[str, str]:
    """The parameter that holds the weight of each expert, and of each other module that is no linear layer."""
    import torch

    linear = {name for name, module in skeleton.model.named_modules() if isinstance(module, torch.nn.Linear)}
    found = {name: f"{each}.weight" for name, each in live.items() if each not in linear}
    found = {name: weight for name, weight in found.items() if weight in skeleton.shapes}
    stacks = skeleton.stacks.items()
    return found | {name.removesuffix(".weight"): stored for stored, stack in stacks for name in stack.names}


def _shortest_endings(names: Collection[str], among: Iterable[str]) -> list[str]:
    """Name modules as people do, by as few last components as pick no others."""

    def endings(name: str) -> Iterable[str]:
        components = name.split(".")
        return (".".join(components[start:]) for start in reversed(range(len(components))))

    taken = {ending for name in among if name not in names for ending in endings(name)}
    return sorted({next((ending for ending in endings(name) if ending not in taken), name) for name in names})
