"""What a run asks of teacher servers, what it checks before weights load, and what it does when they fail."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers

from swift_megatron.config.teacher_servers import parse_teacher_servers
from swift_megatron.data.prepare import prepare_data
from swift_megatron.errors import ConfigError, DataError, RunError
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.prompt_logprobs import prompt_logprobs
from swift_megatron.training.run import run_training
from tests.support.ranks import run_ranks
from tests.trainers.online import oracle
from tests.trainers.online.runs import assert_refused_before_weights_load

A, B = "http://127.0.0.1:1", "http://127.0.0.1:2"


def listed(*servers):
    return json.dumps([{"url": url, "tags": tags} for url, tags in servers])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("localhost:8000", "not a server's address"),
        ("", "not a server's address"),
        ("[]", "lists no server"),
        ('[{"url": ', "Invalid JSON"),
        (json.dumps({"url": A}), "valid array"),
        (json.dumps([{"url": A, "tag": "x"}]), r"\[0\]\['tag'\] is not valid"),
        (listed((A, "math"), (B, ["code"])), r"\[0\]\['tags'\] is not valid"),
        (listed((A, ["math"]), (B, [])), "no tags"),
        (listed((A, [1]), (B, ["1"])), "the tag '1' to 2 servers"),
    ],
)
def test_a_wrong_list_of_servers_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_teacher_servers(text)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_row_without_a_tag_has_its_datasets_name_and_an_unknown_tag_is_named(streaming, configure, model, tmp_path):
    rows = tmp_path / "rows.jsonl"
    config = configure(rows=rows, streaming=streaming, teacher_model_server=listed((A, [str(rows)]), (B, ["code"])))

    def prepared(config, *tags):
        rows.write_text("".join(json.dumps({"prompt": "2+3?"} | tag) + "\n" for tag in tags))
        data = prepare_data(config, transformers.AutoTokenizer.from_pretrained(model), "prompt", 64)
        return [row.columns[config.teacher_tag_key] for row in data.train or data.live]

    assert prepared(config, {}, {"dataset": "code"}, {"dataset": None}) == [str(rows), "code", str(rows)]
    with pytest.raises(DataError, match="rows.jsonl, line 2: no teacher has the tag 'cdoe'"):
        prepared(config, {}, {"dataset": "cdoe"})
    by_topic = config.replace(teacher_tag_key="topic", columns={"subject": "topic"})
    assert prepared(by_topic, {"subject": "code"}) == ["code"]
    with pytest.raises(DataError, match="line 2: the row has no `topic`"):
        prepared(by_topic, {"subject": "code"}, {})


def assert_reads_the_likeliest_tokens(url, folder):
    """Some of the tokens are among the likeliest, and some are not."""
    model, tokens = oracle.load(folder), [5, 90, 17]
    for rank in (0, 30, 3, 4, 50):
        tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argsort(descending=True)[rank]))
    expected = model(torch.tensor([tokens])).logits[0, 2:-1].log_softmax(-1).detach()

    def ask(k):
        return asyncio.run(prompt_logprobs(Client(url, 60), np.array(tokens), range(3, 8), k))

    ids, logprobs = ask(4)
    assert np.sort(ids).tolist() == expected.topk(4).indices.sort().values.tolist()
    assert logprobs == pytest.approx(expected.gather(1, torch.tensor(ids)).numpy(), abs=1e-4)
    ids, logprobs = ask(0)
    assert ids[:, 0].tolist() == tokens[3:]
    assert logprobs == pytest.approx(expected.gather(1, torch.tensor(ids)).numpy(), abs=1e-4)


def test_the_token_that_vllm_adds_to_the_likeliest_is_left_out(serve, teacher):
    assert_reads_the_likeliest_tokens(serve(teacher).url, teacher)


@pytest.mark.parametrize(
    "positions",
    [None, [None], [None, {}], [None, {"6": {}}], [None, {"7": {"logprob": -1}}], [None, {"6": {"logprob": None}}]],
)
def test_a_reply_that_lacks_the_log_probs_is_an_error(positions, serve, teacher):
    server = serve(teacher)
    server.script["/v1/completions"].append((200, {"choices": [{"prompt_logprobs": positions}]}))
    with pytest.raises(RunError, match=server.url):
        asyncio.run(prompt_logprobs(Client(server.url, 60), np.array([5, 6]), [1], 0))


@pytest.mark.medium
def test_a_server_that_cannot_teach_is_refused_before_weights_load(configure, serve, teacher, reward_model):
    def refused(server, message, **flags):
        assert_refused_before_weights_load(configure(teacher_model_server=server.url, **flags), ConfigError, message)

    other = serve(teacher)
    other.tokenizer = transformers.AutoTokenizer.from_pretrained(reward_model(other_tokenizer=True))
    refused(other, "tutor at .* has another tokenizer")
    refused(serve(teacher, max_model_len=12), r"line 1 comes to \d+ tokens .* scores at most 11")
    refused(serve(teacher, logits=True), "--logprobs-mode")
    sampling = {"use_vllm": True, "vllm_server_base_url": [other.url.replace("127.0.0.1", "localhost") + "/v1"]}
    refused(other, "both the --teacher_model_server and the server that samples", **sampling)
    other.script["/health"] += [(503, "loading")] * 100
    refused(other, "no server answered .*--teacher_server_timeout", teacher_server_timeout=0.2)


@pytest.mark.slow
def test_a_run_whose_teacher_dies_saves_and_then_resumes_exactly(configure, serve, teacher, tmp_path):
    server, whole, broken = serve(teacher), tmp_path / "whole", tmp_path / "broken"
    config = configure(teacher_model_server=server.url, output_dir=str(broken), resume_from_checkpoint="auto")
    # One probe, the eight completions of step 1, and two of step 2.
    server.fails_after = 11
    with pytest.raises(RunError, match="the engine died.*Stopped after step 1 of 3. That step is saved"):
        run_ranks(2, run_training, config)
    server.fails_after = None
    run_ranks(2, run_training, config)
    run_ranks(2, run_training, config.replace(output_dir=str(whole)))
    assert len({(run / "checkpoint-3" / "model.safetensors").read_bytes() for run in (whole, broken)}) == 1
