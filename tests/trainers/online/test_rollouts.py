"""Rewards, groups and samplers that misbehave."""

import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest
import torch

from swift_megatron.algorithms.advantages import group_advantages
from swift_megatron.errors import ConfigError, DataError, RunError
from swift_megatron.rollout.sampling_params import sampling_params
from swift_megatron.tasks.setup import Setup
from tests.rollout.vllm.mock_server import MockServer
from tests.support.fixed_sampler import FixedSampler, use_fixed_completions
from tests.support.models import write_rows
from tests.support.ranks import run_ranks
from tests.support.tokenizer import tiny_tokenizer
from tests.support.training import start_trainer
from tests.trainers.online import oracle
from tests.trainers.online.runs import (
    PLAIN_SGD,
    assert_matches,
    assert_refused_before_weights_load,
    run,
    run_everywhere,
)


def token_lists(groups):
    return [each.tokens.tolist() for group in groups for each in group.episodes]


@pytest.mark.parametrize("estimator", ["grpo", "rloo", "reinforce_plus_plus"])
@pytest.mark.parametrize("scale", ["group", "batch", "none", "gdpo"])
@pytest.mark.slow
def test_equal_rewards_give_no_advantage_and_missing_ones_change_no_other(estimator, scale):
    def advantages(*groups):
        rewards = np.array(groups)[..., None]
        return group_advantages(rewards, np.ones(1), np.zeros(rewards.shape[:2]), estimator=estimator, scale=scale)

    assert not advantages([0.35] * 8, [0.1] * 7 + [np.nan], [np.nan] * 8).any()
    with_gaps = advantages([1.0, np.nan, 2.0, 6.0], [np.nan, 3.0, 0.0, 1.0])
    whole = advantages([1.0, 2.0, 6.0], [3.0, 0.0, 1.0])
    np.testing.assert_allclose(with_gaps, [np.insert(whole[0], 1, 0), np.insert(whole[1], 0, 0)])


@pytest.mark.medium
def test_equal_rewards_give_no_gradient(configure):
    trace = run(configure(reward_funcs=["constant"], num_generations=8, beta=0.0, train_iters=1)).trace
    assert not any(gradient.any() for gradient in trace.gradients[0].values())
    assert (trace.lines[0]["frac_reward_zero_std"], trace.lines[0]["reward_std"]) == (1, 0)


def test_a_list_of_the_wrong_length_names_the_reward(configure):
    with pytest.raises(RunError, match=r"The reward one_short .* on .*grpo.jsonl, line 1\."):
        run(configure(reward_funcs=["one_short"]))


def test_a_group_of_one_is_refused(configure):
    with pytest.raises(ConfigError, match="--num_generations must be at least 2"):
        configure(num_generations=1)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_reward_that_lacks_its_column_is_refused_before_any_weights_load(streaming, configure):
    config = configure(reward_funcs=["flat_where_marked"], streaming=streaming)
    assert_refused_before_weights_load(config, DataError, "needs a `flat` column")


class EditedSampler(FixedSampler):
    def __init__(self, edit):
        self.edit = edit

    def generate(self, requests, params):
        return [list(map(self.edit, group)) for group in super().generate(requests, params)]


def cut_every_completion_off(trainer):
    trainer.rollouts.sampler = EditedSampler(functools.partial(dataclasses.replace, truncated=True))


@pytest.mark.parametrize(
    ("task", "flags"), [("grpo", {"loss_type": ["dapo"], "top_entropy_quantile": 0.5}), ("ppo", {})]
)
def test_a_step_with_every_completion_masked_has_no_loss_and_no_gradient(task, flags, configure):
    config = configure(task, overlong_filter=True, entropy_coef=0.1, train_iters=1, **flags)
    trace = run(config, prepare=cut_every_completion_off).trace
    assert trace.lines[0]["loss"] == 0 and np.isfinite(list(trace.lines[0].values())).all()
    assert not any(gradient.any() for gradient in trace.gradients[0].values())
    assert "kl" not in trace.lines[0]


def spoil_masked_logprobs(trainer):
    """On completions that the overlong filter masks: log-ratios of 100 to the old policy, -100 to the reference."""
    use_fixed_completions(trainer)
    with_advantages = trainer.with_advantages

    def spoiled(step_batch, groups):
        step_batch = with_advantages(step_batch, groups)
        for each in step_batch.completions:
            if each.values["truncated"]:
                each.token_values["policy"][:] -= 100
                each.token_values["reference"][:] += 100
                each.token_values["sampled"][::2] = np.nan
        return step_batch

    trainer.with_advantages = spoiled


def test_extreme_log_ratios_on_masked_completions_change_nothing(configure):
    flags = {"num_iterations": 2, "train_iters": 2, "rollout_importance_sampling_mode": "sequence_mask"}
    config = configure(overlong_filter=True, global_batch_size=16, **flags)
    clean, spoiled = run(config).trace, run(config, prepare=spoil_masked_logprobs).trace
    assert clean.lines[0]["rollout_correction/kl"] != spoiled.lines[0]["rollout_correction/kl"]
    assert [line["loss"] for line in spoiled.lines] == [line["loss"] for line in clean.lines]
    assert all(torch.equal(spoiled.weights[name], weight) for name, weight in clean.weights.items())


def poison_the_loss(trainer):
    use_fixed_completions(trainer)
    step_loss = trainer.step_loss
    trainer.step_loss = lambda pack, loss, metrics: step_loss(pack, loss * torch.nan, metrics)


@pytest.mark.parametrize("task", ["grpo", "ppo"])
def test_a_gradient_that_is_not_finite_is_reported_and_moves_no_weight(task, configure):
    trace = run(configure(task, train_iters=1), prepare=poison_the_loss).trace
    assert trace.lines[0]["grad_norm"] is None
    assert all(torch.equal(trace.weights[name], weight) for name, weight in trace.initial.items())


class WatchedSampler(FixedSampler):
    def __init__(self):
        self.calls = []

    def sync(self):
        self.calls.append("sync")

    def generate(self, requests, params):
        self.calls.append("generate")
        return super().generate(requests, params)


def sampler_calls_around_a_resume(config):
    calls, state = [], None
    for _ in range(2):
        trainer = start_trainer(config)
        trainer.rollouts.sampler = WatchedSampler()
        if state:
            trainer.load_state_dict(json.loads(state))
        trainer.train_step()
        trainer.evaluate()
        trainer.train_step()
        trainer.train_step()
        state = json.dumps(trainer.state_dict())
        calls.append(trainer.rollouts.sampler.calls)
    return calls


def test_the_sampler_is_synced_once_after_an_update_or_a_resume(configure, dataset):
    config = configure(train_iters=6, beta=0.0, val_dataset=[str(dataset("grpo", 3, 1))])
    expected = ["sync", "generate", "sync", "generate", "generate", "sync", "generate"]
    assert run_ranks(1, sampler_calls_around_a_resume, config)[0] == [expected, expected]


@pytest.fixture
def server():
    mock = MockServer()
    yield mock
    mock.stop()


def test_a_failed_sync_stops_the_run_before_it_samples_again(server, configure, tmp_path):
    server.model_config["max_model_len"] = 64
    server.script["/collective_rpc"] += [(200, {}), *[(500, "disk full")] * 2]
    config = configure(use_vllm=True, vllm_server_base_url=[server.url], output_dir=str(tmp_path))
    with pytest.raises(RunError, match="disk full"):
        run(config, prepare=None)
    assert len(server.bodies("/v1/completions")) == 2


def test_what_vllm_cannot_sample_is_refused_before_any_weights_load(server, configure, tiny_model):
    flags = {"use_vllm": True, "vllm_server_base_url": [server.url]}
    server.model_config["max_model_len"] = 12
    assert_refused_before_weights_load(configure(**flags), ConfigError, r"a prompt has \d+ tokens, but vLLM holds 12")
    server.model_config["max_model_len"] = 64
    padded = configure(model=tiny_model("llama", vocab_size=1400), **flags)
    assert_refused_before_weights_load(padded, ConfigError, "ids that its tokenizer lacks")


@pytest.mark.parametrize(("use_chat_template", "expected"), [(True, (0, 2)), (False, (0,))])
def test_a_base_model_also_stops_where_its_template_ends_a_turn(
    use_chat_template, expected, configure, tiny_model, tmp_path
):
    shutil.copytree(tiny_model(eos_token_id=0), tmp_path / "base")
    tokenizer = tiny_tokenizer()
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(tmp_path / "base")
    config = configure(model=tmp_path / "base", use_chat_template=use_chat_template, reward_funcs=["format"])
    setup = Setup.prepare(config, world=1)
    assert sampling_params(setup).eos_ids == expected


def test_the_first_update_has_ratio_1_and_any_declared_end_token_stops(configure, model, tmp_path):
    ends = list(range(100, 140))
    shutil.copytree(model, tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    flags = {"temperature": 0.6, "top_p": 0.9, "epsilon": 1e-5, "num_iterations": 2, "train_iters": 2}
    config = configure(model=tmp_path / "model", global_batch_size=16, **PLAIN_SGD, **flags)
    ours = run(config, prepare=None)

    assert [line["clip_ratio/region_mean"] > 0 for line in ours.trace.lines] == [False, True]
    completions = [each for group in ours.rollouts[0] for each in group.episodes]
    assert {each.truncated for each in completions} == {True, False}
    for each in completions:
        stops = np.isin(each.tokens, [2, *ends]).tolist()
        assert stops == [False] * 6 if each.truncated else stops == [False] * (len(stops) - 1) + [True]
    # Random bytes do not survive being decoded and encoded, so only the sampled ids give these gradients.
    assert_matches(ours.trace, *oracle.GRPO(config).train(ours.rollouts, 2))


@pytest.mark.parametrize(
    ("dp", "layout"), [(2, {}), pytest.param(1, {"tp": 2, "pp": 2}, marks=pytest.mark.slow)], ids=["dp2", "tp2 pp2"]
)
def test_rows_with_one_prompt_are_separate_groups_that_every_rank_sees_whole(dp, layout, configure, tmp_path):
    rows = write_rows(tmp_path / "twins.jsonl", [{"prompt": "hello"}] * 2)
    # Micro-batches of two put half of each group on each data-parallel rank.
    config = configure(rows=rows, micro_batch_size=2, train_iters=2, **PLAIN_SGD, **layout)
    first, *others = run_everywhere(config, dp, prepare=None)

    drawn = [tokens for groups in first.rollouts for tokens in token_lists(groups)]
    assert len(set(map(tuple, drawn))) == 16
    for other in others:
        assert [tokens for groups in other.rollouts for tokens in token_lists(groups)] == drawn
    assert_matches(first.trace, *oracle.GRPO(config).train(first.rollouts, 1))


@pytest.mark.parametrize(
    ("flat", "draws", "trained"), [({0, 2, 3}, 3, [1, 4]), ({0, 2, 3, 4, 5}, 3, [0, 1]), ({2}, 1, [0, 1])]
)
def test_dynamic_sampling_replaces_flat_groups_until_its_rounds_run_out(flat, draws, trained, configure, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": f"row {n}", "flat": n in flat} for n in range(8)])
    flags = {"dynamic_sample": True, "max_resample_times": 2, "reward_funcs": ["flat_where_marked"]}
    ours = run(configure(rows=rows, train_iters=1, **flags))
    groups = [group for groups in ours.rollouts for group in groups]
    assert [group.prompt.row for group in groups] == list(range(2 * draws))
    assert ours.trace.lines[0]["reward"] == pytest.approx(np.mean([groups[row].totals for row in trained]))


def test_eval_iters_counts_batches_of_completions(configure, dataset):
    ours = run(configure(train_iters=1, val_dataset=[str(dataset("grpo", 8, 1))], eval_iters=2))
    assert len(token_lists(ours.rollouts[-1])) == 16
