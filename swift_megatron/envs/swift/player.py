"""Plays an episode with `--multi_turn_scheduler`, `--gym_env` and `--use_gym_env`."""

import copy
import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Any
from uuid import uuid4

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.data.formats.media import TAG
from swift_megatron.data.images.for_plugins import with_images_as_text
from swift_megatron.data.io.readers import place_of
from swift_megatron.data.tokenize.loss_scale import LossScale
from swift_megatron.envs.player import Outcome, Player
from swift_megatron.envs.session import Session
from swift_megatron.envs.swift import names  # noqa: F401 (it fills the tables)
from swift_megatron.envs.swift.episode import EpisodeOver, InferEngine, SchedulerEpisode, SchedulerError
from swift_megatron.envs.swift.gym import env_class
from swift_megatron.envs.swift.loop import play_turns
from swift_megatron.envs.swift.masks import train_last_message, train_on
from swift_megatron.envs.swift.protocol import RolloutOutput, records
from swift_megatron.envs.swift.registry import find_env, find_scheduler, is_library
from swift_megatron.errors import ConfigError
from swift_megatron.types import Sample, row_columns


class SchedulerPlayer(Player):
    """It goes by what a scheduler has, not by its class, whose base may be ours or an installed ms-swift's."""

    def __init__(self, config: TrainConfig, dialogues: Dialogues) -> None:
        self._config, self._tokenizer = config, dialogues.tokenizer
        self.reward_names = ["gym_reward"] if config.use_gym_env else []
        self._last_round = LossScale.parse(config.loss_scale).base == "last_round"
        scheduler = self._scheduler = _build(config, InferEngine(self._tokenizer))
        self._has_own_run = _has_own_run(scheduler)
        self._reads_envs = _inherits(scheduler, "GYMScheduler._create_env")
        if config.gym_env and self._reads_envs:
            find_env(config.gym_env, "--gym_env")
        self._is_gym = hasattr(type(scheduler), "_create_env")
        if self._is_gym:
            scheduler._create_env = _closed_with_episode(scheduler._create_env)

    def check_row(self, sample: Sample) -> None:
        try:
            self._check_columns(_data_dict(row_columns(sample)))
        except ConfigError as error:
            raise ConfigError(f"{place_of(sample)}: {error}") from None

    def _check_columns(self, columns: Mapping[str, Any]) -> None:
        reader = env_class(columns.get("env_config", {}), self._config.gym_env) if self._reads_envs else self._scheduler
        for column in getattr(reader, "required_columns", None) or ():
            if column not in columns:
                name = getattr(reader, "__name__", None) or type(reader).__name__
                raise ConfigError(f"{name} needs a `{column}` column. Add it, or rename one with --columns.")

    async def play(self, session: Session) -> Outcome:
        settings = self._request_config(session)
        episode = SchedulerEpisode(session, self._tokenizer, self._config, settings, last_round=self._last_round)
        messages = session.prompt_messages()
        images: list[Any] = []
        # Where the row's own text spells a tag, only parts can say where its images stand.
        if session.sample.images and TAG not in str(messages):
            messages, images = with_images_as_text(messages, session.sample.images)
        request = records().RolloutInferRequest(
            messages=messages,
            images=[each.source for each in images],
            tools=copy.deepcopy(list(session.dialogue.row_tools)) or None,
            data_dict=_data_dict(session.row),
            uuid=uuid4().hex,
        )
        if self._is_gym:
            episode.limit_prompt()
            if forget := getattr(self._scheduler, "_close_and_remove", None):
                session.on_close(functools.partial(forget, request.uuid))
        with episode.playing():
            if self._has_own_run:
                outputs = await self._run(episode, request, copy.deepcopy(settings))
            else:
                outputs = [await play_turns(self._scheduler, request, settings)]
        return self._outcome(episode, outputs)

    def _request_config(self, session: Session) -> Any:
        config = self._config
        return records().RequestConfig(
            max_tokens=config.max_completion_length,
            temperature=config.temperature if session.temperature is None else session.temperature,
            top_k=config.top_k,
            top_p=config.top_p,
            repetition_penalty=config.repetition_penalty,
            stop=list(config.stop_words),
            logprobs=True,
            return_details=True,
        )

    async def _run(self, episode: SchedulerEpisode, request: Any, settings: Any) -> list[Any]:
        uuid, result, interrupted = request.uuid, None, False

        async def run() -> None:
            nonlocal result, interrupted
            try:
                result = await self._scheduler.run(request, settings)
            except* EpisodeOver:
                interrupted = True

        await episode.session.call_untimed(run)
        if interrupted:
            if self._last_round:
                train_last_message(episode.turns)
            total = (getattr(self._scheduler, "_total_rewards", None) or {}).get(uuid)
            infos = {"num_turns": len(episode.turns)} | ({"total_reward": total} if self.reward_names else {})
            return [RolloutOutput(episode.turns[-1].response, episode.conversation, rollout_infos=infos)]
        outputs = result if isinstance(result, list) else [result]
        if not outputs or not all(hasattr(each, "response_token_ids") for each in outputs):
            raise SchedulerError(f"run must return a RolloutOutput or a list of them, not {type(result).__name__}")
        if not episode.turns:
            raise SchedulerError("run ended without calling self.infer_engine.infer_async")
        train_on(episode, outputs)
        return outputs

    def _outcome(self, episode: SchedulerEpisode, outputs: list[Any]) -> Outcome:
        """Several outputs are still one episode, with the last one's messages and one reward."""
        infos = {key: value for output in outputs for key, value in output.rollout_infos.items()}
        last = outputs[-1]
        messages = episode.readable(last.messages or episode.conversation)
        said = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        # ms-swift's rewards read the last message as the completion.
        messages = messages[: said[-1] + 1] if said else episode.conversation
        rewards = [_total_reward(infos)] if self.reward_names else []
        return Outcome(messages, min(episode.prompt_length, len(messages) - 1), rewards, infos)


def _build(config: TrainConfig, engine: InferEngine) -> Any:
    name = str(config.multi_turn_scheduler)
    cls, flag = find_scheduler(name), f"--multi_turn_scheduler {name}"
    offered = {"infer_engine": engine, "max_turns": config.max_turns, "tokenizer": engine.tokenizer}
    offered |= {"template": engine.template} | ({"gym_env": config.gym_env} if config.gym_env else {})
    try:
        parameters = inspect.signature(cls).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        scheduler = cls(**{key: value for key, value in offered.items() if takes_all or key in parameters})
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"{flag} could not be built: {type(error).__name__}: {error}. Its constructor is given the keywords "
            f"{', '.join(offered)}."
        ) from error
    kind, own_run = type(scheduler), _has_own_run(scheduler)
    if not own_run and not hasattr(kind, "check_finished"):
        raise ConfigError(f"{flag}: {kind.__name__} is not a scheduler. Derive it from MultiTurnScheduler.")
    if not own_run and (not hasattr(kind, "step") or _inherits(scheduler, "MultiTurnScheduler.step")):
        raise ConfigError(f"{flag}: {kind.__name__} defines neither step nor run. Define one of them.")
    if own_run and not inspect.iscoroutinefunction(inspect.unwrap(kind.run)):
        raise ConfigError(f"{flag}: {kind.__name__}.run must be defined with `async def`.")
    if hasattr(kind, "async_infer") and not is_library(kind.async_infer):
        raise ConfigError(
            f"{flag}: {kind.__name__} overrides async_infer, but episodes are played one by one here, never as a "
            "batch. Override run instead."
        )
    # A subclass's constructor need not pass them on.
    for key in ("infer_engine", "max_turns"):
        if vars(scheduler).get(key) is None:
            setattr(scheduler, key, offered[key])
    return scheduler


def _has_own_run(scheduler: Any) -> bool:
    return hasattr(type(scheduler), "run") and not _inherits(scheduler, "MultiTurnScheduler.run")


def _inherits(scheduler: Any, method: str) -> bool:
    """Whether it has the library's `Class.method` as it is."""
    function = getattr(type(scheduler), method.partition(".")[2], None)
    return is_library(function) and getattr(function, "__qualname__", None) == method


def _closed_with_episode(create: Callable[..., Any]) -> Callable[..., Any]:
    """Schedulers close an environment only when it is done, and lose one whose `reset` fails."""

    @functools.wraps(create)
    def create_env(*args: Any, **kwargs: Any) -> Any:
        env = create(*args, **kwargs)
        if close := getattr(env, "close", None):
            closed = False

            @functools.wraps(close)
            def close_once() -> Any:
                nonlocal closed
                again, closed = closed, True
                return None if again else close()

            async def await_close_once() -> None:
                if (closing := close_once()) is not None:
                    await closing

            env.close = await_close_once if inspect.iscoroutinefunction(close) else close_once
            SchedulerEpisode.current().session.on_close(close_once)
        return env

    return create_env


def _data_dict(row: Mapping[str, Any]) -> dict[str, Any]:
    columns = {name: value for name, value in row.items() if name not in ("messages", "prompt") and value is not None}
    own = _as_object(columns.pop("data_dict", {}), "data_dict")
    columns |= own
    if "env_config" in columns:
        config = _as_object(columns["env_config"], "env_config")
        # Parquet and Arrow give each row the keys of all rows, as nulls.
        columns["env_config"] = {key: value for key, value in config.items() if value is not None}
    return columns


def _as_object(value: Any, column: str) -> dict[str, Any]:
    """A CSV file holds it as text."""
    try:
        parsed = json.loads(value or "{}") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise ConfigError(f'`{column}` must be a JSON object, such as {{"seed": 1}}, not {repr(value)[:60]}.')
    return parsed


def _total_reward(infos: Mapping[str, Any]) -> float | None:
    if "total_reward" not in infos:
        raise SchedulerError("--use_gym_env needs total_reward in rollout_infos, and the scheduler gave none")
    return infos["total_reward"]
