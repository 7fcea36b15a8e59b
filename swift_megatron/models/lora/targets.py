"""Which modules of a model an adapter adapts, and which tensors it trains in full."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import KeysView, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.blocks.base import Shape
from swift_megatron.models.lora.adapter import GATE_UP, PEFT_PREFIX, Adapter, factor_name, magnitude_name
from swift_megatron.models.lora.peft_names import live_name, stored_names
from swift_megatron.models.spec import SCORE, ModelSpec
from swift_megatron.models.weights.mapping import Module, check_tensors, modules

_GROUPS = {"all-linear": ("linear", "expert"), "all-router": ("router",)}
_ADAPTABLE = ("linear", "expert", "router", "head")


class FactorSpec(NamedTuple):
    """`a_of` names the module whose A this one multiplies by, if it has none of its own."""

    rank: int
    scale: float
    a_of: str | None = None


@dataclass(frozen=True)
class LoraTargets:
    """In Hugging Face names, so that no layout changes it. A module that is trained in full is never adapted."""

    factors: Mapping[str, FactorSpec] = field(default_factory=dict)
    trained: frozenset[str] = frozenset()

    @property
    def adapted(self) -> KeysView[str]:
        return self.factors.keys()

    @functools.cached_property
    def shares_a(self) -> bool:
        return any(spec.a_of for spec in self.factors.values())

    def stored_rank(self, module: str, key: str) -> int:
        """Of PEFT's factors for `key`, the module or parameter that holds `module`."""
        return self.factors[module].rank * (2 if key.endswith(GATE_UP) and not self.shares_a else 1)

    @classmethod
    def of(cls, adapter: Adapter, architecture: ModelSpec) -> "LoraTargets":
        listed = list(modules(architecture))
        tensors = {name for module in listed for name in module.tensors}
        adaptable = [module for module in listed if module.kind in _ADAPTABLE]
        if adapter.folder:
            stored = stored_names(adapter, architecture)
            trained = tensors & stored.keys()
            keys = {
                module.name: stored[name].removeprefix(PEFT_PREFIX).rpartition(".lora_")[0]
                for module in adaptable
                for name in (factor_name(module.name, factor) for factor in "AB")
                if name in stored
            }
            specs = {name: _saved_spec(adapter, architecture, name, key) for name, key in keys.items()}
        else:
            saved = [module for module in listed if any(_is_saved(module, name) for name in adapter.modules_to_save)]
            saved += [module for module in listed if module.part in adapter.full_parts]
            trained = {name for module in saved for name in module.tensors}
            biases = (name for name in tensors if name.endswith(".bias") and adapter.bias == "all")
            trained |= {name for name in biases if architecture.part_of(name) not in adapter.frozen_parts}
            specs = {
                each.name: FactorSpec(adapter.rank, adapter.scale) for each in adaptable if _targets_of(each, adapter)
            }
        trained |= tensors & {SCORE}
        return cls({name: spec for name, spec in specs.items() if f"{name}.weight" not in trained}, frozenset(trained))


def _saved_spec(adapter: Adapter, architecture: ModelSpec, module: str, key: str) -> FactorSpec:
    """`key` is the module's name in the file, which is the one that the config's patterns were written for."""
    parameter = f"{live_name(key, architecture)}.weight"
    key = adapter.stacked_in.get(module) or (parameter if adapter.targets_parameter(parameter) else key)
    spec = FactorSpec(adapter.rank_of(key), adapter.scale_of(key))
    if not (architecture.experts and key.endswith(GATE_UP)):
        return spec
    if adapter.gate_up == "halves":
        return spec._replace(rank=spec.rank // 2)
    (gate, up, _), (expert, _, projection) = architecture.experts.projections, module.rpartition(".")
    return spec._replace(a_of=f"{expert}.{gate}") if adapter.gate_up == "shared" and projection == up else spec


def check_adapter(adapter: Adapter, architecture: ModelSpec) -> None:
    """Refuse an adapter that does not fit the model, or that PEFT could not load once it is saved."""
    # A model cut to its first layers takes the adapter of the whole one.
    architecture = dataclasses.replace(architecture, layers=architecture.layers + architecture.cut_layers)
    listed, lora_targets = list(modules(architecture)), LoraTargets.of(adapter, architecture)
    if adapter.dora:
        _check_dora(adapter, listed, lora_targets)
    if adapter.folder:
        _check_files(adapter, architecture, listed, lora_targets)
    else:
        _check_names(adapter, listed, lora_targets)
    problems = {
        "--modules_to_save" if adapter.modules_to_save else "--lora_bias all": _trained_problem(listed, lora_targets),
        _target_flag(adapter): _expert_problem(adapter, architecture, listed, lora_targets),
    }
    for flag, problem in problems.items():
        if problem and adapter.folder:
            raise ModelError(f"The adapter in {adapter.folder} {problem}")
        if problem:
            raise ConfigError(f"{flag} {problem}")


def _names(module: Module) -> tuple[str, ...]:
    # One command's lm_head must also find the scalar head of its critic.
    return (module.name, module.fused_into, *(("lm_head",) if module.kind == "head" else ()))


def _is_named(module: Module, ending: str) -> bool:
    return any(f".{name}".endswith(f".{ending}") for name in _names(module))


def _is_saved(module: Module, ending: str) -> bool:
    """A tower's modules are also named by those that hold them, such as `connector`."""
    within = module.part != "llm" and any(f".{ending}." in f".{name}." for name in _names(module))
    return within or _is_named(module, ending)


def _targets_of(module: Module, adapter: Adapter) -> list[str]:
    if isinstance(pattern := adapter.targets, str):
        return [pattern] * any(re.fullmatch(pattern, name) for name in _names(module))
    if module.part in adapter.frozen_parts:
        return []
    return [name for name in adapter.targets if module.kind in _GROUPS.get(name, ()) or _is_named(module, name)]


def _target_flag(adapter: Adapter) -> str:
    return "--target_regex" if isinstance(adapter.targets, str) else "--target_modules"


def _check_names(adapter: Adapter, listed: list[Module], lora_targets: LoraTargets) -> None:
    adaptable = [module for module in listed if module.kind in _ADAPTABLE]
    matched = {name for module in adaptable for name in _targets_of(module, adapter)}
    is_regex = isinstance(adapter.targets, str)
    for name in [adapter.targets] if is_regex else adapter.targets:
        if name not in matched:
            unfrozen = dataclasses.replace(adapter, frozen_parts=())
            if parts := dict.fromkeys(module.part for module in adaptable if name in _targets_of(module, unfrozen)):
                raise ConfigError(
                    f"--target_modules {name} matches only modules of frozen parts. "
                    f"Add {' or '.join(f'--freeze_{part} false' for part in parts)}."
                )
            remedy = f"It must match a whole name, such as {adaptable[0].name} or {adaptable[0].fused_into}."
            raise ConfigError(
                f"{_target_flag(adapter)} {name} matches no linear module of the model. "
                + (remedy if is_regex else f"Use all-linear, or any of {_endings(adaptable)}.")
            )
    for name in adapter.modules_to_save:
        if not any(_is_saved(module, name) for module in listed):
            raise ConfigError(
                f"--modules_to_save {name} matches no module that holds a weight. Use any of {_endings(listed)}."
            )
    if not lora_targets.adapted:
        raise ConfigError(
            f"{_target_flag(adapter)} names only modules that are trained in full, as --modules_to_save and a scalar "
            "head are. Add a module to adapt."
        )


def _check_dora(adapter: Adapter, listed: list[Module], lora_targets: LoraTargets) -> None:
    for module in listed:
        if module.kind in ("expert", "router") and module.name in lora_targets.adapted:
            cause = f"{module.name}, and PEFT loads no DoRA of an expert or a router"
            if adapter.folder:
                raise ModelError(f"The adapter in {adapter.folder} has DoRA on {cause}. Use the merged model instead.")
            raise ConfigError(
                f"--use_dora would adapt {cause}. Name other modules, such as --target_modules linear_qkv linear_proj."
            )


def _endings(listed: list[Module]) -> str:
    names = [module.name for module in listed] + [module.fused_into for module in listed]
    return ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _check_files(adapter: Adapter, architecture: ModelSpec, listed: list[Module], lora_targets: LoraTargets) -> None:
    stored = {name: adapter.files.shapes[key] for name, key in stored_names(adapter, architecture).items()}
    wanted: dict[str, Shape] = {}
    for module in listed:
        # A language model's adapter has no scalar head, which then starts as it would without one.
        wanted |= {name: shape for name, shape in module.tensors.items() if name in stored}
        if spec := lora_targets.factors.get(module.name):
            rows, columns = module.tensors[f"{module.name}.weight"]
            wanted[factor_name(spec.a_of or module.name, "A")] = (spec.rank, columns)
            wanted[factor_name(module.name, "B")] = (rows, spec.rank)
            wanted |= {magnitude_name(module.name): (rows,)} if adapter.dora else {}
    remedy = "Give a LoRA adapter of this model's linear layers, and any --new_special_tokens that it was made with."
    check_tensors(adapter.files.folder, stored, wanted, remedy)
    if not lora_targets.adapted:
        raise ModelError(f"{adapter.folder} adapts no module of this model. {remedy}")


def _trained_problem(listed: list[Module], lora_targets: LoraTargets) -> str | None:
    fused: dict[tuple[str, str], list[str]] = defaultdict(list)
    for module in listed:
        for name in module.tensors:
            fused[module.fused_into, name.rpartition(".")[2]].append(name)
            if module.kind == "expert" and name in lora_targets.trained:
                return f"trains {name} in full, which PEFT cannot store for an expert. Adapt the experts instead."
    for names in fused.values():
        trained, frozen = ([name for name in names if (name in lora_targets.trained) == side] for side in (True, False))
        if trained and frozen:
            return f"trains {trained[0]} but not {' or '.join(frozen)}, which share one tensor here. Name them all."
    return None


def _expert_problem(
    adapter: Adapter, architecture: ModelSpec, listed: list[Module], lora_targets: LoraTargets
) -> str | None:
    """transformers keeps a layer's experts in two stacked tensors, and PEFT converts both or only the second."""
    stacks: dict[str, dict[str, set[bool]]] = defaultdict(lambda: defaultdict(set))
    specs: dict[tuple[str, bool], tuple[str, FactorSpec]] = {}
    gate, up, down = architecture.experts.projections if architecture.experts else ("", "", "")
    for module in listed:
        if module.kind == "expert" and module.name not in adapter.stacked_in:
            block, _, projection = live_name(module.name, architecture).rpartition(".")
            if spec := lora_targets.factors.get(module.name):
                first, expected = specs.setdefault((block, projection == down), (module.name, spec))
                if spec != expected:
                    return (
                        f"gives {first} and {module.name} different ranks or alphas, though transformers holds them "
                        "in one tensor. Use the merged model instead."
                    )
            stacks[block][projection].add(module.name in lora_targets.adapted)
    for block, adapted in stacks.items():
        whole = adapted[gate] == adapted[up] and (True not in adapted[gate] or adapted[gate] == adapted[down])
        if not whole or len(adapted[down]) > 1:
            return (
                f"adapts a part of {block} that PEFT cannot load. In each layer, adapt {gate}, {up} and {down} of "
                f"every expert, or only {down} of every expert, or none."
            )
    return None
