import numpy as np
import pytest
from trl.chat_template_utils import qwen3_chat_template

from swift_megatron.types import Completion, Fork
from swift_megatron.verify.episodes import sampler_errors, turn_logprobs
from swift_megatron.verify.verdict import SAMPLER
from tests.support.episodes import MODEL
from tests.support.models import write_rows
from tests.support.training import REWARDS, make_config
from tests.verify.support import assert_agrees, run_verify

slow = pytest.mark.slow
PLUGIN = '''
import os

from swift.rollout.gym_env import Env, envs

def add(a: int) -> int:
    """Add one.

    Args:
        a: A number.
    """
    return a + 1

class Dice(Env):
    made = 0

    async def reset(self, config):
        Dice.made += 1
        if Dice.made == 3:
            raise ConnectionError("no dice")
        return "Throw.", {}, ""

    async def step(self, action):
        return os.urandom(3).hex(), os.urandom(1)[0] / 255, False, {}

    async def close(self):
        pass

envs["dice"] = Dice
'''
# As a cache would that kept something wrong from an earlier turn.
WRONG_CONTEXT = """
import dataclasses
from swift_megatron.envs.session import Session

sample = Session._sample
def stale(self, request):
    prompt = request.prompt.copy()
    if len(self.generations) == 1:
        prompt[-2:] = 7
    return sample(self, dataclasses.replace(request, prompt=prompt))
Session._sample = stale
"""
# The trainer reads an episode as one sequence; the oracle is left alone.
FORKS_IGNORED = """
import dataclasses
from swift_megatron.trainers.online import MegatronOnlineTrainer
from swift_megatron.verify.plain_engine import PlainPipeline

share = MegatronOnlineTrainer._own_share
def without_forks(self, groups, *rest):
    if not isinstance(self.pipeline, PlainPipeline):
        groups = [
            dataclasses.replace(group, episodes=[dataclasses.replace(each, forks=()) for each in group.episodes])
            for group in groups
        ]
    return share(self, groups, *rest)
MegatronOnlineTrainer._own_share = without_forks
"""


@pytest.fixture
def verified(tiny_model, tmp_path):
    def run(task="grpo", family="llama", fault="", dp=1, steps=1, **flags):
        (tmp_path / "plugin.py").write_text(PLUGIN + fault)
        rows = [{"prompt": [{"role": "user", "content": f"Sum {n}?"}]} for n in range(8)]
        flags = {"external_plugins": [REWARDS, str(tmp_path / "plugin.py")], "micro_batch_size": 4} | flags
        config = make_config(task, tiny_model(family, **MODEL), write_rows(tmp_path / "rows.jsonl", rows), **flags)
        return run_verify(config, dp, steps)

    return run


def against_sampler(verdict):
    return next(each for each in verdict.differences if each.against == SAMPLER)


@pytest.mark.medium
def test_a_model_that_calls_no_tool_is_still_compared_on_forked_episodes(verified):
    verdict = verified(tools=["add"], tp=2, temperature=0.7)
    assert_agrees(verdict)
    assert list(against_sampler(verdict).errors) == ["turn 1", "turn 2", "turn 3"]
    assert "8 episodes were compared, with 24 turns and 8 forks." in verdict.notes


@slow
@pytest.mark.parametrize(
    "flags",
    [
        {"task": "ppo", "pp": 2, "num_ppo_epochs": 1},
        {"cp": 2, "num_iterations": 2},
        {"family": "qwen2_moe", "dp": 2, "ep": 2, "moe_aux_loss_coeff": 0.1},
    ],
    ids=["ppo", "reused", "experts"],
)
def test_a_random_environment_that_drops_an_episode_agrees(verified, flags):
    verdict = verified(gym_env="dice", max_turns=3, steps=2, **flags)
    assert_agrees(verdict)
    assert any("no dice" in note for note in verdict.notes)


@pytest.mark.medium
def test_a_wrong_context_in_the_sampler_fails_and_names_the_turn(verified):
    verdict = verified(tools=["add"], fault=WRONG_CONTEXT)
    assert {each.against for each in verdict.differences if each.failures} == {SAMPLER}
    assert list(against_sampler(verdict).failures) == ["turn 2"]
    assert not verdict.passed and "The first turn that disagrees is turn 2" in verdict.conclusion()[1]


@slow
def test_a_trainer_that_ignores_forks_fails(verified):
    verdict = verified(tools=["add"], fault=FORKS_IGNORED)
    assert {each.against for each in verdict.differences if each.failures} == {SAMPLER, "transformers"}


@slow
def test_forked_sft_rows_agree(tiny_model, tmp_path):
    def row(n):
        turns = [("user", f"{n}?"), ("assistant", f"<think>\n{'Hm. ' * n}\n</think>\n\nYes.")] * 3
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    (tmp_path / "qwen3.jinja").write_text(qwen3_chat_template)
    rows = write_rows(tmp_path / "rows.jsonl", list(map(row, range(1, 9))))
    flags = {"chat_template": str(tmp_path / "qwen3.jinja"), "split_answers": True, "cp": 2, "micro_batch_size": 2}
    assert_agrees(run_verify(make_config("sft", tiny_model(**MODEL), rows, **flags)))


def test_turns_end_at_observations_and_at_forks():
    weights, score = np.array([1, 1, 0, 1, 1, 1], np.float32), np.full(6, -2, np.float32)
    sampled = score + np.array([0, 0, 9, 0, 1, 1], np.float32)
    forked = Completion(np.arange(6), weights, {"sampled": sampled, "score": score}, forks=(Fork(4, 1),))
    dropped = Completion(np.arange(6), 0 * weights, forked.token_values)
    assert sampler_errors(map(turn_logprobs, [forked, dropped])) == {"turn 1": 0, "turn 2": 0, "turn 3": 0.5}


@pytest.mark.slow
def test_episodes_with_a_teacher_and_no_reward(verified, tiny_model):
    teacher = str(tiny_model("llama", 3, **MODEL))
    assert_agrees(verified(tools=["add"], teacher_model=teacher, reward_funcs=[], num_generations=1, beta=0.0))
