"""Episodes' turns on colocated engines. A mock stands in for vLLM."""

import asyncio
import os
import random

import pytest
import torch.distributed as dist

from swift_megatron.envs.limits import LimitReached
from swift_megatron.errors import RunError
from tests.rollout.vllm.mock_engine import Engine032, install_engine, process_settings
from tests.rollout.vllm.support import PARAMS, IdleTrainer, all_at_once, play, request, turn
from tests.rollout.vllm.test_colocate import fail_at, on_gpu, start
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu
ENDLESS = 10**9


def wakes_once(folder):
    calls, seen, trainer = [], set(), IdleTrainer()

    def observe(call):
        calls.append(call)
        if call == "step":
            seen.add((os.environ.get("A_TOOLS_KEY"), random.getstate()))

    install_engine(observe=observe)
    sampler, _ = start(folder, trainer, sleep_level=2, offload_model=True, vllm_max_model_len=2 * ENDLESS)
    sampler.sync()
    os.environ["A_TOOLS_KEY"] = "set after the engine started"
    calls.clear()
    before, engine = process_settings(), Engine032.latest.llm_engine

    async def episodes(turns):
        endless = [asyncio.ensure_future(turns.generate(turn([4], ENDLESS, episode=n))) for n in (1, 2)]
        outputs = [await turns.generate(turn([5] * length, seed=length)) for length in (1, 2)]
        assert len(engine.steps_left) == 2
        endless[0].cancel()
        await asyncio.wait(endless[:1])
        outputs.append(await turns.generate(turn([5] * 3, seed=3)))
        assert len(engine.steps_left) == 1
        return outputs

    outputs = play(sampler, episodes)
    assert not engine.steps_left and trainer.calls[-1] == "restore"
    others = [call for call in calls if call != "step"]
    assert others == ["wake weights", "reload_weights", "reset_prefix_cache", "wake kv_cache", "sleep"]
    assert process_settings() == before
    assert seen == {("set after the engine started", random.getstate())}
    single = sampler.generate([request([5] * length, seed=length) for length in (1, 2, 3)], PARAMS)
    assert [each.tokens.tolist() for each in outputs] == [each.tokens.tolist() for (each,) in single]


def test_turns_join_and_leave_the_batch_of_an_engine_that_wakes_once(config_folder):
    on_gpu(wakes_once, config_folder)


def shares_groups(folder):
    rank, failing, trainer = dist.get_rank(), [], IdleTrainer()
    install_engine(observe=fail_at(failing if rank == 1 else []))
    sampler, _ = start(folder, trainer, sleep_level=1, offload_model=True)
    sampler.sync()

    async def episodes(engine):
        with pytest.raises(LimitReached):
            await engine.generate(turn([5] * 12))
        turns = [turn([10 + group], 1 + group, 4 * rank + group, group) for group in range(4)]
        return await all_at_once(*turns)(engine)

    assert [len(each.tokens) for each in play(sampler, episodes)] == [1, 2, 3, 4]
    assert sorted(Engine032.latest.llm_engine.prompts) == [[10 + rank]] * 2 + [[12 + rank]] * 2
    failing.append("step")
    with pytest.raises(RunError, match="Sampling from vLLM failed.*no room for step"):
        play(sampler, episodes)
    assert trainer.calls[-1] == "restore" and not Engine032.latest.llm_engine.steps_left


def test_a_group_stays_on_one_engine_and_a_failure_reaches_all_ranks(config_folder):
    run_ranks(2, shares_groups, config_folder, cuda=True)
