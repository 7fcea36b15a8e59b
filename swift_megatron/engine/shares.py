"""What Megatron's optimizers step on this rank."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from torch import Tensor


class Share(NamedTuple):
    """`master` is the fp32 tensor that is stepped for `parameter`'s elements from `first` on."""

    parameter: Tensor
    master: Tensor
    first: int


def shares_of(part: Any) -> Iterator[Share]:
    """`part` is one of `Learner.parts`, and no stub."""
    sharded = isinstance(part, DistributedOptimizer)
    if sharded:
        owners = part.model_float16_groups + part.model_fp32_groups
        stepped = part.shard_fp32_from_float16_groups + part.shard_fp32_groups
    elif hasattr(part, "float16_groups"):
        owners = part.float16_groups + part.fp32_from_fp32_groups
        stepped = part.fp32_from_float16_groups + part.fp32_from_fp32_groups
    else:
        owners = stepped = [group["params"] for group in part.optimizer.param_groups]
    for parameters, masters in zip(owners, stepped, strict=True):
        for parameter, master in zip(parameters, masters, strict=True):
            yield Share(parameter, master, part._get_model_param_range_map(parameter)["param"].start if sharded else 0)
