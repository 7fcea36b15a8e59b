"""The HTTP side of an NCCL transfer. A recorder takes the place of the communicator, which needs GPUs."""

import threading

import pytest

from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.vllm import server, transfer


class RecordingGroup:
    def __init__(self):
        self.sent = []
        self.peer_is_dead = False
        self.left = threading.Event()

    def join(self, **rendezvous):
        self.rendezvous = rendezvous

    def stage(self, tensor):
        return tensor

    def broadcast(self, tensor):
        if self.peer_is_dead:
            self.left.wait()
        self.sent.append(tuple(tensor.shape))

    def leave(self):
        self.left.set()


@pytest.fixture
def group(monkeypatch, mock):
    group = RecordingGroup()
    monkeypatch.setattr(transfer, "_NcclGroup", lambda: group)
    monkeypatch.setattr(server, "on_cuda", lambda: True)
    monkeypatch.setattr(server, "find_spec", lambda name: name)
    mock.transfer_config = {"backend": "nccl"}
    return group


def test_all_servers_join_one_group_and_each_tensor_is_sent_once(group, connect, mock, start_mock):
    other = start_mock()
    mock.workers, other.workers, other.transfer_config = 2, 4, mock.transfer_config
    sampler = connect(mock, other)
    sampler.sync()
    sampler.close()
    assert (group.rendezvous["master_address"], group.rendezvous["world_size"]) == ("127.0.0.1", 7)
    assert group.sent == [(2, 3), (2,)]
    info = {"names": ["weight", "bias"], "dtype_names": ["float32"] * 2, "shapes": [[2, 3], [2]]}
    for each, offset in ((mock, 1), (other, 3)):
        assert each.calls[-7:] == [
            (
                "/init_weight_transfer_engine",
                {"init_info": {**group.rendezvous, "rank_offset": offset, "packed": False}},
            ),
            ("/start_weight_update", None),
            ("/update_weights", {"update_info": info}),
            ("/finish_weight_update", {}),
            ("/reset_prefix_cache", None),
            ("/update_weight_version", {"new_version": mock.version}),
            ("/shutdown_weight_transfer_engine", None),
        ]


def test_a_worker_that_dies_mid_transfer_fails_the_sync_and_strands_no_rank(group, connect, mock, weights):
    group.peer_is_dead = True
    mock.script["/update_weights"].append((503, "worker died"))
    with pytest.raises(RunError, match="Sending weights to vLLM failed.*worker died"):
        connect(mock).sync()
    assert weights.streams_finished == 1
    assert group.left.is_set()
    assert len(mock.bodies("/update_weights")) == 1
    assert not mock.bodies("/finish_weight_update")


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
