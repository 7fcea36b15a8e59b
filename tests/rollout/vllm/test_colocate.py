"""When the colocated engine sleeps, wakes and loads, and what it leaves of the process. A mock stands in for vLLM."""

import os

import pytest
import torch

from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.engines.vllm import check_vllm, colocate, create_vllm_sampler
from tests.rollout.vllm.mock_engine import Engine032, Engine036, install_engine, process_settings
from tests.rollout.vllm.support import PARAMS, IdleTrainer, ModuleWeights, request, vllm_config
from tests.support.ranks import run_ranks


def start(folder, trainer=None, **flags):
    weights = ModuleWeights(torch.nn.Linear(3, 2).cuda())
    return create_vllm_sampler(vllm_config(**flags), weights, trainer or IdleTrainer(), folder, folder, 12), weights


def on_gpu(case, *args):
    run_ranks(1, case, *args, cuda=True)


def sleeps_and_wakes(folder):
    install_engine()
    for level, offload, loads in [(0, False, 2), (1, False, 2), (2, False, 4), (1, True, 2), (2, True, 4)]:
        sampler, weights = start(folder, sleep_level=level, offload_model=offload)
        engine = Engine032.latest
        for value in (-1.0, -2.0):
            assert bool(engine.resident) == (level == 0)
            weights.module.bias.data.fill_(value)
            sampler.sync()
            for _ in range(2):
                sampler.generate([request([5])], PARAMS)
                assert engine.sampled_with[-1]["bias"].tolist() == [value] * 2
        assert weights.streams_finished == loads


@pytest.mark.gpu
def test_the_engine_sleeps_between_rollouts_and_wakes_with_the_current_weights(config_folder):
    on_gpu(sleeps_and_wakes, config_folder)


def passes_flags(folder):
    flags = {"gpu_memory_utilization": 0.3, "max_model_len": 9, "max_num_seqs": 5}
    flags |= {"enable_prefix_caching": False, "enforce_eager": True}
    for release in (Engine032, Engine036):
        install_engine(release)
        start(folder, vllm_engine_kwargs={"block_size": 32}, **{f"vllm_{name}": value for name, value in flags.items()})
        assert type(Engine032.latest) is release
        assert Engine032.latest.options.items() >= {**flags, "block_size": 32, "dtype": "float32"}.items()


@pytest.mark.gpu
def test_flags_reach_the_engine_of_either_release(config_folder):
    on_gpu(passes_flags, config_folder)


def fail_at(failing):
    def observe(call):
        if call in failing:
            raise MemoryError(f"no room for {call}")

    return observe


def keeps_settings_apart(folder):
    """The mock checks the other half: that each of its calls has the settings that it left."""
    os.environ["NCCL_ASYNC_ERROR_HANDLING"] = "1"
    weights, config = ModuleWeights(torch.nn.Linear(3, 2).cuda()), vllm_config(sleep_level=1)
    before = process_settings()
    install_engine(observe=fail_at(["start"]))
    with pytest.raises(RunError, match="Starting vLLM failed: MemoryError"):
        create_vllm_sampler(config, weights, IdleTrainer(), folder, folder, 12)
    assert process_settings() == before
    install_engine()
    sampler = create_vllm_sampler(config, weights, IdleTrainer(), folder, folder, 12)
    assert process_settings() == before
    for call in [sampler.sync, lambda: sampler.generate([request([5])], PARAMS)] * 2 + [sampler.close]:
        torch.rand(1)
        before = process_settings()
        call()
        assert process_settings() == before
    assert all(value != before[name] for name, value in Engine032.latest.settings.items())


@pytest.mark.gpu
def test_the_trainer_and_the_engine_each_keep_their_stream_generators_and_settings(config_folder):
    on_gpu(keeps_settings_apart, config_folder)


def orders_streams(folder):
    order = []
    install_engine(observe=order.append)
    sampler, _ = start(folder)
    order.clear()
    torch.cuda.Stream.wait_stream = lambda stream, other: order.append((stream, other))
    sampler.sync()
    trainer, engine = torch.cuda.current_stream(), Engine032.latest.settings["stream"]
    assert order == [(engine, trainer), "reload_weights", "reset_prefix_cache", (trainer, engine)]


@pytest.mark.gpu
def test_the_engines_stream_waits_for_the_update_and_the_next_update_for_the_engine(config_folder):
    on_gpu(orders_streams, config_folder)


def fails_to_load(folder):
    install_engine()
    sampler, weights = start(folder)
    sampler.sync()
    install_engine(observe=fail_at(["reload_weights"]))
    with pytest.raises(RunError, match="Loading weights into vLLM failed: MemoryError: no room"):
        sampler.sync()
    assert weights.streams_finished == 2
    with pytest.raises(RunError, match="no sync has succeeded"):
        sampler.generate([request([5])], PARAMS)


@pytest.mark.gpu
def test_a_failed_load_stops_the_run_and_strands_no_rank(config_folder):
    on_gpu(fails_to_load, config_folder)


def fails_on_one_rank(folder):
    for calls in (["start"], ["wake weights"], ["reload_weights"], ["wake kv_cache"], ["generate"], ["sleep"]):
        trainer, failing = IdleTrainer(), []
        install_engine(observe=fail_at(failing if torch.distributed.get_rank() == 1 else []))
        with pytest.raises(RunError, match=f"no room for {calls[0]}"):
            failing += [call for call in calls if call == "start"]
            sampler, _ = start(folder, trainer, sleep_level=1, offload_model=True)
            # A failure of the clean-up must not hide the cause.
            failing += [*calls, "sleep"]
            sampler.sync()
            sampler.generate([request([5]), request([6])], PARAMS)
        assert trainer.calls[-2:] in (["offload all", "restore"], ["offload all but the policy", "restore"])


@pytest.mark.gpu
def test_a_failure_on_one_rank_reaches_all_and_brings_the_trainer_back(config_folder):
    run_ranks(2, fails_on_one_rank, config_folder, cuda=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, r'pip install "\.\[vllm\]"'),
        ({"vllm_tensor_parallel_size": 2}, "does not divide the 1 training ranks"),
        ({"vllm_engine_kwargs": {"logprobs_mode": "raw_logprobs"}}, "must stay processed_logprobs"),
        ({"vllm_engine_kwargs": {"enable_extensible_kv_cache": True}}, "must stay False"),
        ({"vllm_engine_kwargs": {"max_model_len": 8}}, "Use --vllm_max_model_len"),
    ],
)
def test_check_refuses_what_cannot_work(one_rank, monkeypatch, flags, message):
    monkeypatch.setattr(colocate, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=message):
        check_vllm(vllm_config(**flags))


@pytest.mark.parametrize(
    ("gpu", "flags", "warnings"),
    [
        (False, {"sleep_level": 1, "offload_model": True}, ["--sleep_level has no", "--offload_model has no"]),
        (True, {"offload_optimizer": True}, ["--offload_optimizer gains no memory"]),
        (True, {"sleep_level": 1, "offload_model": True}, []),
    ],
)
def test_check_warns_of_a_flag_that_frees_nothing(one_rank, monkeypatch, caplog, gpu, flags, warnings):
    monkeypatch.setattr(colocate, "find_spec", lambda name: name)
    monkeypatch.setattr(colocate, "on_cuda", lambda: gpu)
    check_vllm(vllm_config(**flags))
    assert all(line.startswith(start) for line, start in zip(caplog.messages, warnings, strict=True))
