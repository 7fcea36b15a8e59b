"""The balance and z losses against their formulas in float64, taken over each unpadded sequence."""

import pytest
import torch

from tests.layouts.support import evaluate_between_steps, train_each
from tests.models import oracle
from tests.models.support import run
from tests.support.training import assert_same_run, assert_same_tensors, make_config

slow = pytest.mark.slow
BALANCE, Z = 3.0, 0.2
ROUTED = {"moe_aux_loss_coeff": BALANCE, "moe_z_loss_coeff": Z}


def router_losses(model, samples):
    """[layers] balance losses and [layers] z losses, each a mean over the step's tokens."""
    seen = []
    for name, module in model.named_modules():
        if name.endswith("mlp.gate"):
            module.register_forward_pre_hook(
                lambda router, args: seen.append(args[0].flatten(0, -2) @ router.weight.double().t())
            )
    balance = z = tokens = 0
    for ids, _ in oracle.sequences(samples):
        seen.clear()
        model(input_ids=ids[None, :-1])
        logits = torch.stack(seen)
        experts, top_k = logits.shape[-1], model.config.num_experts_per_tok
        shares = torch.zeros_like(logits).scatter(-1, logits.topk(top_k).indices, 1 / top_k).mean(1)
        scores = logits.sigmoid() if model.config.model_type == "deepseek_v3" else logits.exp()
        balance += experts * (shares * (scores / scores.sum(-1, keepdim=True)).sum(1)).sum(-1)
        z += logits.logsumexp(-1).square().sum(1)
        tokens += len(ids) - 1
    return balance / tokens, z / tokens


@pytest.mark.parametrize(
    ("task", "family", "flags"),
    [
        # A shared prompt, a reference pass and recompute.
        ("dpo", "qwen3_moe", {"recompute_granularity": "full"}),
        # Padding for SP and CP.
        pytest.param("sft", "qwen2_moe", {"tp": 2, "sp": True, "cp": 2, "ep": 2}, marks=slow),
        ("dpo", "deepseek_v3", {"tp": 2, "sp": True}),
        # Three micro-batches, and so filler; three inline passes without gradient.
        pytest.param(
            "kto", "mixtral", {"pp": 2, "vpp": 2, "global_batch_size": 6, "reference_pass": "inline"}, marks=slow
        ),
    ],
)
@pytest.mark.slow
def test_router_losses_are_their_formulas_over_real_tokens_alone(task, family, flags, tiny_model, dataset):
    plain, routed = (
        run(make_config(task, tiny_model(family), dataset(task), train_iters=1, micro_batch_size=2, **flags | extra))
        for extra in ({}, ROUTED)
    )
    model = oracle.load(tiny_model(family), torch.float64)
    balance, z = router_losses(model, routed.steps[0])
    (BALANCE * balance.sum() + Z * z.sum()).backward()
    added = {name: grad - plain.trace.gradients[0][name] for name, grad in routed.trace.gradients[0].items()}
    assert_same_tensors(added, oracle.gradients(model))
    line = routed.trace.lines[0]
    assert (line["load_balancing_loss"], line["z_loss"]) == pytest.approx((balance.mean().item(), z.mean().item()))
    assert line["loss"] == plain.trace.lines[0]["loss"] and "z_loss" not in plain.trace.lines[0]


@slow
def test_evaluation_neither_logs_nor_changes_the_router_losses(tiny_model, dataset):
    flags = {"val_dataset": [str(dataset("sft", 3, 1))], "micro_batch_size": 8, **ROUTED}
    configs = [make_config("sft", tiny_model("mixtral"), dataset("sft"), **flags)]
    (interrupted,), (unbroken,) = train_each(configs, change=evaluate_between_steps), train_each(configs)
    assert interrupted.evaluation.keys() == {"loss"}
    assert_same_run(interrupted, unbroken, tolerance=0)
