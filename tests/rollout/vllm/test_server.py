import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.engines.vllm import check_vllm, client, create_vllm_sampler
from tests.rollout.vllm.mock_server import HANG_UP, STALL, choice
from tests.rollout.vllm.support import PARAMS, IdleTrainer, ModuleWeights, request, vllm_config

COMPLETIONS = "/v1/completions"


@pytest.fixture
def sampler(connect, mock):
    sampler = connect(mock)
    sampler.sync()
    return sampler


def test_servers_share_the_requests_and_each_gets_the_weights(connect, start_mock, weights, config_folder):
    mocks = start_mock("0.32"), start_mock("0.36")
    sampler = connect(*mocks)
    for value in (1.0, 2.0):
        weights.module.bias.data.fill_(value)
        sampler.sync()
        assert [each.weights["bias"].tolist() for each in mocks] == [[value] * 2] * 2
    groups = sampler.generate([request([1, last], count=2) for last in (10, 20, 30)], PARAMS)
    assert [[each.tokens[0] for each in group] for group in groups] == [[10, 11], [20, 21], [30, 31]]
    assert groups[1][0].logprobs.tolist() == [-5.0] * 3
    assert [len(each.bodies(COMPLETIONS)) for each in mocks] == [2, 1]
    assert [len(each.bodies("/reset_prefix_cache")) for each in mocks] == [2, 2]
    sampler.close()
    assert not list((config_folder / "work").iterdir())


@pytest.mark.parametrize(
    ("model_type", "tied", "sent"), [("llama", True, True), ("llama", False, False), ("gemma2", True, False)]
)
def test_a_cpu_server_gets_a_tied_head_under_its_own_name(
    connect, mock, weights, config_folder, model_type, tied, sent
):
    (config_folder / "config.json").write_text(json.dumps({"model_type": model_type, "tie_word_embeddings": tied}))
    embedding = torch.nn.Embedding(5, 2)
    weights.module = torch.nn.ModuleDict({"model": torch.nn.ModuleDict({"embed_tokens": embedding})})
    connect(mock).sync()
    assert set(mock.weights) == {"model.embed_tokens.weight", *["lm_head.weight"] * sent}
    assert all(torch.equal(tensor, embedding.weight) for tensor in mock.weights.values())


def test_files_of_a_killed_run_are_not_loaded(connect, mock, config_folder):
    root = config_folder / "work" / "vllm-weights"
    for folder in (root / "0", root / "7"):
        folder.mkdir(parents=True)
        (folder / "old.safetensors").write_text("half a file")
    connect(mock).sync()
    assert list(root.iterdir()) == [root / "0"]
    assert set(mock.weights) == {"weight", "bias"}


def test_a_request_leaves_no_setting_to_the_servers_defaults(sampler, mock):
    sampler.generate([request([1, 5])], replace(PARAMS, top_k=-1))
    (body,) = mock.bodies(COMPLETIONS)
    neutral = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    assert {name: body[name] for name in neutral} == neutral
    assert (body["ignore_eos"], body["stop_token_ids"]) == (True, [2, 9])
    assert body["logit_bias"] == {"50": -100, "51": -100}


def test_neighbouring_seeds_do_not_overlap_on_the_server(sampler, mock):
    sampler.generate([request([5], count=8, seed=seed) for seed in (0, 1, 1)], PARAMS)
    low, high = sorted({body["seed"] for body in mock.bodies(COMPLETIONS)})
    assert high - low >= 8


def test_greedy_completions_are_drawn_once(sampler, mock):
    (group,) = sampler.generate([request([5], count=3)], replace(PARAMS, temperature=0.0))
    assert [each.tokens.tolist() for each in group] == [[5, 5, 5]] * 3
    assert mock.bodies(COMPLETIONS)[0]["n"] == 1


@pytest.mark.parametrize(("ids", "truncated"), [([7, 9], False), ([7, 7, 2], False), ([7, 7, 7], True)])
def test_only_an_answer_without_an_end_token_is_truncated(sampler, mock, ids, truncated):
    mock.script[COMPLETIONS].append((200, {"choices": [choice(ids)]}))
    ((completion,),) = sampler.generate([request([5])], PARAMS)
    assert (completion.tokens.tolist(), completion.truncated) == (ids, truncated)


def test_a_short_context_warns_cuts_answers_and_refuses_longer_prompts(connect, mock, caplog):
    mock.model_config["max_model_len"] = 4
    sampler = connect(mock)
    assert "holds 4 tokens" in caplog.text
    sampler.sync()
    assert sampler.generate([request([5] * 3)], PARAMS)[0][0].tokens.tolist() == [5]
    with pytest.raises(ConfigError, match="prompt has 4 tokens"):
        sampler.generate([request([5] * 4)], PARAMS)


def test_more_unknown_ids_than_vllm_can_ban_are_refused(connect, mock, config_folder):
    (config_folder / "config.json").write_text('{"model_type": "llama", "vocab_size": 1075}')
    sampler = connect(mock)
    sampler.sync()
    with pytest.raises(ConfigError, match="1025 ids that its tokenizer lacks"):
        sampler.generate([request([5])], PARAMS)


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, "<html>"), "other than JSON"),
        ((200, {}), "has no choices"),
        ((200, {"choices": []}), "0 completions for a request of 1"),
        ((200, {"choices": [{"index": 0}]}), "has no token_ids"),
        ((200, {"choices": [{**choice([2]), "logprobs": None}]}), "has no logprobs.token_logprobs"),
        ((200, {"choices": [choice([])]}), "0 tokens"),
        ((200, {"choices": [choice([7] * 4)]}), "4 tokens"),
        ((200, {"choices": [choice([7, 2], [-1.0])]}), "1 log-probs for 2 tokens"),
        ((200, {"choices": [choice([2], [None])]}), "not a finite number"),
        ((200, {"choices": [choice([50, 2])]}), "id 50"),
        ((200, {"choices": [choice([7])]}), "after 1 of 3 tokens"),
        ((400, "bad top_p"), "400: bad top_p"),
        ((500, "engine dead"), "500: engine dead"),
    ],
)
def test_a_protocol_error_is_named_and_not_retried(sampler, mock, reply, cause):
    mock.script[COMPLETIONS].append(reply)
    with pytest.raises(RunError, match=f"Sampling from vLLM failed.*{cause}"):
        sampler.generate([request([5])], PARAMS)
    assert len(mock.bodies(COMPLETIONS)) == 1


def test_a_passing_failure_is_retried_with_the_same_request(sampler, mock):
    mock.script[COMPLETIONS].extend([HANG_UP, (503, "busy")])
    assert sampler.generate([request([5])], PARAMS)[0][0].tokens.tolist() == [5, 5, 5]
    first, second, third = mock.bodies(COMPLETIONS)
    assert first == second == third


def test_retries_are_bounded(sampler, mock):
    mock.script[COMPLETIONS].extend([(503, "busy")] * 10)
    with pytest.raises(RunError, match="503: busy Gave up after 3 attempts"):
        sampler.generate([request([5])], PARAMS)
    assert len(mock.bodies(COMPLETIONS)) == 3


def test_a_server_that_always_hangs_up_stops_the_run(sampler, mock):
    mock.script[COMPLETIONS].extend([HANG_UP] * 3)
    with pytest.raises(RunError, match=f"no connection to {mock.url}"):
        sampler.generate([request([5])], PARAMS)


def test_a_silent_server_times_out(mock):
    mock.script[COMPLETIONS].append(STALL)
    with pytest.raises(RunError, match="did not answer in time.*--vllm_server_timeout"):
        client.Client(mock.url, timeout=0.1).post(COMPLETIONS, {})


def test_one_failure_does_not_wait_for_the_other_requests(sampler, mock):
    mock.script[COMPLETIONS].extend([STALL, (500, "engine dead")])
    with pytest.raises(RunError, match="engine dead"):
        sampler.generate([request([5]), request([6])], PARAMS)


@pytest.mark.parametrize(
    ("path", "reply", "cause"),
    [
        ("/collective_rpc", (500, "no such tensor"), "no such tensor.*vllm-weights"),
        ("/reset_prefix_cache", (200, {"success": False}), "kept the prefix cache"),
    ],
)
def test_a_failed_sync_stops_the_run_and_nothing_samples_from_stale_weights(sampler, mock, path, reply, cause):
    mock.script[path].extend([reply] * 2)
    with pytest.raises(RunError, match=f"Sending weights to vLLM failed.*{cause}"):
        sampler.sync()
    with pytest.raises(RunError, match="no sync has succeeded"):
        sampler.generate([request([5])], PARAMS)
    assert not mock.bodies(COMPLETIONS)


def test_check_waits_for_a_server_that_is_starting(one_rank, mock):
    mock.script["/health"].extend([HANG_UP] * 4)
    check_vllm(vllm_config(vllm_server_host=["127.0.0.1"], vllm_server_port=[mock.server_port]))
    assert len(mock.bodies("/health")) == 5


def test_check_gives_the_command_that_starts_a_missing_server(one_rank, mock):
    mock.script["/health"].extend([HANG_UP] * 1000)
    command = f"VLLM_SERVER_DEV_MODE=1 vllm serve org/model --host 127.0.0.1 --port {mock.server_port} "
    with pytest.raises(ConfigError, match=f"(?s)no server answered.*{command}"):
        check_vllm(vllm_config(vllm_server_base_url=[mock.url], vllm_server_timeout=0.1))


def test_check_refuses_a_server_that_cannot_take_weights(one_rank, mock):
    mock.script["/server_info"].append((404, "Not Found"))
    with pytest.raises(ConfigError, match="404.*VLLM_SERVER_DEV_MODE=1"):
        check_vllm(vllm_config(vllm_server_base_url=[mock.url]))


def test_check_refuses_log_probs_before_temperature(one_rank, mock):
    mock.model_config["logprobs_mode"] = "raw_logprobs"
    with pytest.raises(ConfigError, match="(?s)raw_logprobs.*--logprobs-mode processed_logprobs"):
        check_vllm(vllm_config(vllm_server_base_url=[mock.url + "/v1/"]))


def test_check_refuses_a_malformed_or_repeated_address(one_rank, mock):
    with pytest.raises(ConfigError, match="not a server's address"):
        check_vllm(vllm_config(vllm_server_base_url=[mock.url.removeprefix("http://")]))
    with pytest.raises(ConfigError, match="named twice"):
        check_vllm(vllm_config(vllm_server_base_url=[mock.url, mock.url + "/"]))


class FirstRankWeights(ModuleWeights):
    def save(self, folder):
        if dist.get_rank() == 0:
            super().save(folder)
        dist.barrier()


def sample_then_fail_to_sync(rank, url, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    config = vllm_config(vllm_server_base_url=[url])
    sampler = create_vllm_sampler(config, FirstRankWeights(torch.nn.Linear(3, 2)), IdleTrainer(), folder, folder, 16)
    sampler.sync()
    ((completion,),) = sampler.generate([request([5])], PARAMS)
    with pytest.raises(RunError) as failure:
        sampler.sync()
    sampler.close()
    dist.destroy_process_group()
    return completion.tokens.tolist(), str(failure.value)


@pytest.mark.slow
def test_both_ranks_get_the_same_completions_and_the_same_failure(mock, config_folder):
    mock.script["/collective_rpc"].extend([(200, {}), *[(500, "disk gone")] * 2])
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        first, second = pool.map(sample_then_fail_to_sync, range(2), [mock.url] * 2, [config_folder] * 2)
    assert first == second
    assert first[0] == [5, 5, 5]
    assert "disk gone" in first[1]
    assert len(mock.bodies(COMPLETIONS)) == 1
