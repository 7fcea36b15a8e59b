"""Plays an episode with `--tools` and `--environment_factory`."""

import contextlib

from transformers.utils import get_json_schema

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.limits import LimitReached
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Session
from swift_megatron.plugins.loader import find_in_plugins


class ToolPlayer(Player):
    def __init__(self, config: TrainConfig, dialogues: Dialogues) -> None:
        functions = [find_in_plugins("--tools", name) for name in config.tools]
        self._functions = {function.__name__: function for function in functions}
        self._schemas = [get_json_schema(function) for function in functions]

    async def play(self, session: Session) -> Outcome:
        messages = session.prompt_messages()
        prompt_length = len(messages)
        with contextlib.suppress(LimitReached):
            while True:
                reply = (await session.generate(messages, self._schemas)).reply
                messages.append(reply.message)
                if not (calls := reply.message.get("tool_calls")):
                    break
                for call in calls:
                    name, arguments = call["function"]["name"], call["function"]["arguments"]
                    session.tool_calls += 1
                    try:
                        result = await session.call(self._functions[name], **arguments)
                    except Exception as error:
                        session.tool_failures += 1
                        result = {"error": str(error)}
                    messages.append({"role": "tool", "name": name, "content": session.observation(str(result))})
        return Outcome(messages, prompt_length)
