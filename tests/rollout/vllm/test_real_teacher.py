"""A real `vllm serve` as the teacher, without its developer mode."""

import pytest
import transformers

from swift_megatron.errors import ConfigError
from swift_megatron.rollout.engines.vllm.client import Client
from swift_megatron.rollout.engines.vllm.prompt_logprobs import served_model, tokenizer_difference
from tests.rollout.vllm.real_engine import CONTEXT, make_model
from tests.rollout.vllm.real_server import NEEDS_VLLM, serving
from tests.support.training import make_config
from tests.trainers.gkd.test_server import assert_follows_the_served_model
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, assert_refused_before_weights_load, online_config, run
from tests.trainers.online.test_teacher import Taught
from tests.trainers.online.test_teacher_servers import assert_reads_the_likeliest_tokens

pytestmark = NEEDS_VLLM


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(make_model(tmp_path_factory.mktemp("teacher"), padding_ids=0), developer_mode=False) as started:
        yield started


def test_its_log_probs_its_length_and_its_tokenizer(server):
    assert_reads_the_likeliest_tokens(server.url, server.folder)
    client, tokenizer = Client(server.url, 60), transformers.AutoTokenizer.from_pretrained(server.folder)
    assert served_model(client) == (str(server.folder), CONTEXT)
    assert tokenizer_difference(client, tokenizer, len(tokenizer)) is None
    tokenizer.add_tokens(["<new>"])
    assert "in place of '<new>'" in tokenizer_difference(client, tokenizer, len(tokenizer))


def test_it_teaches_grpo(server, tiny_model, dataset):
    config = online_config("grpo", tiny_model(), dataset("grpo"), teacher_model_server=server.url, **PLAIN_SGD)
    ours = run(config)
    assert_matches(ours.trace, *Taught(config, lambda _: server.folder, 1.0).train(ours.rollouts, 1))


def test_it_teaches_gkd_up_to_its_max_logprobs(server, tiny_model, dataset):
    flags = {"teacher_model_server": server.url, "gkd_logits_topk": 20, "max_completion_length": 6}
    config = make_config("gkd", tiny_model(), dataset("gkd"), **flags, **PLAIN_SGD)
    assert_follows_the_served_model(config, server.folder)
    assert_refused_before_weights_load(config.replace(gkd_logits_topk=21), ConfigError, "--max-logprobs 21")
