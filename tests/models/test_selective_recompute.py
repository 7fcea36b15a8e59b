import pytest
import torch

from tests.engine.cases import gradients_and_live_bytes
from tests.support.ranks import run_ranks
from tests.support.training import make_config


@pytest.mark.parametrize(("family", "most"), [("llama", 0.8), ("qwen2_moe", 0.96)])
def test_it_holds_less_and_changes_no_gradient_bit(family, most, tiny_model, dataset):
    config = make_config("sft", tiny_model(family), dataset("sft"), micro_batch_size=8)
    (lean, lean_bytes), (plain, plain_bytes) = (
        run_ranks(1, gradients_and_live_bytes, config.replace(recompute_granularity=mode))[0]
        for mode in ("selective", "none")
    )
    assert lean_bytes < most * plain_bytes
    assert all(torch.equal(lean[name], gradient) for name, gradient in plain.items())
