"""Chooses the player for a run's flags."""

import pkgutil

from swift_megatron.config import TrainConfig
from swift_megatron.config.wording import as_typed
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.player import Player
from swift_megatron.errors import ConfigError

# By name, so that a run imports only the libraries of its own style.
_PLAYERS = {
    "agent": "swift_megatron.envs.agent.player:AgentPlayer",
    "multi_turn_scheduler": "swift_megatron.envs.swift.player:SchedulerPlayer",
    "environment_factory": "swift_megatron.envs.trl.player:ToolPlayer",
    "tools": "swift_megatron.envs.trl.player:ToolPlayer",
}


def create_player(config: TrainConfig, dialogues: Dialogues) -> Player:
    """Load the plugins first."""
    name = next(name for flag, name in _PLAYERS.items() if getattr(config, flag))
    player: Player = pkgutil.resolve_name(name)(config, dialogues)
    _check_rewards(config, list(player.reward_names))
    return player


def style_of(config: TrainConfig) -> str:
    """The flags that choose the player, as they are typed."""
    return " ".join(
        f"--{flag} {as_typed(value)}" for flag in (*_PLAYERS, "gym_env") if (value := getattr(config, flag))
    )


def _check_rewards(config: TrainConfig, own: list[str]) -> None:
    listed = len(config.reward_funcs) + len(config.reward_model)
    if not listed and not own and "teacher" not in config.roles:
        raise ConfigError(
            f"--rlhf_type {config.task} needs a reward, and {style_of(config)} gives none. "
            "Give --reward_funcs or --reward_model."
        )
    if len(config.reward_weights) not in (listed, listed + len(own)):
        also = f", then if you wish one for each of {', '.join(own)}" if own else ""
        raise ConfigError(
            f"--reward_weights has {len(config.reward_weights)} values for {listed + len(own)} rewards. "
            f"Give one for each of --reward_funcs, then one for each --reward_model{also}."
        )
