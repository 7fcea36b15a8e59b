"""Chooses the player for a run's flags."""

import pkgutil

from swift_megatron.config import TrainConfig
from swift_megatron.data.chat.dialogue import Dialogues
from swift_megatron.envs.player import Player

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
    return pkgutil.resolve_name(name)(config, dialogues)
