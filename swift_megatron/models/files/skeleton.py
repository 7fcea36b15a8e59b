"""The model that transformers builds for a checkpoint, without weights. It says what the stored names mean."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from swift_megatron.errors import ModelError
from swift_megatron.models.files.conversions import Stacked
from swift_megatron.models.files.wrappers import is_wrapper
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.vision.families import VISION_FAMILIES
from swift_megatron.models.vision.spec import part_of
from swift_megatron.models.weights.mapping import end_names

# transformers ignores multi-token-prediction layers by the numbers that they have in the published models only.
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")


class Skeleton:
    """A live name is a key of the state dict of `model`.

    Attributes:
        tower: The live names outside the text model of a vision-language model.
    """

    def __init__(self, config: Any, architecture: ModelSpec) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter

        self._architecture, self.model = architecture, _build(config)
        self._vision = VISION_FAMILIES.get(config.model_type)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in self.model.state_dict().items()}
        rules = get_model_conversion_mapping(self.model)
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        self._prefixes = self._text_prefixes() if is_wrapper(config) else {}
        text = tuple(self._prefixes.values())
        self.tower = {name for name in self.shapes if text and not name.startswith(text)}

    def wrapped(self, name: str) -> str:
        """One of the spec's names, for a tensor or a module, within a vision-language model."""
        if self._vision and part_of(self._vision, name) != "llm":
            return name
        first, _, rest = name.partition(".")
        return (self._prefixes.get(first, f"{first}.") + rest).removesuffix(".")

    def live_name(self, name: str) -> str:
        """Of one of the spec's tensors. A single expert's is what it would be if experts were not stacked."""
        name = self.wrapped(name)
        return name if name in self.shapes else self.renamed(name, {})

    def renamed(self, stored: str, known: Mapping[str, Any]) -> str:
        """Without converters. The base model's prefix is added or removed if that gives a `known` name."""
        return self._rename(stored, [], known)[0]

    def converted(self, stored: str, known: Mapping[str, Any]) -> tuple[str, Any, str | None]:
        """Where transformers loads a tensor to; the converter that takes it, if any; and the pattern that it fits."""
        name, pattern = self._rename(stored, self._converters, known)
        if name not in known and stored in known:
            return stored, None, None
        converter = pattern and next(each for each in self._converters if pattern in each.source_patterns)
        return name, converter, pattern

    def ignores(self, *names: str) -> bool:
        return any(self._ignored.search(name) for name in names)

    @functools.cached_property
    def tied(self) -> dict[str, set[str]]:
        """The live names of each parameter that has several."""
        names: dict[int, set[str]] = defaultdict(set)
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            names[id(parameter)].add(name)
        return {name: group for group in names.values() if len(group) > 1 for name in group}

    @property
    def ties_inner_weights(self) -> bool:
        """Whether any parameter but the embedding has several names, as Zamba's shared layers do."""
        embedding = self.live_name(end_names(self._architecture)[0])
        return any(embedding not in names for names in self.tied.values())

    @functools.cached_property
    def transposed(self) -> set[str]:
        """The weights of GPT-2's `Conv1D` layers, which a spec lists as `nn.Linear` holds them."""
        from transformers.pytorch_utils import Conv1D

        return {f"{name}.weight" for name, module in self.model.named_modules() if isinstance(module, Conv1D)}

    @functools.cached_property
    def computed_buffers(self) -> set[str]:
        """Older releases of transformers stored some of them."""
        return {name for name, _ in self.model.named_buffers(remove_duplicate=False)} - self.shapes.keys()

    @functools.cached_property
    def stacks(self) -> dict[str, Stacked]:
        """The live tensors that hold the spec's single experts."""
        stacks = {}
        for each in self._architecture.weights():
            first = next(iter(each.shapes))
            if "{expert}" not in first:
                continue
            module = self.live_name(first.format(expert=0)).rpartition(".experts.0.")[0] + ".experts"
            name = f"{module}.{'gate_up_proj' if len(each.shapes) == 2 else 'down_proj'}"
            name += "_bias" * first.endswith(".bias")
            if name in self.shapes:
                experts, (rows, *columns) = self.model.get_submodule(module), each.shapes[first]
                parts = expert_rows(rows, len(each.shapes), interleaved=not experts.is_concatenated)
                views: dict[str, Any] = {
                    tensor: (expert, part, *map(range, columns))
                    for expert in range(each.experts)
                    for tensor, part in zip(each.shapes_of(expert), parts, strict=True)
                }
                stack = Stacked(name, (each.experts, rows * len(parts), *columns), views)
                stacks[name] = stack.transpose(name) if columns and experts.is_transposed else stack
        return stacks

    @functools.cached_property
    def _ignored(self) -> re.Pattern[str]:
        listed = (getattr(module, "_keys_to_ignore_on_load_unexpected", None) for module in self.model.modules())
        config = self._architecture.hf_config
        first, count = self._architecture.num_layers, max(getattr(config, key, None) or 0 for key in _MTP_COUNTS)
        layers = [rf"^model\.(language_model\.)?layers\.{index}\." for index in range(first, first + count)]
        # These patterns are not anchored: GPT-2's "attn.bias" is for names that nothing else claims.
        return re.compile("|".join({r"(^|\.)mtp[._]", *layers, *(each for keys in listed for each in keys or ())}))

    def _rename(self, stored: str, converters: list[Any], known: Mapping[str, Any]) -> tuple[str, str | None]:
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(stored, self._renamings, converters, self.model.base_model_prefix, known)

    def _text_prefixes(self) -> dict[str, str]:
        """The first component of a name in the text model -> what stands for it in the wrapper."""
        paths = {module: path for path, module in self.model.named_modules()}
        embedding, head = f"{paths[self.model.get_input_embeddings()]}.weight", self.model.get_output_embeddings()
        own = end_names(self._architecture)[0]
        if own == embedding:
            return {}
        first, _, rest = own.partition(".")
        return {first: embedding.removesuffix(rest), "lm_head": f"{paths[head]}."}


def expert_rows(rows: int, parts: int, *, interleaved: bool) -> list[range]:
    """Where the rows of each projection, such as gate and up, lie among those of all."""
    if interleaved:
        return [range(part, parts * rows, parts) for part in range(parts)]
    return [range(part * rows, (part + 1) * rows) for part in range(parts)]


def _build(config: Any) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    auto = AutoModelForImageTextToText if is_wrapper(config) else AutoModelForCausalLM
    # Only --trust_remote_code gives a config a class from the model's own folder.
    remote = type(config).__module__.startswith("transformers_modules")
    try:
        with torch.device("meta"):
            return auto.from_config(copy.deepcopy(config), trust_remote_code=remote, attn_implementation="eager")
    except Exception as error:  # A model's constructor may raise anything.
        cause = " ".join(str(error).split())[:300]
        raise ModelError(
            f"transformers cannot build {config.name_or_path or config.model_type} ({type(error).__name__}: {cause}), "
            "so its tensors cannot be placed. Install what it asks for, or check config.json."
        ) from None
