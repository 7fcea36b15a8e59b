"""vLLM's `routed_experts`, checked and cut down to the layers that have experts."""

import numpy as np

from swift_megatron.engine.router_replay import decoded
from swift_megatron.errors import RunError
from swift_megatron.models.routed_layers import RoutedLayers
from swift_megatron.types import ExpertIndices, RoutedExperts

SERVE_OPTION = "--enable-return-routed-experts"


def read_routed_experts(returned: ExpertIndices | str | None, routed: RoutedLayers, tokens: int) -> RoutedExperts:
    """An engine gives an array and a server its text, with a column for every layer, dense ones too."""
    if returned is None:
        raise RunError(
            f"vLLM returned no routed experts, which --router_replay_mode R3 needs. It lacks {SERVE_OPTION}."
        )
    try:
        indices = decoded(returned) if isinstance(returned, str) else np.asarray(returned)
    except (ValueError, EOFError) as error:
        raise RunError(f"vLLM returned routed experts that cannot be read: {error}") from error
    expected = [tokens, routed.num_layers, routed.top_k]
    if list(indices.shape) != expected or indices.dtype.kind not in "iu":
        raise RunError(
            f"vLLM returned routed experts of {indices.dtype} and the shape {list(indices.shape)}, but the completion "
            f"needs integers of the shape {expected}. It may serve another model."
        )
    indices = np.sort(indices[:, routed.layers])
    # A layer whose kernel reports nothing is left at zeros.
    if indices.min() < 0 or indices.max() >= routed.num_experts or (indices[..., 1:] == indices[..., :-1]).any():
        raise RunError(
            f"vLLM returned routed experts that are not {routed.top_k} different ones of {routed.num_experts} for "
            "each token. It may not record them for this model: use --router_replay_mode R2, or --use_vllm false."
        )
    return RoutedExperts(indices.astype(routed.dtype))
