"""R3 with the built-in sampler in bf16: what the sampler's MoE layers dispatched is what the trainer's do."""

import functools
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

from swift_megatron.rollout.engines.built_in import passes, runner
from tests.rollout.multi_turn import plugin
from tests.support.training import make_config
from tests.trainers.router_replay.watching import chosen_sets, watch, watch_dispatch

medium, slow = pytest.mark.medium, pytest.mark.slow
MISMATCH = "router_replay/mismatch"
# With many experts, near ties are common.
MODEL = {"num_experts": 32, "num_experts_per_tok": 4}
EPISODES = {"tools": ["add"], "completion_length_limit_scope": "per_round"}


def watch_sampler(folder, player, trainer):
    """Appends [step, layer, text, experts] to a file for each token that a CPU's sampler reads."""
    if player:
        plugin.play_with(player, trainer)
    topology, current, rounds = trainer.topology, [], {}
    path = Path(folder, f"{dist.get_rank()}.jsonl")
    plan, prefill, decode = runner.BatchRunner.passes, passes.PrefillPass.forward, passes.DecodePass.forward

    def planned(self, size):
        result = plan(self, size)
        rounds[self._decode] = [each.text().tolist() for each in self._round.running]
        return result

    def prefilled(self, *arguments):
        if readings := getattr(self.prefill, "readings", None):
            prompts = [(each.tokens, each.start) for each in readings]
        else:
            prompts = [(each.request.prompt, 0) for each in self.prefill.slots]
        return reading(
            [ids[: n + 1].tolist() for ids, at in prompts for n in range(at, len(ids))], prefill, self, *arguments
        )

    def reading(texts, forward, *arguments):
        current.append(texts)
        hidden = forward(*arguments)
        current.clear()
        return hidden

    def note(_, layer, chosen):
        if current:
            own = current[0][len(chosen) * topology.tp.rank() :]
            with path.open("a") as file:
                for text, experts in zip(own, chosen_sets(chosen), strict=False):
                    print(json.dumps([trainer.step, layer, text, experts]), file=file)

    runner.BatchRunner.passes, passes.PrefillPass.forward = planned, prefilled
    passes.DecodePass.forward = lambda self, *arguments: reading(rounds[self], decode, self, *arguments)
    watch_dispatch(trainer.policy.model.chunks, note)


@pytest.fixture
def configure(tiny_model, dataset):
    def build(task="grpo", family="qwen3_moe", **flags):
        defaults = {"router_replay_mode": "R3", "torch_dtype": "bfloat16", "train_iters": 2, "micro_batch_size": 4}
        defaults |= {"external_plugins": [plugin.__file__], "reward_funcs": ["id_sum"], "max_completion_length": 10}
        return make_config(task, tiny_model(family, **MODEL), dataset("grpo"), **defaults | flags)

    return build


def strays(config, folder, dp=1):
    """How many of the trainer's choices the sampler never made for that token, and the run."""
    folder.mkdir()
    player = plugin.Interview(failing=[2]) if config.tools else None
    run, sampled = watch(config, functools.partial(watch_sampler, folder, player), dp), defaultdict(set)
    for step, layer, text, experts in (json.loads(line) for path in folder.iterdir() for line in path.open()):
        sampled[step, layer, tuple(text)].add(tuple(experts))
    trained = run.passes["training"]
    assert len(trained) > 300 and trained.keys() <= sampled.keys()
    return sum(len(choices - sampled[key]) for key, choices in trained.items()), run


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, marks=slow, id="one-rank"),
        pytest.param({"ep": 2, "pp": 2, "recompute_granularity": "full"}, marks=slow, id="ep2-pp2"),
        pytest.param({"task": "ppo", "num_ppo_epochs": 1, "sampler_max_sequences": 3}, marks=slow, id="ppo-waiting"),
        pytest.param(EPISODES, marks=medium, id="episodes"),
        pytest.param(EPISODES | {"sampler_max_sequences": 1}, marks=slow, id="episodes-evicted"),
        pytest.param(EPISODES | {"tp": 2, "sp": True, "cp": 2}, marks=slow, id="episodes-tp2-cp2"),
        pytest.param(EPISODES | {"ep": 2, "pp": 2, "vpp": 2, "micro_batch_size": 1}, marks=slow, id="episodes-vpp2"),
        pytest.param(EPISODES | {"family": "qwen3_next"}, marks=slow, id="episodes-recurrent"),
    ],
)
def test_the_trainer_dispatches_every_token_as_the_sampler_did(flags, configure, tmp_path):
    count, run = strays(configure(**flags), tmp_path / "seen")

    assert count == 0
    assert max(line[MISMATCH] for line in run.trace.lines) > 0, "free routing would have differed"


@slow
def test_without_replay_it_does_not(configure, tmp_path):
    assert strays(configure(router_replay_mode="disabled", **EPISODES), tmp_path / "seen")[0] > 0


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{}, EPISODES | {"ep": 2, "pp": 2}, {"tp": 2, "sp": True}], ids=str)
def test_graphs_record_the_experts_of_each_step(flags, configure):
    """In fp32 the two sides agree, so indices from a wrong step, row or layer would show as a mismatch."""
    config = configure(torch_dtype="float32", max_completion_length=20, **flags)
    prepare = functools.partial(plugin.play_with, plugin.Interview()) if config.tools else None
    run = watch(config, prepare, cuda=True)

    assert [line[MISMATCH] for line in run.trace.lines] == pytest.approx([0, 0], abs=1e-3)
    assert all(indices.dtype == np.uint8 for *_, indices in run.episodes)
