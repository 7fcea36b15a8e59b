"""The built-in schedulers and environment that give a wrong answer another try. They read the `solution` column."""

import bisect
import copy
import re
from typing import Any

from swift_megatron.envs.swift.episode import SchedulerEpisode
from swift_megatron.envs.swift.gym import Env
from swift_megatron.envs.swift.protocol import Messages, RequestConfig, RolloutInferRequest, RolloutOutput
from swift_megatron.envs.swift.schedulers import Choice, MultiTurnScheduler
from swift_megatron.rewards.built_in.functions import MathAccuracy

_TRY_AGAIN = "That answer is wrong. Check each step, then answer again."
_CONCLUSION = re.compile("<answer>|</think>")


class _HintScheduler(MultiTurnScheduler):
    """Gives one hint."""

    required_columns = ("solution",)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.acc_func = kwargs.get("acc_function") or MathAccuracy()

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        if current_turn > 1 or super().check_finished(infer_request, response_choice, current_turn):
            return True
        return self.acc_func([response_choice.message.content], [infer_request.data_dict["solution"]])[0] == 1


class MathTipsScheduler(_HintScheduler):
    """Cuts a wrong answer before its conclusion, and has the model go on from a doubt that is not trained."""

    tips_prompt = "But wait, I may have made a mistake."

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        ids, decode = list(response_choice.token_ids or ()), self.tokenizer.decode
        if conclusion := _CONCLUSION.search(decode(ids)):
            lengths = range(1, len(ids) + 1)
            del ids[bisect.bisect_right(lengths, conclusion.start(), key=lambda length: len(decode(ids[:length]))) :]
        elif not response_choice.message.content.endswith(decode(ids[-1:])):
            ids.pop()  # The end token.
        tip = self.tokenizer.encode(self.tips_prompt, add_special_tokens=False)
        mask = [1] * len(ids) + [0] * len(tip)
        return {"infer_request": infer_request, "response_token_ids": ids + tip, "response_loss_mask": mask}


class ThinkingModelTipsScheduler(_HintScheduler):
    """Answers a wrong answer with a user's hint. The second try sees the first without its reasoning."""

    tips_prompt = _TRY_AGAIN

    async def run(
        self, infer_request: RolloutInferRequest, request_config: RequestConfig, **kwargs: Any
    ) -> list[RolloutOutput]:
        call, outputs = SchedulerEpisode.current().call, list[RolloutOutput]()
        while True:
            response = await self.infer_engine.infer_async(infer_request, request_config, **kwargs)
            choice, turn = response.choices[0], len(outputs) + 1
            self.append_assistant_completion(infer_request, choice.message.content)
            messages = copy.deepcopy(infer_request.messages)
            outputs.append(RolloutOutput(response, messages, choice.token_ids, rollout_infos={"num_turns": turn}))
            if await call(self.check_finished, infer_request, choice, turn):
                return outputs
            infer_request = (await call(self.step, infer_request, choice, turn))["infer_request"]

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        last = infer_request.messages[-1]
        if "</think>" in last["content"]:
            last["content"] = last["content"].rpartition("</think>")[2].strip()
        infer_request.messages.append({"role": "user", "content": self.tips_prompt})
        return {"infer_request": infer_request}


class SimpleMathEnv(Env):
    """Asks the row's `problem`, or else its last user turn, until the answer is right."""

    required_columns = ("solution",)
    tips_prompt = _TRY_AGAIN
    system_prompt = "Reason inside <think> </think>, then give only the result inside <answer> </answer>."

    def __init__(self, env_config: dict[str, Any]) -> None:
        super().__init__(env_config)
        self.acc_func = MathAccuracy()

    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        self.solution = config.data_dict["solution"]
        asked = (each["content"] for each in reversed(config.messages) if each["role"] == "user")
        return config.data_dict.get("problem") or next(asked, ""), {}, self.system_prompt

    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        (value,) = await SchedulerEpisode.current().call(self.acc_func, [action[-1]["content"]], [self.solution])
        return self.tips_prompt, float(value == 1), value == 1, {}

    async def close(self) -> None:
        pass
