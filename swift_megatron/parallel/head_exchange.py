"""The all-to-all that turns CP's split of a pack's tokens into a split of heads, and back. Both are differentiable.

Of the pack's 2 x CP equal chunks, a rank holds the one at its own number and the one as far from the end.
"""

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor


def tokens_to_heads(own_tokens: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[t, heads, ...] as [t * CP, heads / CP, ...]: the whole pack in its order, for this rank's run of heads."""
    ranks = group.size()
    by_rank = own_tokens.unflatten(1, (ranks, -1)).transpose(0, 1).contiguous()
    early, late = all_to_all(group, by_rank).unflatten(1, (2, -1)).unbind(1)
    return torch.cat([early, late.flip(0)]).flatten(0, 1)


def heads_to_tokens(own_heads: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The inverse of `tokens_to_heads`."""
    early, late = own_heads.unflatten(0, (2, group.size(), -1)).unbind()
    by_rank = torch.cat([early, late.flip(0)], dim=1).contiguous()
    return all_to_all(group, by_rank).transpose(0, 1).flatten(1, 2)
