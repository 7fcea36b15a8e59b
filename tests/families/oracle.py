"""DPO in plain transformers, one unpadded sequence at a time, with gradients under the names that we give them."""

import torch
from transformers.core_model_loading import revert_weight_conversion
from transformers.pytorch_utils import Conv1D

from tests.models import oracle

BETA = 0.1


def dpo_loss(model, samples):
    """At the first step, where the reference is the policy."""
    losses = []
    for sample in samples:
        lengths = [int((each.weights != 0).sum()) for each in sample.completions]
        chosen, rejected = (each.sum() for each in oracle.logprobs(model, [sample]).split(lengths))
        losses.append(-torch.nn.functional.logsigmoid(BETA * (chosen - rejected - (chosen - rejected).detach())))
    return torch.stack(losses).mean()


def _single_experts(name, tensor, interleaved):
    parent, _, leaf = name.rpartition(".")
    attribute = "bias" if leaf.endswith("_bias") else "weight"
    for index, own in enumerate(tensor):
        rows = own.t() if interleaved else own
        parts = {"down_proj": rows}
        if leaf.startswith("gate_up"):
            halves = (rows[::2], rows[1::2]) if interleaved else rows.chunk(2)
            parts = dict(zip(("gate_proj", "up_proj"), halves, strict=True))
        yield from ((f"{parent}.{index}.{each}.{attribute}", part) for each, part in parts.items())


def gradients(model, names):
    """Every gradient of `model`, cut and named as in `names`."""
    own = {name: torch.zeros_like(each) if each.grad is None else each.grad for name, each in model.named_parameters()}
    known = dict(revert_weight_conversion(model, dict(own))) | own
    for name, tensor in own.items():
        if tensor.dim() == 2 and isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D):
            known[name] = tensor.t()
        if name.rpartition(".")[0].endswith(".experts"):
            known |= _single_experts(name, tensor, model.config.model_type == "gpt_oss")
    found = {name: known[name] for name in names}
    assert sum(map(torch.numel, found.values())) == sum(map(torch.numel, own.values()))
    return found
