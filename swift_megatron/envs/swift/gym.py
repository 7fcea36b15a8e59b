"""ms-swift's `Env`, and the schedulers that play one environment in each episode."""

import asyncio
import copy
import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swift_megatron.envs.swift.episode import SchedulerEpisode, SchedulerError, relay
from swift_megatron.envs.swift.protocol import Messages, RolloutInferRequest
from swift_megatron.envs.swift.registry import find_env
from swift_megatron.envs.swift.schedulers import Choice, MultiTurnScheduler
from swift_megatron.errors import ConfigError
from swift_megatron.utils.background import in_background

_FENCED = re.compile(r"```[^\n]*\n(.*)```", re.DOTALL)


class Env(ABC):
    """Built for each episode from its row's `env_config`."""

    def __init__(self, env_config: dict[str, Any]) -> None:
        self.env_config = env_config

    @abstractmethod
    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        """(observation, info, system message). They replace the row's prompt."""

    @abstractmethod
    async def step(self, action: Messages) -> tuple[str, float, bool, dict[str, Any]]:
        """(observation, reward, done, info), for the conversation that ends with the model's turn."""

    @abstractmethod
    async def close(self) -> None:
        """Called once, however the episode ends."""


@dataclass
class _Step:
    observation: Any
    reward: float
    done: bool


class GYMScheduler(MultiTurnScheduler):
    """Observations become user turns. Subclasses written for ms-swift use the four tables, so their names stay."""

    def __init__(self, infer_engine: Any = None, max_turns: int | None = None, **kwargs: Any) -> None:
        super().__init__(infer_engine, max_turns, **kwargs)
        self.gym_env_name = kwargs.get("gym_env")
        self._envs: dict[Any, Any] = {}
        self._total_rewards: dict[Any, float] = {}
        self._step_rewards: dict[Any, list[float]] = {}
        self._pending_obs: dict[Any, Any] = {}

    @relay
    async def on_trajectory_start(self, requests: list[RolloutInferRequest]) -> None:
        for request in requests:
            config = {**getattr(self, "env_config_defaults", {}), **(request.data_dict.get("env_config") or {})}
            env = self._envs[request.uuid] = await SchedulerEpisode.current().call(self._create_env, config)
            self._total_rewards[request.uuid], self._step_rewards[request.uuid] = 0.0, []
            observation, system = await self._reset_env(env, request, config)
            request.messages = [{"role": "system", "content": system}] if system else []
            request.messages.append({"role": "user", "content": observation})

    @relay
    async def on_turn_end(
        self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int
    ) -> dict[str, Any]:
        uuid = infer_request.uuid
        if uuid not in self._envs:
            return {"done": True, "rollout_infos": {}}
        step = await self._step_env(self._envs[uuid], infer_request, response_choice)
        self._total_rewards[uuid] += step.reward
        self._step_rewards[uuid].append(step.reward)
        self._pending_obs[uuid] = None if step.done else step.observation
        infos = {
            "total_reward": self._total_rewards[uuid],
            "step_rewards": list(self._step_rewards[uuid]),
            "gym_done": step.done,
        }
        return {"done": step.done, "rollout_infos": infos}

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        if (observation := self._pending_obs.pop(infer_request.uuid, None)) is not None:
            infer_request.messages.append({"role": "user", "content": observation})
        return {"infer_request": infer_request}

    def _create_env(self, env_config: dict[str, Any]) -> Any:
        return env_class(env_config, self.gym_env_name)(env_config)

    async def _close_and_remove(self, uuid: Any) -> None:
        for table in (self._total_rewards, self._step_rewards, self._pending_obs):
            table.pop(uuid, None)
        if close := getattr(self._envs.pop(uuid, None), "close", None):
            await (close() if inspect.iscoroutinefunction(close) else asyncio.wrap_future(in_background(close)))

    async def _reset_env(self, env: Any, request: RolloutInferRequest, config: dict[str, Any]) -> tuple[Any, Any]:
        result = await SchedulerEpisode.current().call(env.reset, request)
        observation, _, system = _unpacked(result, env, "reset", "observation", "info", "system_message")
        return _as_content(observation), system

    async def _step_env(self, env: Any, request: RolloutInferRequest, choice: Choice) -> _Step:
        result = await SchedulerEpisode.current().call(env.step, copy.deepcopy(request.messages))
        observation, reward, done, _ = _unpacked(result, env, "step", "observation", "reward", "done", "info")
        return _Step(None if observation is None else _as_content(observation), float(reward), bool(done))


class OpenEnvScheduler(GYMScheduler):
    """Plays on the OpenEnv server that `env_config` names with `base_url`, `reset_kwargs` and `system_message`."""

    def parse_action(self, text: str) -> dict[str, Any]:
        """The JSON object that the model wrote, fenced or not. Any other text becomes a `message`."""
        text = text.strip()
        if fenced := _FENCED.fullmatch(text):
            text = fenced[1].strip()
        try:
            action = json.loads(text)
        except (ValueError, RecursionError):
            action = text
        return action if isinstance(action, dict) else {"message": str(action)}

    def format_observation(self, observation: Any) -> str:
        return json.dumps(observation, ensure_ascii=False, default=str)

    def _create_env(self, env_config: dict[str, Any]) -> Any:
        # Here, so that other plugins do not wait for aiohttp.
        from swift_megatron.envs.swift.openenv_wrapper import OpenEnvWrapper

        return OpenEnvWrapper(env_config)

    async def _reset_env(self, env: Any, request: RolloutInferRequest, config: dict[str, Any]) -> tuple[str, Any]:
        call = SchedulerEpisode.current().call
        observation, _ = await call(env.reset)
        return await call(self.format_observation, observation), config.get("system_message")

    async def _step_env(self, env: Any, request: RolloutInferRequest, choice: Choice) -> _Step:
        call = SchedulerEpisode.current().call
        observation, reward, done, metadata = await call(
            env.step, await call(self.parse_action, choice.message.content)
        )
        if done:
            return _Step(None, reward, True)
        # A subclass's format knows only the environment's own observations.
        refused = (metadata or {}).get("invalid_action")
        return _Step(await call(_as_text if refused else self.format_observation, observation), reward, False)


def env_class(env_config: Mapping[str, Any], default: str | None) -> Any:
    if name := env_config.get("name"):
        return find_env(name, "env_config's name")
    if not default:
        raise ConfigError("No environment is named. Give --gym_env, or a `name` in the row's env_config.")
    return find_env(default, "--gym_env")


def _unpacked(result: Any, env: Any, method: str, *parts: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        raise SchedulerError(f"{type(env).__name__}.{method} must return ({', '.join(parts)})")
    return result


def _as_content(observation: Any) -> Any:
    """Images are read now, since an environment may draw its next frame into the same one."""
    images = SchedulerEpisode.current().session.dialogue.images
    text = images.text_of(observation)
    return _as_text(observation) if text is None else images.with_sources(text)


def _as_text(observation: Any) -> str:
    return observation if isinstance(observation, str) else json.dumps(observation, ensure_ascii=False, default=str)
