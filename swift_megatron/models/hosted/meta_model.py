"""A transformers model without weights, and where its embedding, layers and head are."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

EMBEDDING_PATH, LAYERS_PATH, MODEL_PATH = "embedding.word_embeddings", "decoder.layers", "hf_model"


class CannotHost(Exception):
    """Its text is a clause that says why."""


def pattern(name: str) -> str:
    """A name without its numbers, which is the same in a shrunken copy."""
    return re.sub(r"(?<=[._])\d+(?=\.|$)", "*", name)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and stored buffers that a module itself holds."""
    for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and attribute not in module._non_persistent_buffers_set:
            yield attribute, tensor


def replace_conv1d(model: nn.Module) -> None:
    """GPT-2's `Conv1D` is a linear layer with a transposed weight. Here it becomes an `nn.Linear`."""
    from transformers.pytorch_utils import Conv1D

    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            linear = nn.Linear(module.nx, module.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(module.weight.detach().t().contiguous()), module.bias
            model.set_submodule(name, linear)


class MetaModel:
    """The model is on the meta device.

    Attributes:
        tensors: Each stored tensor once, under the name that a checkpoint keeps.
        aliases: For each other name of a tensor, the one in `tensors`.
    """

    def __init__(self, config: Any, dtype: torch.dtype = torch.float32, *, eager: bool = False) -> None:
        from transformers import AutoModelForCausalLM

        kernels = dict.fromkeys(("attn_implementation", "experts_implementation"), "eager" if eager else None)
        # Reading the config has already asked for --trust_remote_code, if its class is not transformers' own.
        remote = not type(config).__module__.startswith("transformers.")
        with torch.device("meta"):
            self.model: Any = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, trust_remote_code=remote, **kernels
            )
        replace_conv1d(self.model)
        self.text_config = self.model.config.get_text_config(decoder=True)
        names = {module: name for name, module in self.model.named_modules()}
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if not isinstance(embedding, nn.Embedding) or not isinstance(head, nn.Linear):
            raise CannotHost("it does not start with one embedding and end with one linear head")
        self.embedding, self.head = embedding, head
        self.layers = _find_layers(self.model)
        self.embedding_name, self.head_name = names[self.embedding], names[self.head]
        self.layers_name = names[self.layers]
        self.tied = self.head.weight is self.embedding.weight
        self.tensors, self.aliases = self._distinct_tensors()

    def owner(self, name: str) -> tuple[Any, str]:
        """The module that holds a tensor, and the attribute."""
        parent, _, attribute = name.rpartition(".")
        return self.model.get_submodule(parent), attribute

    def layer_of(self, name: str) -> int | None:
        inside = name.startswith(f"{self.layers_name}.")
        return int(name.removeprefix(f"{self.layers_name}.").partition(".")[0]) if inside else None

    def path(self, name: str) -> str:
        """Where a chunk holds a tensor, in the words of Megatron's GPT model."""
        for prefix, path in ((self.embedding_name, EMBEDDING_PATH), (self.layers_name, LAYERS_PATH)):
            if name.startswith(f"{prefix}."):
                return path + name.removeprefix(prefix)
        return f"{MODEL_PATH}.{name}"

    def _distinct_tensors(self) -> tuple[dict[str, Tensor], dict[str, str]]:
        copies = getattr(self.model, "all_tied_weights_keys", None) or {}
        listed = [
            (f"{parent}.{attribute}".removeprefix("."), tensor)
            for parent, module in self.model.named_modules()
            for attribute, tensor in own_tensors(module)
            if tensor.numel() and (module, attribute) != (self.head, "weight")
        ]
        kept: dict[int, str] = {id(self.embedding.weight): f"{self.embedding_name}.weight"}
        for name, tensor in sorted(listed, key=lambda each: each[0] in copies):
            kept.setdefault(id(tensor), name)
        tensors = {name: tensor for name, tensor in listed if kept[id(tensor)] == name}
        return tensors, {name: kept[id(tensor)] for name, tensor in listed if name not in tensors}


def _find_layers(model: Any) -> nn.ModuleList:
    """The decoder's largest list of modules."""
    for parent in (model.get_decoder(), model):
        if lists := [module for module in parent.modules() if isinstance(module, nn.ModuleList) and len(module)]:
            embeddings = [each for each in lists if isinstance(each[0], nn.Embedding)]
            others = [each for each in lists if each not in embeddings] or lists
            return max(others, key=lambda each: sum(map(torch.numel, each.parameters())))
    raise CannotHost("it has no list of layers")
