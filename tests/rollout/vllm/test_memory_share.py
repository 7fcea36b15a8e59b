"""The share of each GPU that a colocated engine gets."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from swift_megatron.engine.activation_bound import activation_bound
from swift_megatron.errors import ConfigError
from swift_megatron.models.activations import Activations, Load
from swift_megatron.parallel.layout import Layout
from swift_megatron.rollout.engines.vllm import create_vllm_sampler, memory
from swift_megatron.rollout.engines.vllm.memory import GpuMemory, choose_share
from swift_megatron.tasks.setup import Setup
from tests.rollout.vllm.mock_engine import Engine032, install_engine
from tests.rollout.vllm.support import IdleTrainer, ModuleWeights, vllm_config
from tests.support.ranks import run_ranks
from tests.support.training import make_config

GIB = 2**30


def gpu(free, growth=0):
    return GpuMemory(free * GIB, 80 * GIB, growth * GIB)


def share_of(gpus, weights=3, **flags):
    return choose_share(vllm_config(**flags), gpus, weights * GIB, report=True)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.builds(gpu, st.integers(0, 80), st.integers(0, 40)), min_size=1, max_size=4), st.integers(1, 30))
def test_the_default_is_the_most_that_leaves_every_rank_its_growth_and_a_tenth(gpus, weights):
    room = min(each.free - each.growth - 8 * GIB for each in gpus)
    try:
        taken = share_of(gpus, weights) * 80 * GIB
    except ConfigError:
        assert room < (weights + 0.8) * GIB
    else:
        assert weights * GIB < taken <= room + 1 < taken + 0.8 * GIB


def test_a_default_that_cannot_hold_the_weights_names_the_flags_that_make_room():
    message = "14.0 GiB of weights.* 30.0 of 80.0 GiB free.* 12.0 GiB more.*Add --sleep_level 1 --offload_model true,"
    with pytest.raises(ConfigError, match=message):
        share_of([gpu(70), gpu(30, 12)], weights=14, offload_optimizer=True)


def test_an_explicit_share_is_kept_warned_of_or_refused(caplog):
    gpus = [gpu(70), gpu(40, 16)]
    assert (share_of(gpus, vllm_gpu_memory_utilization=0.3), caplog.text) == (0.3, "")
    assert share_of(gpus, vllm_gpu_memory_utilization=0.5) == 0.5
    assert "leaves 0.0 GiB, and training may need 16.0 GiB more" in caplog.text
    with pytest.raises(ConfigError, match="--vllm_gpu_memory_utilization 0.9 asks for 72.0 GiB.* 40.0 of 80.0 GiB"):
        share_of(gpus, vllm_gpu_memory_utilization=0.9)


def shares_on_rank(folder):
    """The ranks hold 16 and 32 GiB, of which they can offload all but 8. A step takes another 16."""
    trainer, shares = IdleTrainer(activations=16 * GIB), []
    held = 16 * (1 + dist.get_rank())
    torch.cuda.mem_get_info = lambda: ((80 - (8 if trainer.is_offloaded else held)) * GIB, 80 * GIB)
    install_engine()
    for level, offload in [(0, False), (0, True), (1, False), (1, True)]:
        config = vllm_config(sleep_level=level, offload_model=offload)
        create_vllm_sampler(config, ModuleWeights(torch.nn.Linear(3, 2)), trainer, folder, folder, 12)
        shares.append(Engine032.latest.options["gpu_memory_utilization"])
    return shares


@pytest.mark.gpu
def test_all_ranks_start_with_what_the_fullest_has_free_while_the_engine_is_awake(config_folder):
    assert run_ranks(2, shares_on_rank, config_folder, cuda="emulated") == [[0.3, 0.3, 0.5, 0.8]] * 2


def test_a_sync_needs_room_for_the_two_largest_tensors(monkeypatch):
    """Fused experts of 8 and 4 GiB a layer, on an engine of four ranks."""

    def share(free, level, activations=0):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free * GIB, 80 * GIB))
        config = vllm_config(sleep_level=level, vllm_tensor_parallel_size=4)
        return memory.engine_share(config, IdleTrainer(activations=activations * GIB), [8 * GIB, 4 * GIB] * 3)

    monkeypatch.setattr(memory, "on_cuda", lambda: True)
    monkeypatch.setattr(memory, "release_cached_memory", lambda: None)
    monkeypatch.setattr(memory, "on_every_rank", lambda _, measure: [measure()])
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    assert [share(64, 0, 8), share(64, 0, 24), share(64, 1)] == [0.5, 0.4, 0.7]
    with pytest.raises(ConfigError, match="16.0 GiB that a sync holds beside the engine's 9.0 GiB of weights"):
        share(24, 1)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", {"recompute_granularity": "none"}),
        ("qwen3", {"recompute_granularity": "full", "pp": 2}),
        ("llama", {"tuner_type": "lora", "lora_dropout": 0.1, "tp": 2}),
        ("llama", {"pp": 2, "vpp": 2, "cp": 2}),
        ("qwen2_moe", {"tp": 2, "sp": True, "ep": 2}),
    ],
)
def test_the_room_left_for_a_step_is_one_to_three_times_what_check_estimates(family, flags, tiny_model, dataset):
    config = make_config("grpo", tiny_model(family), dataset("grpo"), use_vllm=True, micro_batch_size=1, **flags)
    source, layout = Setup.prepare(config, 4).source, Layout.of(config, 4)
    estimator = Activations(source, config, layout, 2, on_gpu=True)
    estimate = max(estimator.peak_bytes(stage, Load(8, 500, 500)) for stage in range(layout.pp))
    assert estimate <= activation_bound(source, config, layout, 2, 500) <= 3 * estimate
