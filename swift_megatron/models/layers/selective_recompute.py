"""`--recompute_granularity selective`: free what norms and activations produce, and make it again for backward.

Both are cheap functions of tensors that backward keeps anyway, and together about 30% of a layer's activations.
Attention scores, which Megatron recomputes in this mode, are never stored here in any mode.
"""

from typing import Any

import torch
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn


def recompute_selectively(layer: Any) -> None:
    """Call it after adapters are attached, so that these hooks see the outputs that theirs have changed."""
    for norm, reader in ((layer.input_layernorm, layer.self_attention), (layer.pre_mlp_layernorm, layer.mlp)):
        # Without a norm, the reader's input is the residual itself.
        if not isinstance(norm, IdentityOp):
            _free_between(norm, reader)
    if hasattr(layer.mlp, "linear_fc1"):
        _free_between(layer.mlp.activation_func, layer.mlp.linear_fc2)


def _free_between(producer: nn.Module, reader: nn.Module) -> None:
    """Free `reader`'s input, which is `producer`'s output, until `reader`'s backward begins."""
    sources: list[Tensor] = []

    def note(_: nn.Module, inputs: Any, output: Any) -> None:
        sources[:] = [inputs[0].detach()]

    def free(_: nn.Module, inputs: Any, output: Any) -> None:
        # `.data` has its own version counter, so autograd does not take the refill for a change.
        pending = [inputs[0].data, sources.pop()]
        if not output[0].requires_grad:
            return
        size = inputs[0].untyped_storage().nbytes()

        @torch.no_grad()
        def refill(_: Tensor) -> None:
            freed, source = pending
            # The graph outlives this layer's backward; it must not keep the two tensors.
            pending.clear()
            freed.untyped_storage().resize_(size)
            freed.copy_(producer.forward(source).view_as(freed))

        output[0].register_hook(refill)
        inputs[0].untyped_storage().resize_(0)

    producer.register_forward_hook(note)
    reader.register_forward_hook(free)
