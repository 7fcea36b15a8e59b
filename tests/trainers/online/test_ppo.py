import functools
import pickle

import numpy as np
import pytest

from tests.support.fixed_sampler import use_fixed_completions
from tests.support.training import assert_same_run
from tests.trainers.online import oracle
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, cases, run

SHARED = PLAIN_SGD | {"num_ppo_epochs": 2, "train_iters": 4, "critic_lr": 0.05, "vf_coef": 0.5, "log_entropy": True}
CASES = {
    "critic from the policy": {"num_generations": 1, "kl_coef": 0.2, "cliprange_value": 0.05},
    "critic from a reward model": {"gamma": 0.9, "lam": 0.7, "entropy_coef": 0.1, "temperature": 0.7}
    | {"steps_per_generation": 2, "train_iters": 5, "overlong_filter": True, "critic_lr": 0.01}
    | {"rollout_importance_sampling_mode": "token_truncate", "cliprange_value": 0.05},
    "moving reference": {"num_generations": 1, "kl_coef": 0.2, "cliprange_value": 0.05, "train_iters": 6}
    | {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7},
    "warm-up and missing rewards": {"critic_warmup_steps": 1, "whiten_advantages": False, "lr": 0.05}
    | {"reward_funcs": ["first_id_or_none"], "reward_weights": [0.01], "cliprange_value": 0.05},
}


def keep_rollouts(path, trainer, filler=False):
    """Writes the token values of every completion to `path`. `filler` adds two empty micro-batches to each pass."""
    use_fixed_completions(trainer)
    with_advantages, plan, kept = trainer.with_advantages, trainer.pipeline.plan, []

    def keeping(step_batch, groups):
        step_batch = with_advantages(step_batch, groups)
        kept.extend(step_batch.gather(dict(each.token_values) for each in step_batch.completions))
        if trainer.topology.is_main:
            path.write_bytes(pickle.dumps(kept))
        return step_batch

    trainer.with_advantages = keeping
    if filler:
        trainer.pipeline.plan = lambda step_batch: [[], *plan(step_batch), []]


@pytest.mark.parametrize("case", cases(CASES, quick=["critic from a reward model"]))
@pytest.mark.medium
def test_advantages_losses_and_gradients_match_plain_transformers(case, configure, reward_model, dataset, tmp_path):
    flags = SHARED | CASES[case] | {"val_dataset": [str(dataset("grpo", 3, 1))]}
    config = configure("ppo", critic_model=str(reward_model()) if "reward model" in case else None, **flags)
    ours = run(config, prepare=functools.partial(keep_rollouts, tmp_path / "kept"))

    expected = oracle.PPO(config)
    assert_matches(ours.trace, *expected.train(ours.rollouts, config.num_ppo_epochs))
    for values, advantages in zip(pickle.loads((tmp_path / "kept").read_bytes()), expected.advantages, strict=True):
        np.testing.assert_allclose(values["advantage"], advantages, atol=1e-4)
    for key in ("clip_ratio/region_mean", "critic/clip_fraction"):
        assert any(line[key] for line in ours.trace.lines), key


@pytest.mark.parametrize("pp", cases([1, 2], quick=[1]))
@pytest.mark.slow
def test_filler_reaches_no_metric_gradient_or_value(pp, configure, reward_model, tmp_path):
    config = configure("ppo", critic_model=str(reward_model()), pp=pp, **SHARED | {"train_iters": 3})
    plain, padded = (
        run(config, prepare=functools.partial(keep_rollouts, tmp_path / str(filler), filler=filler))
        for filler in (False, True)
    )
    for key in ("entropy/entropy_mean", "policy/approx_kl", "kl", "value_loss"):
        assert padded.trace.lines[1][key] == pytest.approx(plain.trace.lines[1][key], rel=1e-6)
        assert padded.trace.lines[1][key] > 0
    assert_same_run(padded.trace, plain.trace, 1e-6)
    completions = [each for groups in padded.rollouts for group in groups for each in group.episodes]
    without, with_filler = (pickle.loads((tmp_path / name).read_bytes()) for name in ("False", "True"))
    for completion, expected, actual in zip(completions, without, with_filler, strict=True):
        assert actual["value"].shape == completion.tokens.shape
        np.testing.assert_allclose(actual["value"], expected["value"], atol=1e-6)
