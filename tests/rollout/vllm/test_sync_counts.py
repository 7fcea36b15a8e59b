"""The collectives of a whole weight sync, counted in the emulator."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from swift_megatron.models.weights import full_tensors as full_tensors
from swift_megatron.rollout.engines.vllm.weight_sync import nccl_versions, packing
from tests.rollout.vllm.mock_engine import Engine032, install_engine, install_module
from tests.rollout.vllm.mock_server import MockServer
from tests.support import emulator
from tests.support.ranks import run_ranks
from tests.support.training import make_config, start_trainer

BUCKET_BYTES = 1 << 16
# The same bytes of experts in few tensors and in many, and then four times those bytes.
FEW, MANY, LARGE = ({"num_experts": n, "moe_intermediate_size": size} for n, size in [(2, 64), (16, 8), (16, 32)])


def nccl_server(stack):
    """On rank 0: a mock server, and vLLM's communicator as a queue to it."""
    server = MockServer()
    stack.callback(server.stop)
    server.transfer_config, server.model_config["max_model_len"], server.sent = {"backend": "nccl"}, 64, []

    def broadcast(tensor, src, stream):
        assert tensor.is_cuda and stream is not torch.cuda.default_stream()
        server.sent.append(tensor.nbytes)
        server.broadcasts.put(tensor.cpu().numpy().tobytes())

    communicator = SimpleNamespace(disabled=False, broadcast=broadcast)
    install_module("vllm.distributed.weight_transfer.nccl_common", stateless_init_process_group=lambda *_: communicator)
    nccl_versions._installed_packages = str
    return server


def count_sync(config, mode):
    """The collectives of one sync that carry weights, those that share its outcome, and the broadcasts to a server."""
    full_tensors.BUCKET_BYTES = packing.BUCKET_BYTES = BUCKET_BYTES
    install_engine()
    with ExitStack() as stack:
        server = nccl_server(stack) if mode == "server" and dist.get_rank() == 0 else None
        if mode == "server":
            urls = [server and server.url]
            dist.broadcast_object_list(urls)
            config = config.replace(vllm_mode="server", vllm_server_base_url=urls)
        sampler = start_trainer(config).rollouts.sampler
        with emulator.counting() as counts:
            sampler.sync()
    if receiver := server or Engine032.latest:
        received = {name: tensor.cpu() for name, tensor in receiver.weights.items()}
        torch.testing.assert_close(received, load_file(f"{config.model}/model.safetensors"), rtol=0, atol=0)
    gathers = counts.collectives["allreduce_"]
    return gathers, counts.collectives.total() - gathers, len(server.sent) if server else 0


def count_syncs(configs, mode):
    return [count_sync(config, mode) for config in configs]


@pytest.fixture
def counts_of(tiny_model, dataset):
    def count(mode, sizes, **flags):
        models = [tiny_model("qwen3_moe", num_hidden_layers=2, **each) for each in sizes]
        configs = [make_config("grpo", model, dataset("grpo"), use_vllm=True, beta=0.0, **flags) for model in models]
        stored = [load_file(model / "model.safetensors") for model in models]
        buckets = [sum(tensor.nbytes for tensor in each.values()) / BUCKET_BYTES for each in stored]
        counts = run_ranks(2, count_syncs, configs, mode, cuda="emulated")[0]
        print(mode, flags, "tensors", [len(each) for each in stored], "buckets", buckets, "counts", counts)
        return counts, buckets

    return count


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        ("server", {"tp": 2, "sp": True, "ep": 2}),
        pytest.param("colocate", {"pp": 2}, marks=pytest.mark.slow),
        pytest.param("colocate", {"tp": 2, "sp": True, "etp": 2, "tuner_type": "lora"}, marks=pytest.mark.slow),
    ],
)
def test_the_collectives_of_a_sync_grow_with_bytes_and_not_with_tensors(counts_of, mode, flags):
    counts, buckets = counts_of(mode, [FEW, MANY, LARGE], **flags)
    gathers, outcomes, broadcasts = zip(*counts, strict=True)
    assert len(set(outcomes)) == 1
    assert gathers[1] <= gathers[0] < gathers[2]
    for gathered, sent, least in zip(gathers, broadcasts, buckets, strict=True):
        # Two neighbouring buckets hold more than a full one, and each has a dense and an expert part.
        assert least <= gathered <= 4 * least
        assert mode != "server" or least <= sent <= 2 * least


@pytest.mark.gpu
def test_data_parallel_ranks_send_each_other_no_weights(counts_of):
    ((gathers, outcomes, _),), _ = counts_of("colocate", [MANY], tuner_type="lora")
    assert (gathers, outcomes) == (0, 2)
