"""Rewards that a random model passes about one time in four, and a user's trainer."""

from swift.rollout.gym_env import Env, envs

from swift_megatron import MegatronDPOTrainer, register_trainer


def quarter(completion_ids, **_):
    return [[1.0, 0.0, 0.5, 0.999][sum(ids) % 4] for ids in completion_ids]


def patchy(completion_ids, prompts, **_):
    """It scores no completion of some prompts, and only some of the others'."""
    values = quarter(completion_ids)
    skipped = [len(prompt[-1]["content"]) % 3 == 0 for prompt in prompts]
    return [None if skip or value == 0.5 else value for skip, value in zip(skipped, values, strict=True)]


def gold_length(solution, **_):
    return [None if gold is None else len(gold) for gold in solution]


def silent(completions, **_):
    return [None] * len(completions)


def broken(completions, **_):
    raise KeyError("no grader here")


class Quarter(Env):
    async def reset(self, request):
        return request.messages[-1]["content"], {}, "Guess."

    async def step(self, messages):
        score = sum(messages[-1]["content"].encode()) % 4
        return f"{score}", float(score == 0), score == 0, {}

    async def close(self):
        pass


class Quiet(MegatronDPOTrainer):
    def custom_log(self, values):
        return {key: value for key, value in values.items() if "logps" not in key}


envs["quarter"] = Quarter
register_trainer("quiet", Quiet)
