import json

import pytest
import torch
import torch.distributed as dist

from swift_megatron.rollout.engines.vllm import client, create_vllm_sampler, pool, server_requests
from tests.rollout.vllm.mock_server import MockServer
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, vllm_config


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def start_mock(monkeypatch):
    monkeypatch.setattr(client, "RETRY_PAUSES", (0.0, 0.0))
    monkeypatch.setattr(client, "POLL_PAUSE", 0.01)
    monkeypatch.setattr(server_requests, "SECONDS_PER_TOKEN", 0.0)
    monkeypatch.setattr(pool, "PROBE_PAUSE", 0.05)
    started = []

    def start(release="0.36", kind=MockServer):
        started.append(kind(release))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def mock(start_mock):
    return start_mock()


@pytest.fixture
def weights():
    return ModuleWeights(torch.nn.Linear(3, 2))


@pytest.fixture
def config_folder(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "vocab_size": 52, "max_position_embeddings": 16})
    )
    return tmp_path


@pytest.fixture
def connect(one_rank, weights, config_folder, start_mock):
    samplers = []

    def create(*mocks, **flags):
        config = vllm_config(vllm_server_base_url=[each.url for each in mocks], **flags)
        samplers.append(create_vllm_sampler(config, weights, IdleTrainer(), config_folder, config_folder / "work", 16))
        return samplers[-1]

    yield create
    for each in samplers:
        each.close()
