"""GRPO with the built-in sampler, in every layout of the matrix."""

import numpy as np
import pytest

from tests.layouts import matrix
from tests.support.training import make_config, train


def refuse_unknown_ids(trainer):
    generate, known = trainer.rollouts.sampler.generate, len(trainer.setup.tokenizer)

    def checked(requests, params):
        groups = generate(requests, params)
        assert all(each.tokens.max() < known for group in groups for each in group)
        return groups

    trainer.rollouts.sampler.generate = checked


@pytest.mark.slow
@pytest.mark.parametrize("row", [row for row in matrix.ROWS if "packing" not in row.shared], ids=str)
def test_grpo_samples_from_its_newest_weights_and_learns(row, tiny_model, dataset):
    flags = row.flags | {
        "train_iters": 8,
        "global_batch_size": 64,
        "micro_batch_size": 32,
        "num_generations": 32,
        "max_completion_length": 3,
        "beta": 0.0,
        "lr": 2e-2,
        "log_rollout_offpolicy_metrics": True,
    }
    if row.has("lora"):
        # A random head holds nothing that an adapter of the layers could steer towards the reward.
        flags["target_modules"] = ["all-linear", "lm_head"]
    model = tiny_model(row.family, num_hidden_layers=row.layers)
    lines = train(make_config("grpo", model, dataset("grpo"), **flags), row.dp, refuse_unknown_ids).lines
    assert max(line["rollout_correction/log_ppl_abs_diff"] for line in lines) < 1e-4
    rewards = [line["reward"] for line in lines]
    # The mean of 384 sampled tokens' rewards has a standard error of 0.025.
    assert np.mean(rewards[-2:]) > np.mean(rewards[:2]) + 0.1, rewards
