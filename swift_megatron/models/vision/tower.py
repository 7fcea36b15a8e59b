"""transformers' tower and aligner on the first stage, whole on each of its ranks.

The TP and CP ranks that read one pack share out its images, and sum their features. So each has the gradient of its own
images only: DDP sums those over CP, and `sum_gradients` over TP.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from swift_megatron.errors import ModelError
from swift_megatron.models.vision.family import VisionFamily
from swift_megatron.models.vision.feature_cache import FeatureCache
from swift_megatron.models.vision.placed import PlacedImages
from swift_megatron.models.vision.spec import BASE_MODEL, Part, VisionSpec
from swift_megatron.parallel.main_grad import placeholder_gradient
from swift_megatron.types import Image
from swift_megatron.utils.buckets import plan_buckets
from swift_megatron.utils.transfer import to_device

_BUCKET_BYTES = 128 << 20


class Tower(nn.Module):
    """Attributes:
    cache: Set where the tower is frozen.
    """

    def __init__(self, spec: VisionSpec, config: TransformerConfig, groups: Any, device: torch.device) -> None:
        super().__init__()
        self.spec, self._config, self._device, self._tp, self._cp = spec, config, device, groups.tp, groups.cp
        self.cache: FeatureCache | None = None
        # Not a child, so that each module has one path.
        vars(self)["model"] = model = _build(spec.family, config.params_dtype)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.train()

    def forward(self, hidden: Tensor, images: PlacedImages | None) -> tuple[Tensor, list[Tensor]]:
        """Embeddings with the images' features in place, and what deepstack adds to them, which is 0 for text.

        All are [t, 1, hidden]; under SP, this rank's t / tp. Without images there is nothing to add.
        """
        trained = [each for each in self.parameters() if each.requires_grad] if torch.is_grad_enabled() else []
        anchor = _Anchor.apply(*trained).to(hidden.dtype) if trained else None
        if images is None or not images.images:
            return hidden if anchor is None else hidden + anchor, []
        features = self._all_features(images, anchor)
        rows = images.feature_rows
        if self._config.sequence_parallel:
            rows = np.split(rows, self._tp.size())[self._tp.rank()]
        places = np.flatnonzero(rows >= 0)
        taken = features.index_select(0, to_device(rows[places], self._device))
        first, *later = taken[:, None].split(hidden.shape[-1], dim=-1)
        at = to_device(places, self._device)
        return hidden.index_copy(0, at, first), [torch.zeros_like(hidden).index_copy(0, at, each) for each in later]

    def prefetch(self, images: Iterable[Image], *, over_cp: bool = True) -> None:
        """Start decoding those that this rank will encode. They come in the order of their use."""
        needed = (each for each in images if self._owns(each, over_cp) and not (self.cache and each in self.cache))
        if self.spec.processor:
            self.spec.processor.prefetch(needed)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Always all. Megatron then completes their gathers when this module is called, also if it has no image."""
        return super().parameters()

    def train(self, mode: bool = True) -> Self:
        """Only adapters have dropout, so that a frozen tower's output depends on the image alone."""
        for name, module in self.named_modules():
            module.training = mode and (module is self or "lora" in name.split("."))
        return self

    def tensors(self, part: Part) -> list[Tensor]:
        """Its parameters, those of adapters included."""
        return [each for name, each in self.named_parameters() if self.spec.part_of(BASE_MODEL + name) == part]

    def keep_features(self, other: "Tower | None") -> None:
        """Cache what no training changes: in `other`'s cache, if the same parameters compute what that holds."""
        if other and other.cache:
            parts: list[Part] = ["vit", "aligner"] if other.cache.aligned else ["vit"]
            if all([*map(id, self.tensors(part))] == [*map(id, other.tensors(part))] for part in parts):
                self.cache = other.cache
                return
        aligned = not any(each.requires_grad for each in self.tensors("aligner"))
        if not any(each.requires_grad for each in self.tensors("vit")) and (aligned or self.spec.family.aligns_apart):
            self.cache = FeatureCache(aligned=aligned)

    def recompute_layers(self) -> None:
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in (each for each in self.modules() if isinstance(each, GradientCheckpointingLayer)):
            vars(layer)["forward"] = functools.partial(_recomputed, layer.forward)

    def sum_gradients(self) -> None:
        if self._tp.size() == 1:
            return
        gradients = [vars(each)["main_grad"] for each in self.parameters() if each.requires_grad]
        for bucket in plan_buckets(gradients, lambda each: each.nbytes, _BUCKET_BYTES):
            flat = torch.cat([each.flatten() for each in bucket])
            dist.all_reduce(flat, group=self._tp)
            for each, total in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
                each.copy_(total.view_as(each))

    def _owns(self, image: Image, over_cp: bool) -> bool:
        """By content, so that an image meets the same rank's cache in every pass."""
        cp, tp = divmod(int.from_bytes(image.digest[:8], "little"), self._tp.size())
        return tp == self._tp.rank() and (not over_cp or cp % self._cp.size() == self._cp.rank())

    def _all_features(self, images: PlacedImages, anchor: Tensor | None) -> Tensor:
        over_cp, dtype = images.own is not None, self._config.params_dtype
        width = self._config.hidden_size * (1 + self.spec.family.deepstack)
        parts = [
            self._features(image).to(dtype)
            if self._owns(image, over_cp)
            else torch.zeros(image.length, width, dtype=dtype, device=self._device)
            for image in images.images
        ]
        for image, part in zip(images.images, parts, strict=True):
            if part.shape != (image.length, width):
                raise ModelError(
                    f"The tower gives {len(part)} features for an image that its processor gave {image.length} tokens. "
                    "Restore the model's preprocessor_config.json and processor_config.json."
                )
        features = torch.cat(parts) if anchor is None else torch.cat(parts) + anchor
        # Without SP each TP rank already has the whole gradient of the embeddings.
        groups = [(self._tp, self._config.sequence_parallel), *[(self._cp, True)] * over_cp]
        for group, has_part in (each for each in groups if each[0].size() > 1):
            features = tensor_parallel.reduce_from_tensor_model_parallel_region(features, group=group)
            if has_part:
                features = tensor_parallel.copy_to_tensor_model_parallel_region(features, group=group)
        return features

    def _features(self, image: Image) -> Tensor:
        family, cache = self.spec.family, self.cache
        # TP ranks draw different amounts here, and their common generator must stay in step.
        with tensor_parallel.get_cuda_rng_tracker().fork() if self.training else contextlib.nullcontext():
            if cache is None:
                return family.align(self.model, self._encoded(image))
            if image in cache:
                kept = to_device(cache[image], self._device)
            else:
                # The sampler's inference mode would leave tensors that no backward pass may save.
                with torch.inference_mode(False), torch.no_grad():
                    kept = self._encoded(image)
                    kept = family.align(self.model, kept) if cache.aligned else kept
                    cache.add(image, kept)
            return kept if cache.aligned else family.align(self.model, kept)

    def _encoded(self, image: Image) -> Tensor:
        family, pixels = self.spec.family, dict(self.spec.processor.pixels(image))
        for name in pixels.keys() - {*family.on_host}:
            dtype = self._config.params_dtype if pixels[name].is_floating_point() else pixels[name].dtype
            pixels[name] = to_device(pixels[name], self._device, dtype)
        return family.encode(self.model, pixels)


class _Anchor(torch.autograd.Function):
    """A zero that depends on each trained parameter, and whose backward runs after the tower's.

    So every rank has a backward pass, and DDP hears of the parameters once and in one order, with images or without.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return tuple(placeholder_gradient(each, only_use=False) for each in ctx.parameters)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(forward, *args, use_reentrant=False, determinism_check="none", **kwargs)


def _build(family: VisionFamily, dtype: torch.dtype) -> Any:
    """On the CPU, with empty weights and with the buffers that no checkpoint stores."""
    from transformers import AutoModelForImageTextToText

    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(copy.deepcopy(family.config), dtype=dtype).model
    kept = {name.partition(".")[0] for name in family.vit + family.aligner}
    for name in [name for name, _ in model.named_children() if name not in kept]:
        delattr(model, name)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            stored = name not in module._non_persistent_buffers_set and buffer.is_floating_point()
            setattr(module, name, torch.empty(buffer.shape, dtype=dtype if stored else buffer.dtype))
    # The parameters are still on the meta device, so this fills only the buffers.
    model.initialize_weights()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            setattr(module, name, nn.Parameter(torch.empty(parameter.shape, dtype=dtype)))
    return model
