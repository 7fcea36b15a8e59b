"""The options that TRL lacks, and the diagnostics, against float64 on two ranks with uneven work."""

import pytest

from tests.trainers.online import oracle
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, cases, run

CASES = {
    None: {"advantage_estimator": "rloo", "scale_rewards": "none", "lr": 0.1, "log_rollout_offpolicy_metrics": True},
    "token_truncate": {"importance_sampling_level": "sequence_token", "epsilon": 0.05, "advantage_estimator": "rloo"},
    "token_mask": {"advantage_estimator": "reinforce_plus_plus", "scale_rewards": "batch", "kl_in_reward": True},
    "sequence_truncate": {"loss_type": ["dapo"], "overlong_filter": True, "steps_per_generation": 2}
    | {"global_batch_size": 6, "micro_batch_size": 3, "train_iters": 5},
    "sequence_mask": {"num_iterations": 1, "kl_in_reward": True},
}


@pytest.mark.parametrize("mode", cases(CASES, quick=["token_truncate"]))
@pytest.mark.medium
def test_losses_gradients_and_diagnostics_match_float64_in_training_and_evaluation(mode, configure, dataset):
    # Nine held-out completions leave one rank a short micro-batch and the other a filler.
    shared = {"val_dataset": [str(dataset("grpo", 3, 1))], "num_generations_eval": 3, "micro_batch_size": 2}
    shared |= {"rollout_importance_sampling_mode": mode, "rollout_importance_sampling_threshold": 1.2}
    config = configure(**PLAIN_SGD | shared | {"beta": 0.1, "num_iterations": 2} | CASES[mode])
    ours = run(config, dp=2)

    lines, gradients = oracle.GRPO(config).train(ours.rollouts, config.num_iterations)
    assert_matches(ours.trace, lines, gradients)
    for line in (ours.trace.lines[-1], ours.trace.evaluation):
        assert sum(key.startswith("rollout_correction/") for key in line) == (16 if mode else 13)
    if mode:
        assert any(0 < line["rollout_correction/clipped_frac"] < 1 for line in ours.trace.lines)
    if config.num_iterations > 1:
        assert any(line["clip_ratio/region_mean"] for line in ours.trace.lines)
