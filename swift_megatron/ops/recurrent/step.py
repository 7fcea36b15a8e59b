"""One token's convolution and delta rule, on stored states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swift_megatron.ops.recurrent.delta_rule import unit_length
from swift_megatron.utils.compiled import compiled_on_cuda


@compiled_on_cuda
def step(inputs: Tensor, weight: Tensor, gates: Tensor, history: Tensor, states: Tensor, advance: Tensor) -> Tensor:
    """[rows, value heads, value_dim]. The first three arguments are those of `Recurrence.mix`.

    Args:
        history: [rows, kernel - 1, key heads, c] the inputs before these, updated in place.
        states: [rows, value heads, key_dim, value_dim] in fp32, updated in place.
        advance: [] bool. If false, both keep their values.
    """
    rows, heads, key_dim, _ = states.shape
    window = torch.cat([history, torch.where(advance, inputs, 0)[:, None]], 1)
    history.copy_(torch.where(advance, window[:, 1:], history))
    # Rounded as in the trainer.
    mixed = F.silu((window * weight).sum(1)).to(inputs.dtype).float()
    pairs = unit_length(mixed[..., : 2 * key_dim].unflatten(-1, (2, key_dim)))[0]
    pairs = pairs[:, :, None].expand(-1, -1, heads // inputs.shape[1], -1, -1).flatten(1, 2)
    log_decay, beta = torch.where(advance, gates, 0).split(1, -1)
    decay = log_decay.exp()[..., None]
    (query, key), (answer, recalled) = pairs.unbind(2), (pairs @ states * decay).unbind(2)
    update = beta * (mixed[..., 2 * key_dim :].reshape(rows, heads, -1) - recalled)
    states.mul_(decay).addcmul_(key[..., None], update[:, :, None])
    return ((answer + (query * key).sum(-1, keepdim=True) * update) * key_dim**-0.5).to(inputs.dtype)
