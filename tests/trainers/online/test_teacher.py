"""A teacher in GRPO, on the training ranks or behind servers, against float64."""

import functools
import json
from dataclasses import replace

import pytest
import torch

from swift_megatron.config.train_config import require_inputs
from swift_megatron.errors import ConfigError
from swift_megatron.types import Fork
from tests.support.models import make_rows, write_rows
from tests.support.training import assert_same_run, train
from tests.trainers.online import oracle
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, assert_resumes_exactly, cases, run
from tests.trainers.online.test_episodes import replay, rollout
from tests.verify.support import assert_agrees, run_verify

NO_REWARD = {"reward_funcs": [], "num_generations": 1, "beta": 0.0}


class Taught(oracle.GRPO):
    """`teacher_of(row)` is a folder. Both models' log-probs are compared at `temperature`."""

    def __init__(self, config, teacher_of, temperature):
        super().__init__(config)
        self.teacher_of, self.temperature, self.load = teacher_of, temperature, functools.cache(oracle.load)

    def answers_of(self, group, step):
        answers = super().answers_of(group, step)
        for answer, episode in zip(answers, group.episodes, strict=True):
            answer.fixed["teacher"], answer.reward = self.load(self.teacher_of(group.prompt)), answer.reward or 0.0
            if episode.forks:
                answer.read_by = functools.partial(read_forked, answer, *episode.forks)
        return answers

    def prepare(self, groups, answers):
        super().prepare(groups, answers)
        for each in answers:
            theirs, own = (
                each.logprobs_and_entropy(m, self.temperature)[0] for m in (each.fixed["teacher"], self.policy)
            )
            each.fixed["gap"] = theirs - own
            each.fixed["advantage"] = each.fixed["advantage"] + self.config.teacher_kl_coef * (theirs - own)

    def _measure(self, answers):
        loss, line = super()._measure(answers)
        gaps = torch.cat([each.fixed["gap"] for each in answers if self.kept(each)])
        line["teacher_kl"] = float((gaps.exp() - gaps - 1).mean())
        return loss, {key: value for key, value in line.items() if key != "reward" or self.config.reward_funcs}


def read_forked(answer, fork, model):
    first = answer.prompt + answer.tokens[: fork.start]
    second = first[: fork.kept] + answer.tokens[fork.start :]
    before, after = (model(torch.tensor([ids]))[0][0] for ids in (first, second))
    return torch.cat([before[len(answer.prompt) - 1 : -1], after[fork.kept - 1 : -1]])[answer.own]


LOCAL = {
    "with_rewards": (2, {"teacher_kl_coef": 0.3, "num_iterations": 2, "overlong_filter": True, "beta": 0.1}),
    "alone": (1, NO_REWARD | {"loss_type": ["dapo"]}),
    "sharded": (1, NO_REWARD | {"tp": 2, "sp": True, "pp": 2, "cp": 2, "steps_per_generation": 2}),
}


@pytest.mark.parametrize("case", cases(LOCAL, quick=["with_rewards"]))
@pytest.mark.medium
def test_a_local_teacher_adds_its_log_ratio_to_each_advantage(case, configure, dataset, teacher):
    dp, flags = LOCAL[case]
    config = configure(teacher_model=str(teacher), val_dataset=[str(dataset("grpo", 3, 1))], **PLAIN_SGD | flags)
    ours = run(config, dp)
    assert ("reward" in ours.trace.lines[0]) == bool(config.reward_funcs)
    formula = Taught(config, lambda _: teacher, config.temperature)
    assert_matches(ours.trace, *formula.train(ours.rollouts, config.num_iterations))


SERVED = {
    "tp2": (1, {"tp": 2, "num_iterations": 2, "temperature": 0.7}),
    "dp2_pp2": (2, NO_REWARD | {"pp": 2, "micro_batch_size": 2}),
}


@pytest.mark.parametrize("case", cases(SERVED, quick=["tp2"]))
@pytest.mark.medium
def test_each_row_is_taught_by_the_server_of_its_tag_at_temperature_1(
    case, configure, teacher, tiny_model, serve, tmp_path
):
    teachers = {"sums": teacher, "7": tiny_model("llama", seed=3, num_hidden_layers=2)}
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps({"prompt": f"{n}+1?", "topic": ["sums", 7][n % 2]}) + "\n" for n in range(24)))
    servers = json.dumps([{"url": serve(folder).url, "tags": [tag]} for tag, folder in teachers.items()])
    dp, flags = SERVED[case]
    config = configure(rows=rows, teacher_model_server=servers, teacher_tag_key="topic", **PLAIN_SGD | flags)
    ours = run(config, dp)
    formula = Taught(config, lambda row: teachers[str(row.columns["topic"])], 1.0)
    assert_matches(ours.trace, *formula.train(ours.rollouts, config.num_iterations))


@pytest.mark.parametrize("where", ["teacher_model", "teacher_model_server"])
@pytest.mark.slow
def test_episodes_with_observations_forks_and_older_weights(where, configure, teacher, serve):
    def forked(group):
        return replace(group, episodes=[replace(each, forks=(Fork(4, 3),)) for each in group.episodes])

    named = str(teacher) if where == "teacher_model" else serve(teacher).url
    config = configure(train_iters=2, temperature=1.0, cp=2, **{where: named}, **PLAIN_SGD)
    rollouts = [rollout(0, 0), list(map(forked, rollout(1, 1, stale=True)))]
    trace = train(config, prepare=functools.partial(replay, rollouts))
    assert_matches(trace, *Taught(config, lambda _: teacher, 1.0).train(rollouts, 1))


@pytest.mark.parametrize("where", ["teacher_model", "teacher_model_server"])
@pytest.mark.slow
def test_verify_agrees_with_a_teacher(where, configure, teacher, serve):
    named = str(teacher) if where == "teacher_model" else serve(teacher).url
    assert_agrees(run_verify(configure(tp=2, **{where: named}, **NO_REWARD)))


@pytest.mark.slow
def test_a_teachers_own_prompt_goes_with_router_replay(configure, tiny_model, serve, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"teacher_prompt": "a longer hint"} for row in make_rows("grpo")])
    model = tiny_model("qwen3_moe", num_hidden_layers=2)
    config = configure(
        model=model, rows=rows, router_replay_mode="R2", num_iterations=2, temperature=1.0, train_iters=2
    )
    local = run(config.replace(teacher_model=str(model))).trace
    # The teacher is the starting policy, so only the hint can set them apart.
    assert local.lines[0]["teacher_kl"] > 1e-3
    assert_same_run(run(config.replace(teacher_model_server=serve(model).url)).trace, local)


@pytest.mark.parametrize("flags", [{"num_iterations": 2}, NO_REWARD | {"async_generate": True}], ids=["sync", "async"])
@pytest.mark.slow
def test_a_taught_run_resumes_exactly(flags, configure, teacher, tmp_path):
    assert_resumes_exactly(configure(teacher_model=str(teacher), **flags), tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"loss_type": ["real"]}, "--loss_type real needs one advantage"),
        ({"off_policy_sequence_mask_delta": 0.0}, "mask_delta needs one advantage"),
        ({"num_generations": 1, "dynamic_sample": True}, "--dynamic_sample needs rewards"),
        ({"reward_funcs": [], "kl_in_reward": True}, "--kl_in_reward needs rewards"),
        ({"reward_funcs": [], "teacher_kl_coef": 0.0}, "--teacher_kl_coef 0 needs rewards"),
        ({"teacher_model_server": "http://127.0.0.1:1"}, "both name the teacher"),
    ],
)
def test_what_a_teacher_rules_out_is_refused(flags, message, configure):
    with pytest.raises(ConfigError, match=message):
        require_inputs(configure(teacher_model="tutor", **flags))
