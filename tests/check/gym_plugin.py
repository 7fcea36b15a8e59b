from swift.rollout.gym_env import Env, envs

from tests.check.episode_plugin import note


class Endless(Env):
    async def reset(self, config):
        return "Guess.", {}, "Play."

    async def step(self, action):
        return "Again.", 0.25, False, {}

    async def close(self):
        note("closed")


envs["endless"] = Endless
