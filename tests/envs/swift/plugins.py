"""The schedulers, the environment and the reward that test_training.py trains with."""

from swift.rewards import ORM, orms
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns


class Calculates(MultiTurnScheduler):
    """Puts a result into the assistant's own message, then asks in a user's turn."""

    def step(self, request, choice, turn):
        if turn > 1:
            request.messages.append({"role": "user", "content": "Sure?"})
            return {"infer_request": request, "rollout_infos": {"asked": choice.message.content}}
        ids, result = choice.token_ids, self.tokenizer.encode(f"={len(choice.message.content)};")
        mask = [0] + [1] * (len(ids) - 1) + [0] * len(result)
        return {"infer_request": request, "response_token_ids": ids + result, "response_loss_mask": mask}


class Summarises(MultiTurnScheduler):
    """Keeps only the question and the length of the latest turn."""

    def step(self, request, choice, turn):
        said = choice.message.content
        request.messages[1:] = [{"role": "assistant", "content": str(len(said))}, {"role": "user", "content": "More."}]
        return {"infer_request": request, "rollout_infos": {"asked": said}}


class Vowels(Env):
    async def reset(self, request):
        self.left = self.env_config["steps"]
        return f"Say vowels, {self.left} times.", {}, "Play."

    async def step(self, messages):
        said, self.left = messages[-1]["content"], self.left - 1
        return f"{self.left} left.", said.count("a") + len(said) / 10, not self.left or said.startswith("z"), {}

    async def close(self):
        pass


class AskedLength(ORM):
    def __call__(self, completions, rollout_infos, **kwargs):
        return [len(infos["asked"]) + sum(map(ord, infos["asked"])) % 7 / 7 for infos in rollout_infos]


multi_turns.update(calculates=Calculates, summarises=Summarises)
orms["asked_length"] = AskedLength
envs["vowels"] = Vowels
