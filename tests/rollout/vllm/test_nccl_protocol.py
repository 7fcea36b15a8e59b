"""An NCCL transfer to mocks of both releases. A queue takes the place of the communicator, which needs GPUs."""

import asyncio
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.engines.vllm import check_vllm, create_vllm_sampler, server
from swift_megatron.rollout.engines.vllm.weight_sync import nccl_versions, packing, transfer
from tests.rollout.vllm.mock_engine import install_module
from tests.rollout.vllm.mock_server import LAYOUTS, NCCL, MockServer
from tests.rollout.vllm.mortal_server import MortalServer
from tests.rollout.vllm.support import PARAMS, IdleTrainer, ModuleWeights, request, vllm_config
from tests.support.ranks import run_ranks


class RecordingGroup:
    def __init__(self, *servers):
        self.servers, self.sent = list(servers), []
        self.peer_is_dead = False
        self.left = threading.Event()

    def join(self, **rendezvous):
        self.rendezvous = rendezvous
        self.left.clear()

    def to_host(self, tensors):
        return [each.clone() for each in tensors]

    def broadcast(self, tensor):
        if self.peer_is_dead:
            self.left.wait()
        self.sent.append(tensor.nbytes)
        for each in self.servers:
            if each.init_info and each.init_info["master_port"] == self.rendezvous["master_port"]:
                each.broadcasts.put(tensor.numpy().tobytes())

    def leave(self):
        self.left.set()


@pytest.fixture
def group(monkeypatch, mock):
    group = RecordingGroup(mock)
    monkeypatch.setattr(transfer, "_NcclGroup", lambda: group)
    monkeypatch.setattr(server, "on_cuda", lambda: True)
    monkeypatch.setattr(server, "find_spec", lambda name: name)
    monkeypatch.setattr(nccl_versions, "_installed_packages", lambda: f"nvidia_nccl_cu13=={NCCL['0.36']}")
    monkeypatch.delenv("VLLM_NCCL_SO_PATH", raising=False)
    mock.transfer_config = {"backend": "nccl"}
    return group


def test_servers_of_both_releases_join_one_group_and_get_every_bit_from_one_broadcast_a_bucket(
    group, connect, mock, start_mock, weights, monkeypatch
):
    monkeypatch.setattr(packing, "BUCKET_BYTES", 256)
    monkeypatch.setenv("VLLM_NCCL_SO_PATH", "libnccl.so.2")
    kinds = [
        (8, torch.bfloat16),
        (16, torch.float32),
        (3, torch.bfloat16),
        *[(32, torch.float32)] * 3,
        (99, torch.half),
    ]
    weights.module = torch.nn.ParameterList(torch.randn(size, dtype=dtype) for size, dtype in kinds)
    other = start_mock("0.32")
    group.servers.append(other)
    mock.workers, other.workers, other.transfer_config = 2, 4, mock.transfer_config
    sampler = connect(mock, other)
    sampler.sync()
    sampler.close()
    assert (group.rendezvous["master_address"], group.rendezvous["world_size"]) == ("127.0.0.1", 7)
    assert group.sent == [16 + 64 + 6, 128 + 128, 128, 198]
    for each, offset in ((mock, 1), (other, 3)):
        torch.testing.assert_close(each.weights, dict(weights.module.state_dict()), rtol=0, atol=0)
        assert each.init_info == group.rendezvous | {
            "rank_offset": offset,
            "packed": True,
            "packed_buffer_size_bytes": 256,
        }
        assert [path for path, _ in each.calls if path != "/weight_info"][-14:] == [
            "/pause",
            "/update_weight_version",
            "/get_world_size",
            "/init_weight_transfer_engine",
            "/start_weight_update",
            *["/update_weights"] * 4,
            "/finish_weight_update",
            "/reset_prefix_cache",
            "/resume",
            "/update_weight_version",
            "/shutdown_weight_transfer_engine",
        ]


SIZES = st.sampled_from([1, 3, 8, 24, 100, 4096, 30_000_000, 1 << 26, 200_000_001])


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from([torch.bfloat16, torch.float32]), st.tuples(SIZES)), min_size=1, max_size=12))
def test_both_releases_read_any_bucket_as_one_broadcast_of_tensors_end_to_end(tensors):
    buckets = packing.plan_updates([(str(index), *tensor) for index, tensor in enumerate(tensors)])
    buffer_size = packing.packing_options(buckets)["packed_buffer_size_bytes"]
    for bucket in buckets:
        sizes = [shape[0] * dtype.itemsize for _, dtype, shape in bucket]
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        for layout in LAYOUTS.values():
            assert layout(sizes, buffer_size) == (starts, [(0, sum(sizes))])


def test_a_server_with_another_nccl_gets_a_folder_and_a_warning(group, connect, start_mock, caplog):
    older = start_mock("0.32")
    older.transfer_config = {"backend": "nccl"}
    check_vllm(vllm_config(vllm_server_base_url=[older.url]))
    assert "NCCL 2.29.7 and the trainer has 2.30.7" in caplog.text
    connect(older).sync()
    assert set(older.weights) == {"weight", "bias"}
    assert not group.sent


def test_a_worker_that_dies_mid_transfer_fails_the_sync_and_strands_no_rank(group, connect, mock, weights):
    group.peer_is_dead = True
    mock.script["/update_weights"].extend([(503, "worker died")] * 2)
    with pytest.raises(RunError, match="Sending weights to vLLM failed.*worker died"):
        connect(mock).sync()
    assert weights.streams_finished == 1
    assert group.left.is_set()
    assert len(mock.bodies("/update_weights")) == len(mock.bodies("/init_weight_transfer_engine")) == 2
    assert not mock.bodies("/finish_weight_update")


@pytest.mark.parametrize("dies_at", ["/pause", "/init_weight_transfer_engine", "/update_weights"])
def test_the_group_is_formed_anew_without_a_dead_server_and_with_it_once_it_is_back(
    group, connect, mock, start_mock, weights, dies_at
):
    mortal = start_mock(kind=MortalServer)
    mortal.transfer_config, reply, join = mock.transfer_config, mortal.reply, group.join
    group.servers.append(mortal)

    def dying(path, body):
        if path == dies_at and not mortal.struck:
            mortal.strike("dies")
        return reply(path, body)

    def join_afresh(**rendezvous):
        for each in group.servers:
            each.broadcasts = type(each.broadcasts)()
        join(**rendezvous)

    mortal.reply, group.join = dying, join_afresh
    sampler = connect(mock, mortal)
    sampler.sync()
    assert group.rendezvous["world_size"] == 2
    assert torch.equal(mock.weights["bias"], weights.module.bias)

    # The returning server gets the weights of the sync, though the trainer's have changed since.
    synced = weights.module.bias.detach().clone()
    weights.module.bias.data.fill_(7)
    mock.stop()
    mortal.strike("dies", 0)
    ((completion,),) = sampler.generate([request([5])], PARAMS)
    assert completion.logprobs.tolist() == [-synced[0].item()] * 3


def load_an_older_version_from_the_host(folder):
    mock, weights, seen = MockServer(), ModuleWeights(torch.nn.Linear(3, 2).cuda()), []
    mock.transfer_config = {"backend": "nccl"}

    def broadcast(tensor, src, stream):
        own_stream = stream is torch.cuda.current_stream() and stream is not torch.cuda.default_stream()
        seen.append((tensor.is_cuda, own_stream, threading.current_thread() is not threading.main_thread()))
        mock.broadcasts.put(tensor.cpu().numpy().tobytes())

    communicator = SimpleNamespace(disabled=False, broadcast=broadcast, destroy=lambda: None)
    install_module("vllm")
    install_module("vllm.distributed.weight_transfer.nccl_common", stateless_init_process_group=lambda *_: communicator)
    server.nccl_mismatch = lambda *_: None
    config = vllm_config(vllm_server_base_url=[mock.url])
    with closing(create_vllm_sampler(config, weights, IdleTrainer(), folder, folder, 16)) as sampler:
        background, copies = sampler.background(in_flight=False), sampler._transfer._copies
        for version in (1, 2, 3):
            weights.module.bias.data.fill_(version)
            background.capture(version)
        asyncio.run(background.load(2))
        held = {version: [(each.is_cuda, each.is_pinned()) for each in copy] for version, copy in copies.items()}
    mock.stop()
    return mock.weights["bias"].tolist(), seen, held


@pytest.mark.gpu
@pytest.mark.medium
def test_versions_wait_in_pinned_host_memory_and_leave_on_a_stream_of_their_own(config_folder):
    ((bias, seen, held),) = run_ranks(1, load_an_older_version_from_the_host, config_folder, cuda=True)
    assert bias == [2, 2]
    assert seen == [(True, True, True)] * 2
    assert held == {2: [(False, True)] * 2, 3: [(False, True)] * 2}


def test_a_stream_that_differs_from_its_description_is_not_sent(group, connect, mock, weights):
    manifest = weights.describe()
    weights.describe = lambda: manifest[::-1]
    with pytest.raises(RunError, match="expected .*bias.* but got weight"):
        connect(mock).sync()
    assert not group.sent


def test_a_server_without_nccl_gets_a_folder(group, connect, mock):
    mock.transfer_config = None
    connect(mock).sync()
    assert set(mock.weights) == {"weight", "bias"}
    assert not group.sent


def test_nccl_needs_vllm_beside_the_trainer(group, connect, mock, monkeypatch):
    monkeypatch.setattr(server, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install"):
        connect(mock)
