"""Spares the backward pass the layers before the first trained tensor."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from swift_megatron.config import TrainConfig
from swift_megatron.models.gpt import PackedGPT


def stop_backward_early(chunk: PackedGPT, frozen_layers: int, config: TrainConfig) -> None:
    """The embedding and the first `frozen_layers` of the whole model are frozen. Autograd sees that within a chunk."""
    layers = list(chunk.decoder.layers)
    if not layers or (count := frozen_layers - (layers[0].layer_number - 1)) < 0:
        return
    if config.recompute_granularity != "full" or not isinstance(chunk, PackedGPT):
        if not chunk.pre_process:
            chunk.register_forward_pre_hook(_detach_received)
    # Router losses are logged by the recomputation.
    elif not (config.moe_aux_loss_coeff or config.moe_z_loss_coeff):
        # Megatron's recompute reaches a layer only if the chunk's input needs a gradient, so it visits all of them.
        group = chunk.config.recompute_num_layers if chunk.config.recompute_method == "uniform" else 1
        for layer in layers[: count - count % group]:
            vars(layer)["forward"] = functools.partial(_unless_recomputing, layer.forward, ModuleTracker())


def _detach_received(chunk: Any, _: Any) -> None:
    if chunk.decoder.input_tensor is not None:
        chunk.set_input_tensor(chunk.decoder.input_tensor.detach())


def _unless_recomputing(forward: Callable[..., Any], tracker: ModuleTracker, hidden_states: Tensor, **rest: Any) -> Any:
    return (hidden_states, None) if tracker.is_bw else forward(hidden_states, **rest)
