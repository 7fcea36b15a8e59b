"""The config of an adapter as PEFT stores it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from swift_megatron.models.files.skeleton import Skeleton
from swift_megatron.models.lora.adapter import GATE_UP, Adapter
from swift_megatron.models.lora.peft_names import live_name
from swift_megatron.models.lora.targets import LoraTargets
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.weights.mapping import modules


def peft_config(
    adapter: Adapter,
    architecture: ModelSpec,
    base_model: str,
    targets: LoraTargets,
    skeleton: Skeleton | None,
    *,
    stacked: bool,
) -> dict[str, Any]:
    """`skeleton` is needed for a vision-language or hosted model, and where the adapter has `stacked` experts."""
    listed, adapted, trained = list(modules(architecture)), targets.adapted, targets.trained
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
    saved = {each for name, each in live.items() if f"{name}.weight" in trained and architecture.part_of(name) == "llm"}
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
        "modules_to_save": _shortest_endings(saved, others) + _saved_of_tower(architecture, trained) or None,
    }
    if skeleton and (bare := {parameters[name] for name in adapted if name in parameters}):
        config["target_parameters"] = _shortest_endings(bare, skeleton.shapes)
    ranks, alphas = {}, {}
    for name, spec in targets.factors.items():
        key = parameters.get(name, live[name])
        ranks[key] = rank = targets.stored_rank(name, key)
        alphas[key] = spec.scale * (math.sqrt(rank) if config["use_rslora"] else rank)
    halves = set() if targets.shares_a else {key for key in ranks if key.endswith(GATE_UP)}
    patterns = {"rank_pattern": _pattern(ranks, adapter.rank, halves), "alpha_pattern": _pattern(alphas, alpha, halves)}
    return config | {key: value for key, value in (patterns | {"use_dora": adapter.dora}).items() if value}


def _saved_of_tower(architecture: ModelSpec, trained: Collection[str]) -> list[str]:
    """By their whole names. PEFT keeps a copy of each, so none may lie inside another."""
    weights = (name for name in trained if architecture.part_of(name) != "llm" and not name.endswith(".bias"))
    names = {name.rpartition(".")[0] for name in weights}
    return sorted(name for name in names if not any(name.startswith(f"{other}.") for other in names))


def _pattern(values: Mapping[str, float], default: float, halves: set[str]) -> dict[str, float]:
    """No key fits a module that has another value, so their order is free. `halves` get the key that marks them."""
    groups: dict[float, set[str]] = defaultdict(set)
    for key, value in values.items():
        if not math.isclose(value, default):
            groups[round(value, 12)].add(key)
    pattern: dict[str, float] = {}
    for value, keys in groups.items():
        marked = halves if halves <= keys else set()
        pattern |= dict.fromkeys(_shortest_endings(keys - marked, values) + [GATE_UP] * bool(marked), value)
    return pattern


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
        # A bare index, as in Qwen's `merger.mlp.0`, would also pick that item of every list of layers.
        shortest = len(components) - 1 - components[-1].isdigit()
        return (".".join(components[start:]) for start in range(shortest, -1, -1))

    taken = {ending for name in among if name not in names for ending in endings(name)}
    return sorted({next((ending for ending in endings(name) if ending not in taken), name) for name in names})
