"""Hooks that make a module add its adapter's update to its output."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor, nn

from swift_megatron.models.lora.adapter import Adapter
from swift_megatron.models.lora.dora import DoraFactors
from swift_megatron.models.lora.factors import Linear, LoraFactors
from swift_megatron.models.lora.targets import LoraTargets
from swift_megatron.models.weights.weight_table import Placement
from swift_megatron.ops.grouped_matmul import TokenGroups, grouped_linear


def attach_lora(
    placement: Placement, adapter: Adapter, targets: LoraTargets, dtype: torch.dtype, sequence_parallel: bool
) -> list[LoraFactors]:
    """The factors of those of `placement`'s projections that are adapted."""
    kind, factors = DoraFactors if adapter.dora else LoraFactors, dict[str, LoraFactors]()
    for parts in placement.projections:
        if spec := targets.factors.get(parts[0].module):
            a_of = factors[spec.a_of] if spec.a_of else None
            factors[parts[0].module] = kind(placement, parts, adapter, spec, dtype, sequence_parallel, a_of)
    if not factors:
        return []
    module: Any = placement.module
    module.lora = nn.ModuleList(factors.values())
    projections = [(parts[0], factors.get(parts[0].module)) for parts in placement.projections]

    def updated(output: Tensor, inputs: Tensor, groups: TokenGroups | None = None, *, biased: bool = True) -> Tensor:
        linear: Linear = F.linear if groups is None else functools.partial(grouped_linear, groups=groups)
        updates, bias = [], getattr(module, "bias", None) if biased else None
        # Transformer Engine's layers have an empty bias in place of none.
        bias = bias if bias is not None and bias.numel() else None
        for part, own in projections:
            # Query, key and value rows alternate, one run for each key-value group.
            shape = (*output.shape[:-1], part.groups, part.rows // part.groups)
            update = output.new_zeros(shape) if own is None else own.update(inputs, output, bias, linear)
            updates.append(update.view(shape))
        update = updates[0] if len(updates) == 1 else torch.cat(updates, dim=-1)
        return output + update.flatten(-2).to(output.dtype)

    if placement.path == "output_layer":
        module.register_forward_hook(lambda _, args, operands: module.lora[0].head_operands(*operands))
    elif placement.path.endswith("router"):
        gating = module.gating
        module.gating = lambda inputs: updated(gating(inputs), inputs)
    elif isinstance(module, nn.Linear):
        module.register_forward_hook(lambda _, args, output: updated(output, *args))
    else:
        # Megatron's layers either add their bias or return it.
        module.register_forward_hook(lambda _, args, out: (updated(out[0], *args, biased=out[1] is None), out[1]))
    return list(factors.values())


def keep_bias_gradient(module: Any) -> None:
    """Beside a frozen weight Megatron's own layer gives its bias no gradient, so add the bias outside it."""
    if not isinstance(module, ColumnParallelLinear) or module.bias is None:
        return
    if module.bias.requires_grad and not module.weight.requires_grad:
        module.skip_bias_add = True
        module.register_forward_hook(lambda _, args, output: (output[0] + output[1], None))
