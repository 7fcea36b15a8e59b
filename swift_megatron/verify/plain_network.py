"""Loads a `ModelSource` in transformers, and finds our tensors in it."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from swift_megatron.models.files.model_config import quantization_config
from swift_megatron.models.source import ModelSource
from swift_megatron.models.spec import SCORE
from swift_megatron.models.weights.mapping import end_names, tensor_shapes
from swift_megatron.types import Image


class Place(NamedTuple):
    """Where one of our tensors lies in a parameter of a `Network`: transformers stacks a layer's experts."""

    path: str
    at: Any = ...
    transposed: bool = False

    def of(self, tensor: Tensor) -> Tensor:
        """Its view of that parameter, or of anything of that shape."""
        return tensor[self.at].mT if self.transposed else tensor[self.at]


class Network(nn.Module):
    """A language model, or its body under a scalar head. A classifier itself would score only the last token."""

    def __init__(self, source: ModelSource, dtype: torch.dtype) -> None:
        """In `dtype`, so that the weights are rounded as the trainer's are."""
        super().__init__()
        shape = source.architecture
        self.model: Any = _load(source, dtype)
        self._vision: Any = shape.vision
        self.score: nn.Linear | None = None
        known = self.model.get_output_embeddings().weight.shape[0]
        if shape.vocab_size > known:
            self.model.resize_token_embeddings(shape.vocab_size, mean_resizing=False)
            for module in (self.model.get_input_embeddings(), self.model.get_output_embeddings()):
                module.weight.data[known:] = module.weight.data[:known].float().mean(0)
        head = self.model.get_output_embeddings()
        if shape.head == "scalar":
            del head.weight
            self.score = nn.Linear(shape.hidden_size, shape.num_labels, bias=False)
            if SCORE in source.files.shapes:
                self.score.weight.data = source.files.read(SCORE).to(dtype)
        elif not shape.tied and head.weight is self.model.get_input_embeddings().weight:
            head.weight = nn.Parameter(head.weight.detach().clone())

    def forward(self, tokens: Tensor, positions: Tensor, images: Sequence[Image] = ()) -> Tensor:
        """[n, outputs] of the head at [n] positions of one sequence, which shows `images` in this order."""
        inputs = {"input_ids": tokens[None], "use_cache": False} | (
            self._image_inputs(tokens, images) if images else {}
        )
        if self.score is not None:
            return self.score(self.model.base_model(**inputs)[0][0, positions])
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            return self.model(**inputs, logits_to_keep=positions).logits[0]
        return self.model(**inputs).logits[0, positions]

    def _image_inputs(self, tokens: Tensor, images: Sequence[Image]) -> dict[str, Any]:
        """The images go through the image processor together, as they do in transformers' combined processors."""
        processor, is_image = self._vision.processor, tokens[None] < 0
        pictures = [processor.picture(image) for image in images]
        pixels = processor.transformers([pictures], return_tensors="pt", **processor.family.arguments)
        inputs = {name: pixels[name].to(tokens.device) for name in processor.family.inputs}
        inputs["input_ids"] = tokens[None].masked_fill(is_image, processor.placeholder_id)
        takes = inspect.signature(self.model.forward).parameters
        return inputs | {name: is_image.long() for name in ("mm_token_type_ids", "token_type_ids") if name in takes}

    def places(self, source: ModelSource) -> dict[str, Place]:
        """Every parameter that transformers would train. One that we do not know keeps its own name."""
        skeleton = source.skeleton
        ours = {skeleton.live_name(name): name for name in tensor_shapes(source.architecture)}
        frozen = {path for path, each in skeleton.model.named_parameters() if not each.requires_grad}
        places = {} if self.score is None else {SCORE: Place("score.weight")}
        for path, parameter in self.model.named_parameters():
            if stack := skeleton.stacks.get(path):
                places |= {name: Place(f"model.{path}", stack.index(name), stack.transposed) for name in stack.names}
            elif parameter is self.model.get_input_embeddings().weight:
                places[end_names(source.architecture)[0]] = Place(f"model.{path}")
            elif path not in frozen:
                places[ours.get(path, path)] = Place(f"model.{path}", ..., path in skeleton.transposed)
        return places


def _load(source: ModelSource, dtype: torch.dtype) -> Any:
    shape, config = source.architecture, copy.deepcopy(source.config)
    if quantisation := quantization_config(source.description.json("config.json")):
        config.quantization_config = quantisation | {"dequantize": True}
    # It would list the layers past a cut as unexpected.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Only transformers' plainest attention applies a soft cap.
    plainest = getattr(shape.hf_config, "attn_logit_softcapping", None) or (shape.hosting and shape.hosting.eager)
    kind = type(source.skeleton.model)
    if shape.cut_layers:
        kind = _cut(kind, source.skeleton.wrapped(shape.layers[0].name).rpartition(".")[0], shape.num_layers)
    return kind.from_pretrained(
        source.folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager" if plainest else None,
        experts_implementation="eager",
    )


def _cut(kind: Any, layers: str, count: int) -> Any:
    """The class without its last layers, which then never load. The config stays whole, since layers depend on it."""

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)
        del self.get_submodule(layers)[count:]

    # transformers looks a class up by its name and module.
    return type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})
