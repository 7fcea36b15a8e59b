"""A hosted model's description: its tensors, how it may run, and what it cannot do."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.models.blocks.base import ActivationSettings, Block, Divided, WeightMap
from swift_megatron.models.blocks.cache import KVSpec
from swift_megatron.models.spec import SCORE, ModelSpec
from swift_megatron.parallel.layout import Layout

Mode = Literal["shared", "packs", "rows"]
MODES: dict[Mode, str] = {"shared": "shared prefixes", "packs": "plain packs", "rows": "one row at a time"}


@dataclass(frozen=True)
class Hosting:
    """What the comparison found. The sets hold names without their numbers.

    Attributes:
        eager: Whether only transformers' plainest attention and experts gave the right result.
        logit_scale, logit_softcap: What the model does to the head's output, in that order.
        layer_outputs: The length of the tuple that a layer returns, or 0 for a bare tensor.
        before_layers: Tensors outside the layers that act before them.
        unused: Parameters that the language loss gives no gradient.
        linears: Modules that were called as linear layers, and so can carry an adapter.
        cuts: Whether only the hidden states cross between any two layers.
        caches_keys: Whether attention alone mixes the tokens, so that the built-in sampler's KV cache serves it.
        scores: Whether transformers' classifier of this type reads the same hidden states with one `score` row.
        table_length: The longest sequence, if the model looks its positions up in a table.
        rope_length: The length above which the rope depends on a sequence's length, if it ever does.
        because: Why a model that has a family is hosted instead.
    """

    mode: Mode = "rows"
    eager: bool = False
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    layer_outputs: int = 0
    before_layers: frozenset[str] = frozenset()
    unused: frozenset[str] = frozenset()
    linears: frozenset[str] = frozenset()
    cuts: bool = False
    caches_keys: bool = False
    scores: bool = False
    table_length: int | None = None
    rope_length: int | None = None
    because: str | None = None

    @property
    def summary(self) -> str:
        return f"transformers' layers, {MODES[self.mode]}" + (f" ({self.because})" if self.because else "")


@dataclass(frozen=True, kw_only=True)
class HostedBlock(Block):
    """A layer, or what lies outside the layers. Its costs are estimated from its matrices.

    Attributes:
        active_experts: The share of a stack of experts that one token meets.
    """

    maps: tuple[WeightMap, ...] = ()
    counts: tuple[Divided, ...] = ()
    keys: KVSpec | None = None
    hidden_size: int = 0
    active_experts: float = 1.0

    def module_spec(self, backend: Any) -> Any:
        raise TypeError("transformers builds a hosted block.")

    def weights(self) -> tuple[WeightMap, ...]:
        return self.maps

    def divided(self) -> tuple[Divided, ...]:
        return self.counts

    def cache(self) -> KVSpec | None:
        return self.keys

    def flops(self) -> tuple[int, int]:
        return round(
            sum(2 * uses * rows * columns for uses, rows, columns, _ in self._matrices())
        ), 4 * self.hidden_size

    def saved_activations(self, settings: ActivationSettings) -> float:
        # Unfused norms, rotations and gates keep each output about once more.
        return sum(
            uses * (columns + 2 * rows) / (settings.tp if split else 1)
            for uses, rows, columns, split in self._matrices()
        )

    def _matrices(self) -> Iterator[tuple[float, int, int, bool]]:
        """How often a token meets each, its rows and columns, and whether TP splits it."""
        for each in self.maps:
            (shape,) = each.shapes.values()
            if len(shape) > 1:
                uses = math.prod(shape[:-2]) * (self.active_experts if "experts" in each.path else 1)
                yield uses, shape[-2], shape[-1], each.split != "whole"


@dataclass(frozen=True, kw_only=True)
class HostedSpec(ModelSpec):
    """Attributes:
    model_config: What transformers builds the model from. `hf_config` is its text part.
    before_layers, after_layers: The tensors of the first and of the last stage, from the embedding to the head.
    built_vocab_size: `vocab_size` before any token was added.
    sharing_modules: Those that have a tensor in common with another module, apart from a tied head's weight.
    """

    hosting: Hosting
    model_config: Any = dataclasses.field(repr=False)
    before_layers: tuple[WeightMap, ...]
    after_layers: tuple[WeightMap, ...]
    built_vocab_size: int
    sharing_modules: frozenset[str]

    @property
    def experts(self) -> None:
        """Megatron's MoE layer does not run them."""

    def carried(self, layout: Layout, layers: int | None = None) -> dict[str, int]:
        return {}

    def caches(self, layers: Iterable[int]) -> dict[int, Any]:
        return {index: keys for index in layers if (keys := self.layers[index].cache())}

    def first_weights(self) -> Iterator[WeightMap]:
        yield self._grown(self.before_layers[0])
        yield from self.before_layers[1:]

    def weights(self) -> Iterator[WeightMap]:
        *others, head = self.after_layers
        yield from self.first_weights()
        for index, layer in enumerate(self.layers):
            yield from layer.weights_at(f"decoder.layers.{index}")
        yield from others
        scalar = WeightMap(head.path, {SCORE: (self.num_labels, self.hidden_size)}, "head")
        yield scalar if self.head == "scalar" else self._grown(head)

    def check_length(self, tokens: int, source: str, *, sampled: bool = False, shared: bool = True) -> None:
        if (most := self.hosting.table_length) and tokens > most:
            raise ConfigError(
                f"{source} a sequence of {tokens} tokens, but {self._name} has only {most} positions. "
                f"Stay within {most} tokens."
            )
        super().check_length(tokens, source, sampled=sampled, shared=shared)

    def check_trained(self, tensors: Iterable[str]) -> None:
        """Of those that an adapter trains in full."""
        if shared := sorted(self.sharing_modules & {name.removesuffix(".weight") for name in tensors}):
            raise ConfigError(
                f"--modules_to_save trains {shared[0]}, which shares a tensor with another module of {self._name}. "
                "PEFT would load a copy that only one of them uses. Leave it out, or use --tuner_type full."
            )

    def check_layout(self, layout: Layout) -> None:
        asked = {
            "--context_parallel_size above 1": layout.cp > 1,
            "--expert_model_parallel_size above 1": layout.ep > 1,
            "--expert_tensor_parallel_size above 1": layout.etp > 1,
            "--sequence_parallel true": layout.sequence_parallel,
        }
        self._refuse(asked)
        if layout.pp > 1 and not self.hosting.cuts:
            raise ConfigError(
                f"--pipeline_model_parallel_size {layout.pp} cannot cut {self._name}: its layers pass each other more "
                "than the hidden states, or share weights. Use 1."
            )
        if 0 in layout.chunk_layers(self.num_layers):
            raise ConfigError(
                f"--pipeline_model_parallel_layout or --account_for_*_in_pipeline_split leaves a stage with none of "
                f"the layers of {self._name}, whose own forward pass needs one on each. Give every stage a layer."
            )
        if layout.tp > 1 and not any(each.split != "whole" for layer in self.layers for each in layer.weights()):
            raise ConfigError(
                f"--tensor_model_parallel_size {layout.tp} cannot split {self._name}: transformers has no plan for "
                "splitting its layers. Use 1."
            )
        super().check_layout(layout)

    def check_flags(self, config: TrainConfig) -> None:
        self._refuse(
            {
                "--transformer_impl transformer_engine": config.transformer_impl == "transformer_engine",
                "--overlap_grad_reduce true": config.overlap_grad_reduce,
                "--moe_aux_loss_coeff": bool(config.moe_aux_loss_coeff),
                "--moe_z_loss_coeff": bool(config.moe_z_loss_coeff),
                "--recompute_num_layers above 1 with --recompute_method uniform": config.recompute_method == "uniform"
                and (config.recompute_num_layers or 1) > 1,
            }
        )
        if self.head == "scalar" and not self.hosting.scores:
            raise ConfigError(
                f"{self._name} cannot be a reward model or a critic, or classify: transformers has no classifier of "
                "that type that scores its last hidden state. Use another model."
            )
        others = (each for each in self.weights() if each.split != "vocabulary" and each.kind != "head")
        sized = [name for each in others for name, shape in each.shapes.items() if self.built_vocab_size in shape]
        if self.vocab_size != self.built_vocab_size and sized:
            raise ConfigError(
                f"The tokenizer needs {self.vocab_size} ids, but {self._name} has {self.built_vocab_size} and its "
                f"{sized[0]} cannot grow. Drop --new_special_tokens, or resize the model in transformers first."
            )

    @property
    def _name(self) -> str:
        return f"the hosted model type {self.model_config.model_type}"

    def _refuse(self, asked: dict[str, bool]) -> None:
        if flags := [flag for flag, given in asked.items() if given]:
            raise ConfigError(
                f"{flags[0]} needs a first-class family, and {self._name} runs {self.hosting.summary}. Remove it."
            )

    def _grown(self, mapped: WeightMap) -> WeightMap:
        added = self.vocab_size - self.built_vocab_size
        shapes = {name: (rows + added, width) for name, (rows, width) in mapped.shapes.items()}
        return dataclasses.replace(mapped, shapes=shapes)
