"""What must hold for any model that we train."""

import numpy as np
import pytest
from peft import PeftModel

from tests.checkpoint import support as checkpoints
from tests.families.oracle import BETA, dpo_loss, gradients
from tests.models import oracle
from tests.models.support import run
from tests.support.training import assert_same_tensors, make_config


def assert_equals_transformers(model, dataset, folder, dp=1, cuda=False, **flags):
    """DPO, so that each prompt is shared. Returns the run, whose saved model is compared too."""
    flags = {"train_iters": 1, "micro_batch_size": 2, "beta": BETA} | flags
    result = run(make_config("dpo", model, dataset("dpo"), **flags), folder, dp, cuda)
    expected, samples, ours = oracle.load(model), result.steps[0], result.trace.gradients[0]
    oracle.assert_gives(expected, samples, result.before)
    loss = dpo_loss(expected, samples)
    loss.backward()
    assert result.trace.lines[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_tensors(ours, gradients(expected, ours))
    assert np.abs(result.after - result.before).max() > 0.01
    oracle.assert_gives(oracle.load(folder / "model"), samples, result.after)
    return result


def assert_adapter_loads_in_peft(model, dataset, folder, cuda=False, **flags):
    """The second step's gradients, when B is no longer 0, are PEFT's too wherever it has the same factors."""
    flags = {"tuner_type": "lora", "lora_rank": 4, "lora_alpha": 8, "lr": 1e-2, "micro_batch_size": 2} | flags
    first = run(make_config("sft", model, dataset("sft"), train_iters=1, **flags), folder, cuda=cuda)
    assert np.abs(first.after - first.before).max() > 0.01
    adapted = PeftModel.from_pretrained(oracle.load(model), folder / "adapter", is_trainable=True).eval()
    oracle.assert_gives(adapted, first.steps[0], first.after)
    oracle.assert_gives(oracle.load(folder / "model"), first.steps[0], first.after)

    second = run(make_config("sft", model, dataset("sft"), train_iters=2, **flags), cuda=cuda)
    (-oracle.logprobs(adapted, second.steps[1]).mean()).backward()
    theirs = {name.replace(".default", ""): each.grad for name, each in adapted.named_parameters()}
    ours = {name: each for name, each in second.trace.gradients[1].items() if ".experts." not in name}
    assert_same_tensors(ours, {name: theirs[name] for name in ours})


def assert_resumes(model, dataset, folder, **flags):
    whole, broken = (
        checkpoints.resumable("sft", model, dataset("sft"), folder / name, train_iters=2, lr_warmup_iters=0, **flags)
        for name in ("whole", "broken")
    )
    checkpoints.run(broken, stop_after=1)
    ends = [checkpoints.run(config) / "checkpoint-2" for config in (broken, whole)]
    checkpoints.assert_same_checkpoint(*ends)
    before, after = (oracle.load(each).state_dict() for each in (folder / "broken/checkpoint-1", ends[0]))
    assert any(not before[name].equal(after[name]) for name in after)
