"""Against real vLLM on loopback. SWIFT_MEGATRON_VLLM names the `vllm` executable of a CPU build."""

import json
import os
import subprocess
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.vllm import check_vllm, create_vllm_sampler
from swift_megatron.rollout.engines.vllm.client import Client
from tests.rollout.vllm.real_engine import (
    CONTEXT,
    PADDING_IDS,
    REQUESTS,
    VLLM_ENV,
    assert_later_turns_were_cached,
    assert_log_probs_follow_the_weights,
    assert_turns_follow_the_weights,
    default_params,
    load,
    logprobs,
    make_model,
    token_lists,
)
from tests.rollout.vllm.real_server import NEEDS_VLLM, VLLM, serving, train
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, free_port, request, vllm_config
from tests.support.episodes import Scenario

pytestmark = NEEDS_VLLM

REWARD = """
def low_ids(completion_ids, **columns):
    return [sum(token < 140 for token in ids) / len(ids) for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), padding_ids=0, tied=True)


@pytest.fixture(scope="module")
def server(model_folder):
    with serving(model_folder) as started:
        yield started


@pytest.fixture(scope="module")
def padded_folder(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("padded"), PADDING_IDS)


@pytest.fixture(scope="module")
def padded_port(padded_folder):
    with serving(padded_folder) as started:
        yield started.port


@pytest.fixture
def model(padded_folder):
    return load(padded_folder)


@pytest.fixture
def params(model):
    return default_params(model)


@pytest.fixture
def sampler(one_rank, padded_port, padded_folder, model, tmp_path):
    config = vllm_config(vllm_server_host=["127.0.0.1"], vllm_server_port=[padded_port])
    check_vllm(config)
    sampler = create_vllm_sampler(config, ModuleWeights(model), IdleTrainer(), padded_folder, tmp_path, CONTEXT)
    sampler.sync()
    yield sampler
    sampler.close()


def test_log_probs_follow_the_weights_after_each_sync(sampler, model, params):
    assert_log_probs_follow_the_weights(sampler, model, params)


def test_turns_follow_the_weights_and_later_ones_come_from_the_prefix_cache(sampler, model, params, monkeypatch):
    cached, call = {}, Client.call

    async def noting(*arguments, **keywords):
        reply = await call(*arguments, **keywords)
        if usage := (reply or {}).get("usage"):
            length, tokens = usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]
            cached[length] = min(tokens, cached.get(length, length))
        return reply

    monkeypatch.setattr(Client, "call", noting)
    assert_turns_follow_the_weights(sampler, model, params)
    assert_later_turns_were_cached(cached)


def test_a_seed_decides_the_completions_and_neighbouring_seeds_share_none(sampler, params):
    asked = [request([1, 5], count=4, seed=seed) for seed in (7, 7, 8)]
    first, again, neighbour = token_lists(sampler.generate(asked, params))
    assert first == again
    assert len({tuple(tokens) for tokens in first + neighbour}) == 8


def test_greedy_output_equals_transformers(sampler, model, params):
    ids = REQUESTS[1].prompt.tolist()
    for _ in range(params.max_tokens):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, : params.vocab_size].argmax()))
    groups = sampler.generate(REQUESTS[1:], replace(params, temperature=0.0, eos_ids=()))
    assert token_lists(groups) == [[ids[3:]] * 4]


def test_every_declared_end_token_stops_and_no_other(sampler, model, params):
    ends = tuple(range(100, 130))
    with torch.no_grad():
        # The model's own end token becomes common.
        model.lm_head.weight[2] *= 8
    sampler.sync()
    (group,) = sampler.generate([request([1, 5], count=32)], replace(params, eos_ids=ends))
    assert {each.truncated for each in group} == {True, False}
    assert any(2 in each.tokens[:-1] for each in group)
    for each in group:
        assert not set(each.tokens[:-1]) & set(ends)
        assert len(each.tokens) == params.max_tokens if each.truncated else each.tokens[-1] in ends


def test_an_answer_ends_where_the_servers_context_does(sampler, params):
    ((completion,),) = sampler.generate([request([5] * (CONTEXT - 3))], replace(params, eos_ids=()))
    assert (len(completion.tokens), completion.truncated) == (3, True)


def test_weights_of_another_model_fail_the_sync(sampler, model):
    model.unexpected = torch.nn.Linear(2, 2)
    with pytest.raises(RunError, match="(?s)Sending weights to vLLM failed.*same model"):
        sampler.sync()


@pytest.mark.parametrize("engine_ranks", [1, 2])
def test_engines_colocated_in_two_ranks_follow_the_weights(padded_folder, engine_ranks):
    command = [str(Path(VLLM).with_name("python")), "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += ["-m", "tests.rollout.vllm.real_engine", str(padded_folder), str(engine_ranks)]
    env = {**os.environ, **VLLM_ENV, "VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, cwd=Path(__file__).parents[3], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-8000:]
    assert "Traceback" not in run.stderr, run.stderr[-8000:]


def test_three_training_steps_sample_from_the_current_weights(server, model_folder, tmp_path):
    (_, steps), output = train(model_folder, [server], tmp_path, REWARD), tmp_path / "output"
    assert [line["step"] for line in steps] == [1, 2, 3]
    for line in steps:
        assert line["rollout_correction/log_ppl_abs_diff"] < 1e-4
        assert line["rollout_correction/k3_kl"] < 1e-6

    # The agreement above means something only if the weights moved.
    text = list(range(3, 60))
    before, after = (logprobs(load(folder), [1], text) for folder in (model_folder, output / "checkpoint-3"))
    assert np.abs(after - before).mean() > 0.1


class AskAgain(Player):
    """A random model calls no tool, so this one goes on until a limit ends the episode."""

    async def play(self, session):
        messages = session.prompt_messages()
        with suppress(LimitReached):
            while True:
                turn = await session.generate(messages)
                messages += [turn.reply.message, {"role": "user", "content": "more"}]
        return Outcome(messages, 1)


def ask_again(trainer):
    trainer.rollouts.runner.player = AskAgain()


def test_episodes_train_on_two_replicas_until_they_fill_the_servers_context(server, model_folder, tmp_path):
    rows = [{"messages": [{"role": "user", "content": f"hello {number}"}]} for number in range(8)]
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "plugin.py").write_text(f'{REWARD}\ndef unused() -> str:\n    """Does nothing."""\n')
    scenario = Scenario(
        model_folder,
        tmp_path / "prompts.jsonl",
        script=None,
        prepare=ask_again,
        external_plugins=[str(tmp_path / "plugin.py")],
        tools=["unused"],
        reward_funcs=["low_ids"],
        use_vllm=True,
        vllm_server_base_url=[server.url],
        max_completion_length=8,
        completion_length_limit_scope="per_round",
        max_length=2 * CONTEXT,
        temperature=0.7,
        output_dir=str(tmp_path / "output"),
    )
    run = scenario.assert_equals_float64(dp=2)
    assert not any(episode.failure for episode in run.episodes)
    assert min(len(turns) for rollout in run.turns for turns in rollout.values()) >= 3
    initial = load(model_folder)

    def gaps(rollout):
        turns = [turn for own in rollout.values() for turn in own]
        return [np.abs(logprobs(initial, each.context, each.tokens, 0.7) - each.logprobs).max() for each in turns]

    # The server samples from the weights of the step: the source's at first, and then the trainer's.
    assert max(gaps(run.turns[0])) < 1e-4 < min(gaps(run.turns[1]))
    for line in scenario.run(log_rollout_offpolicy_metrics=True).trace.lines:
        assert line["rollout_correction/k3_kl"] < 1e-8
