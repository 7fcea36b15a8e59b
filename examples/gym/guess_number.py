"""A gym environment as ms-swift takes it: the model guesses a number and is told which way to go."""

import re
from typing import Any

from swift.rollout.gym_env import Env, envs


class GuessNumber(Env):
    async def reset(self, config: Any) -> tuple[str, dict, str]:
        return "I think of a number from 1 to 9. Which is it?", {}, "Reply with one digit."

    async def step(self, action: list[dict]) -> tuple[str, float, bool, dict]:
        digit = re.search(r"[1-9]", action[-1]["content"])
        if digit is None:
            return "Reply with one digit.", -0.2, False, {}
        guess, number = int(digit[0]), self.env_config["number"]
        if guess == number:
            return "", 1.0, True, {}
        return f"It is {'higher' if number > guess else 'lower'} than {guess}. Which is it?", -0.1, False, {}

    async def close(self) -> None:
        pass


envs["guess_number"] = GuessNumber
