"""When the colocated engine sleeps, wakes and loads. vLLM sleeps only on GPUs, so a model of its memory stands in."""

import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from swift_megatron.errors import ConfigError, RunError
from swift_megatron.rollout.vllm import check_vllm, colocate, create_vllm_sampler
from tests.vllm_sampler.support import PARAMS, request, vllm_config


class Engine:
    """Answers with the end token, whose log-prob is the bias that it holds."""

    def __init__(self):
        self.resident = {"weights", "kv_cache"}
        self.bias = None
        self.fails_to_load = False

    def start(self, **options):
        torch.manual_seed(0)
        self.options = options
        self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(_finalizer=weakref.finalize(self, list)))
        return self

    def sleep(self, level):
        assert self.options["enable_sleep_mode"]
        self.resident = set()
        if level == 2:
            self.bias = None

    def wake_up(self, tags):
        assert not self.resident & set(tags)
        self.resident |= set(tags)

    def collective_rpc(self, method, kwargs):
        assert "weights" in self.resident
        for name, tensor in kwargs["weights_iterator"]:
            if self.fails_to_load:
                raise MemoryError("out of memory")
            if name == "bias":
                self.bias = tensor[0].item()

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, options, use_tqdm):
        assert self.resident == {"weights", "kv_cache"}
        output = SimpleNamespace(token_ids=[2], logprobs=[{2: SimpleNamespace(logprob=self.bias)}])
        return [SimpleNamespace(outputs=[output] * each["n"]) for each in options]


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(LLM=engine.start, SamplingParams=dict))
    monkeypatch.setattr(colocate, "on_cuda", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("LOCAL_RANK", "0")
    return engine


@pytest.fixture
def create(one_rank, engine, weights, config_folder):
    return lambda **flags: create_vllm_sampler(vllm_config(**flags), weights, config_folder, config_folder, 12)


@pytest.mark.parametrize(("level", "loads"), [(0, 2), (1, 2), (2, 4)])
def test_the_engine_sleeps_between_rollouts_and_wakes_with_the_current_weights(create, engine, weights, level, loads):
    sampler = create(sleep_level=level)
    for value in (-1.0, -2.0):
        assert bool(engine.resident) == (level == 0)
        weights.module.bias.data.fill_(value)
        sampler.sync()
        for _ in range(2):
            assert sampler.generate([request([5])], PARAMS)[0][0].logprobs.tolist() == [value]
    assert weights.streams_finished == loads


def test_flags_reach_the_engine(create, engine):
    flags = {"gpu_memory_utilization": 0.3, "max_model_len": 9, "max_num_seqs": 5}
    flags |= {"enable_prefix_caching": False, "enforce_eager": True}
    create(vllm_engine_kwargs={"block_size": 32}, **{f"vllm_{name}": value for name, value in flags.items()})
    assert engine.options.items() >= {**flags, "block_size": 32, "dtype": "float32"}.items()


def test_starting_the_engine_leaves_the_trainers_generator_alone(create):
    torch.manual_seed(5)
    before = torch.get_rng_state()
    create()
    assert torch.equal(torch.get_rng_state(), before)


def test_a_failed_load_stops_the_run_and_strands_no_rank(create, engine, weights):
    sampler = create()
    sampler.sync()
    engine.fails_to_load = True
    with pytest.raises(RunError, match="Loading weights into vLLM failed: MemoryError: out of memory"):
        sampler.sync()
    assert weights.streams_finished == 2
    with pytest.raises(RunError, match="no sync has succeeded"):
        sampler.generate([request([5])], PARAMS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({}, r'pip install "\.\[vllm\]"'),
        ({"vllm_tensor_parallel_size": 2}, "does not divide the 1 training ranks"),
        ({"vllm_engine_kwargs": {"logprobs_mode": "raw_logprobs"}}, "must stay processed_logprobs"),
        ({"vllm_engine_kwargs": {"max_model_len": 8}}, "Use --vllm_max_model_len"),
    ],
)
def test_check_refuses_what_cannot_work(one_rank, monkeypatch, flags, message):
    monkeypatch.setattr(colocate, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=message):
        check_vllm(vllm_config(**flags))
