"""Which tensors a full training leaves alone. It is decided on the whole model, so no layout changes it."""

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.models.blocks.base import WeightMap
from swift_megatron.models.spec import SCORE, ModelSpec
from swift_megatron.models.vision.spec import VISUAL, Part, frozen_parts

# Transformer Engine keeps a norm inside the linear layer that follows it, and ms-swift's names show that.
_FUSED_NORMS = {"input_layernorm": "self_attention.linear_qkv", "pre_mlp_layernorm": "mlp.linear_fc1"}


class Rule(NamedTuple):
    """Freezes, or trains again, each tensor in one of whose names `pattern` is found. `typed` is for messages."""

    typed: str
    pattern: str
    freezes: bool

    @classmethod
    def of_prefix(cls, flag: str, prefix: str, *, freezes: bool) -> "Rule":
        return cls(f"{flag} {prefix}", f"^{re.escape(prefix)}", freezes)


@dataclass
class _Parameter:
    """One of Megatron's, which is trained or frozen as a whole.

    Attributes:
        own_names, megatron_names: What people call each of the Hugging Face tensors in it.
        fused_norm_names: Its further names in a model of ms-swift's.
    """

    elements: int
    own_names: dict[str, list[str]]
    megatron_names: dict[str, list[str]]
    fused_norm_names: list[str]
    tied: bool = False


@dataclass(frozen=True)
class Freezing:
    """The `parts` and the first `ratio` of the parameters are frozen, and then the rules apply in their order."""

    ratio: float = 0.0
    rules: tuple[Rule, ...] = ()
    parts: tuple[Part, ...] = ()

    @classmethod
    def from_flags(cls, config: TrainConfig) -> "Freezing":
        rules: list[Rule] = []
        for flag, prefixes, regex, freezes in (
            ("--freeze_parameters", config.freeze_parameters, config.freeze_parameters_regex, True),
            ("--trainable_parameters", config.trainable_parameters, config.trainable_parameters_regex, False),
        ):
            rules += [Rule.of_prefix(flag, prefix, freezes=freezes) for prefix in prefixes]
            rules += [Rule(f"{flag}_regex {regex}", regex, freezes)] if regex else []
        return cls(config.freeze_parameters_ratio, tuple(rules), frozen_parts(config))

    def applies_to(self, architecture: ModelSpec) -> bool:
        return bool(self.ratio or self.rules or "llm" in self.parts or (self.parts and architecture.vision))

    def frozen_tensors(self, architecture: ModelSpec, wrapped: Callable[[str], str] | None = None) -> frozenset[str]:
        """In Hugging Face names. `wrapped` gives a tensor's name within a vision-language model."""
        parameters = _parameters(architecture, wrapped)
        frozen = self._by_ratio(parameters)
        names = (name for parameter in parameters for name in parameter.own_names)
        # A scalar head is mostly new, and belongs to no part.
        frozen |= {name for name in names if architecture.part_of(name) in self.parts and name != SCORE}
        for rule in self.rules:
            frozen = frozen | _picked(rule, parameters) if rule.freezes else frozen - _picked(rule, parameters)
        for parameter in parameters:
            still = [name for name in parameter.own_names if name in frozen]
            if still and (trained := [name for name in parameter.own_names if name not in frozen]):
                raise ConfigError(
                    f"{self._typed} freezes {still[0]} but not {trained[0]}, and the two are one tensor here. "
                    "Name all of its parts: query, key and value, gate and up, or every expert of a layer."
                )
        if all(name in frozen for parameter in parameters for name in parameter.own_names):
            raise ConfigError(
                f"{self._typed} leaves nothing to train. Freeze less, or add --trainable_parameters. A tensor is "
                "picked by either its Hugging Face name or its Megatron name."
            )
        return frozenset(frozen)

    @property
    def _typed(self) -> str:
        ratio = [f"--freeze_parameters_ratio {self.ratio:g}"] if self.ratio else []
        return " ".join([*["--freeze_llm true"] * ("llm" in self.parts), *ratio, *(rule.typed for rule in self.rules)])

    def _by_ratio(self, parameters: Sequence[_Parameter]) -> set[str]:
        sizes = [each.elements for each in parameters]
        most = int(sum(sizes) * self.ratio)
        first = [each for each, end in zip(parameters, itertools.accumulate(sizes), strict=True) if end <= most]
        if self.ratio and not first:
            raise ConfigError(
                f"--freeze_parameters_ratio {self.ratio:g} freezes nothing, since the first tensor, "
                f"{next(iter(parameters[0].own_names))}, is {sizes[0] / sum(sizes):.1%} of the model. Raise it, or "
                "name tensors with --freeze_parameters."
            )
        return {name for each in first for name in each.own_names}


def _picked(rule: Rule, parameters: Sequence[_Parameter]) -> set[str]:
    search = re.compile(rule.pattern).search

    def found(names: dict[str, list[str]]) -> set[str]:
        return {tensor for tensor, spellings in names.items() if any(map(search, spellings))}

    picked = {tensor for each in parameters for tensor in found(each.own_names)}
    # Someone who writes `mlp` for Hugging Face's module does not mean the norm before it.
    if not picked:
        picked = {name for each in parameters if any(map(search, each.fused_norm_names)) for name in each.own_names}
    for each in parameters:
        picked |= found(each.megatron_names)
        if each.tied and picked & each.own_names.keys():
            picked |= each.own_names.keys()
    if not picked:
        example = parameters[len(parameters) // 2]
        own, megatron = (next(iter(names.values()))[0] for names in (example.own_names, example.megatron_names))
        raise ConfigError(
            f"{rule.typed} matches no parameter of the text model. Their names are like {own}, or {megatron}."
        )
    return picked


def _parameters(architecture: ModelSpec, wrapped: Callable[[str], str] | None) -> list[_Parameter]:
    maps = {each.path: each for each in architecture.weights() if not each.buffer}
    found: dict[str, _Parameter] = {}
    for path, each in maps.items():
        own, megatron = {}, {}
        for expert in range(each.experts or 1):
            for name in each.shapes_of(expert):
                own[name] = [name, *([wrapped(name)] if wrapped else [])]
                megatron[name] = _within_wrapper(
                    _megatron_names(each, expert), bool(wrapped) and not path.startswith(VISUAL)
                )
        elements = (each.experts or 1) * sum(map(math.prod, each.shapes.values()))
        layer, _, norm = path.removesuffix(".weight").rpartition(".")
        reader = f"{layer}.{_FUSED_NORMS.get(norm)}"
        fused = [f"{reader}.layer_norm_weight"] if f"{reader}.weight" in maps else []
        found[path] = _Parameter(elements, own, megatron, _within_wrapper(fused, bool(wrapped)))
    if architecture.tied:
        head, embedding = found.pop("output_layer.weight"), found["embedding.word_embeddings.weight"]
        embedding.own_names |= head.own_names
        embedding.megatron_names |= head.megatron_names
        embedding.tied = True
    return list(found.values())


def _megatron_names(mapped: WeightMap, expert: int) -> Iterator[str]:
    yield mapped.path
    if mapped.experts:
        # With grouped matmuls, and without.
        yield f"{mapped.path}{expert}"
        yield mapped.path.replace(".experts.", f".experts.local_experts.{expert}.")


def _within_wrapper(names: Iterable[str], is_wrapper: bool) -> list[str]:
    return [prefix + name for name in names for prefix in ("", "language_model.")[: 1 + is_wrapper]]
