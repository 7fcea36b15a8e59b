"""torch takes [t, 1, h] states with unusual strides as t products of one row, each reading the whole weight."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.ranks import run_ranks
from tests.support.training import make_config, ranks_needed, start_trainer

slow = pytest.mark.slow


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.whole, self.row_by_row = 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.whole += func is torch.ops.aten.mm.default
        if func is torch.ops.aten.bmm.default and len(args[1]) > 1 and args[1].stride(0) == 0:
            self.row_by_row.append(tuple(args[1].shape))
        return func(*args, **(kwargs or {}))


def products_of_a_step(config):
    trainer = start_trainer(config)
    with Products() as products:
        trainer.train_step()
    return products.whole, products.row_by_row


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("dpo", {}),
        ("sft", {"tuner_type": "lora"}),
        pytest.param("grpo", {"beta": 0.04}, marks=slow),
        pytest.param("dpo", {"tp": 2}, marks=slow),
        pytest.param("dpo", {"tp": 2, "sp": True, "tuner_type": "lora"}, marks=slow),
        pytest.param("dpo", {"pp": 2}, marks=slow),
    ],
)
@pytest.mark.slow
def test_a_frozen_weight_meets_all_rows_in_one_product(task, flags, tiny_model, dataset):
    config = make_config(task, tiny_model(), dataset(task), torch_dtype="bfloat16", **flags)
    for whole, row_by_row in run_ranks(ranks_needed(config), products_of_a_step, config):
        assert whole > 0
        assert row_by_row == []
