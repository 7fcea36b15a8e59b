"""The losses that look beyond one token: REAL across a group, and FIPO along a completion."""

import math

import numpy as np
import pytest
import torch

from swift_megatron.algorithms.advantages import real_terms
from swift_megatron.algorithms.policy_gradient import discounted_future
from swift_megatron.algorithms.sequences import Sequences
from tests.trainers.online import oracle
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, assert_resumes_exactly, cases, run
from tests.verify.support import assert_agrees, run_verify


def group_loss(scores, positive):
    if positive.all() or not positive.any():
        return 0 * scores.sum()
    return (-scores[positive]).exp().sum().log1p() + scores[~positive].exp().sum().log1p()


class REAL(oracle.GRPO):
    def prepare(self, groups, answers):
        for number, group in enumerate(groups):
            rewards = [each.reward for each in group if each.reward is not None]
            for each in group:
                each.fixed |= {"group": number, "positive": each.reward is not None and each.reward > np.mean(rewards)}

    def losses(self, answers):
        config, groups, kls = self.config, {each.fixed["group"]: [] for each in answers}, []
        for answer in filter(self.kept, answers):
            logprobs = answer.logprobs_and_entropy(self.policy, config.temperature)[0]
            k = answer.fixed["reference"] - logprobs
            kls.append((k.exp() - k - 1).clamp(max=10))
            if answer.reward is not None:
                score = (logprobs - answer.fixed["old"]).mean() / config.real_tau
                groups[answer.fixed["group"]].append((score, bool(answer.fixed["positive"])))
        sides = (zip(*group, strict=True) for group in groups.values() if group)
        loss = sum(group_loss(torch.stack(scores), torch.tensor(positive)) for scores, positive in sides) / len(groups)
        loss = loss + config.beta * torch.cat(kls).mean()
        return loss, {"loss": loss.item()}


class FIPO(oracle.GRPO):
    def policy_loss(self, logprobs, ratio, answer):
        config, advantage, weights = self.config, answer.fixed["advantage"], []
        shifts = [math.log(each) if each <= (config.delta or math.inf) else 0 for each in ratio.tolist()]
        for at, own in enumerate(ratio.tolist()):
            future = sum(2 ** (-far / config.fipo_decay_rate) * shift for far, shift in enumerate(shifts[at:]))
            weight, unsafe = math.exp(future), advantage < 0 and own > (config.fipo_safety_threshold or math.inf)
            if bound := config.fipo_clip_range:
                weight = min(max(weight, 1 if config.fipo_clip_high_only else 1 - bound), 1 + bound)
            weights.append(min(max(weight, 0.8), 1) if unsafe else weight)
            self.tokens.append((future, weights[-1], not unsafe))
        free, held = ratio.clamp(max=config.delta or math.inf), ratio.clamp(1 - config.epsilon, 1 + config.epsilon_high)
        return -torch.minimum(free * advantage, held * advantage) * ratio.new_tensor(weights)

    def losses(self, answers):
        self.tokens = []
        loss, line = super().losses(answers)
        keys = "fipo/future_kl_mean", "fipo/influence_weight_mean", "fipo/safety_keep_ratio"
        return loss, line | dict(zip(keys, np.mean(self.tokens, axis=0), strict=True))


def test_the_discounted_future_stops_at_the_end_of_each_sequence():
    lengths = [1, 0, 37, 2, 64, 5]
    values = torch.randn(sum(lengths), dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    values[38] = math.inf
    expected = [
        sum(0.9**far * value for far, value in enumerate(own[at:].tolist()))
        for own in values.split(lengths)
        for at in range(len(own))
    ]
    assert discounted_future(values, Sequences.of(lengths), 0.9).tolist() == pytest.approx(expected)


def test_the_terms_of_real_are_the_loss_and_its_gradient_and_do_not_overflow():
    groups, positive = np.repeat([0, 1, 2, 5], [4, 2, 2, 3]), np.array([1, 0, 0, 1, 1, 1, 0, 0, 0, 1, 0], bool)
    scores = torch.tensor(np.random.default_rng(0).normal(size=11), requires_grad=True)
    loss = sum(group_loss(scores[groups == each], torch.tensor(positive[groups == each])) for each in set(groups))
    shares, slopes = real_terms(scores.detach().numpy(), positive, groups)
    assert shares.sum() == pytest.approx(loss.item())
    assert slopes == pytest.approx(torch.autograd.grad(loss, scores)[0].numpy())
    shares, slopes = real_terms(np.array([-900.0, 900.0]), np.array([True, False]), np.zeros(2, int))
    assert (shares.sum(), *slopes) == (1800, -1, 1)


SHARDED = {"tp": 2, "sp": True, "pp": 2, "cp": 2}
REAL_CASES = {
    # Micro-batches of three cut the groups of four apart, and the replicas take them in turn.
    "split_groups": (2, {"micro_batch_size": 3, "global_batch_size": 12, "real_tau": 0.3}),
    "one_update": (1, {"num_iterations": 1, "micro_batch_size": 1}),
    "masked": (2, {"overlong_filter": True, "reward_funcs": ["first_id_or_none"], "max_tokens_per_microbatch": 90}),
    "sharded": (1, SHARDED | {"micro_batch_size": 2, "steps_per_generation": 2, "num_iterations": 1}),
}
FIPO_CASES = {
    "context_parallel": (1, {"cp": 2, "fipo_clip_high_only": False, "fipo_safety_threshold": 1.05, "delta": 1.3}),
    "defaults": (2, {"micro_batch_size": 2, "overlong_filter": True}),
    "unclipped": (1, {"fipo_clip_range": None, "fipo_safety_threshold": None, "fipo_decay_rate": 2.0}),
    "sharded": (1, SHARDED),
}


def compared(formula, dp, flags, configure, dataset):
    held_out = {"val_dataset": [str(dataset("grpo", 3, 1))], "num_generations_eval": 3}
    config = configure(**PLAIN_SGD | held_out | {"beta": 0.1, "num_iterations": 2} | flags)
    ours = run(config, dp)
    assert_matches(ours.trace, *formula(config).train(ours.rollouts, config.num_iterations))
    return ours.trace.lines


@pytest.mark.parametrize("case", cases(REAL_CASES, quick=["split_groups"]))
@pytest.mark.medium
def test_real_matches_float64_wherever_a_group_is_cut(case, configure, dataset):
    dp, flags = REAL_CASES[case]
    compared(REAL, dp, flags | {"loss_type": ["real"]}, configure, dataset)


@pytest.mark.parametrize("case", cases(FIPO_CASES, quick=["context_parallel"]))
@pytest.mark.medium
def test_fipo_matches_float64(case, configure, dataset):
    dp, flags = FIPO_CASES[case]
    first, second, _ = compared(FIPO, dp, flags | {"loss_type": ["fipo"]}, configure, dataset)
    assert first["fipo/influence_weight_mean"] == pytest.approx(1)
    assert abs(second["fipo/influence_weight_mean"] - 1) > 1e-3
    if flags.get("fipo_safety_threshold"):
        assert second["fipo/safety_keep_ratio"] < 1


@pytest.mark.parametrize("loss_type", ["real", "fipo"])
@pytest.mark.slow
def test_a_resume_between_two_updates_on_one_rollout_is_exact(loss_type, configure, tmp_path):
    assert_resumes_exactly(configure(loss_type=[loss_type], num_iterations=2, micro_batch_size=2, lr=1e-2), tmp_path)


@pytest.mark.slow
def test_verify_agrees_with_real(configure):
    assert_agrees(run_verify(configure(loss_type=["real"], num_iterations=2, micro_batch_size=1, lr=1e-2), dp=2))
