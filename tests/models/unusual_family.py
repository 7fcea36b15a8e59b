"""A family that no file of the package knows: layers of two shapes, and a last norm with tensors of 0 to 3 axes."""

import dataclasses

import torch
from torch import nn

from swift_megatron.models.blocks.base import WeightMap
from swift_megatron.models.blocks.norm import Norm
from swift_megatron.models.families import FAMILIES, llama
from swift_megatron.models.layers.decoder_layer import RMSNorm

# How layer 1 differs from the config.
OTHER_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 6, "intermediate_size": 20}
EXTRA_SHAPES = {"factor": (), "kernel": (3, 5, 32), "shift": (32,)}


def extra_arithmetic(normed, tensors):
    return normed * (tensors.factor + tensors.kernel.square().mean((0, 1))) + tensors.shift


class _ShiftedNorm(RMSNorm):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.factor, self.kernel = (nn.Parameter(torch.empty(EXTRA_SHAPES[name])) for name in ("factor", "kernel"))
        self.register_buffer("offset", torch.zeros(EXTRA_SHAPES["shift"]))

    @property
    def shift(self):
        return self.offset

    def forward(self, hidden):
        return extra_arithmetic(super().forward(hidden), self)


class ShiftedNorm(Norm):
    def module_spec(self, backend):
        return dataclasses.replace(super().module_spec(backend), module=_ShiftedNorm)

    def weights(self):
        own = [WeightMap(name, {name: EXTRA_SHAPES[name]}, "norm") for name in ("factor", "kernel")]
        return [*super().weights(), *own, WeightMap("offset", {"shift": EXTRA_SHAPES["shift"]}, "norm", buffer=True)]


def describe(config):
    usual, other = (llama.describe(each) for each in (config, type(config)(**config.to_dict() | OTHER_SIZES)))
    layers = (usual.layers[0], other.layers[1], *usual.layers[2:])
    return dataclasses.replace(usual, layers=layers, final_norm=ShiftedNorm(**vars(usual.final_norm)))


def register():
    FAMILIES["llama"] = describe


def with_family(function, *arguments):
    """On a rank."""
    register()
    return function(*arguments)
