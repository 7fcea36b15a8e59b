"""Flags for episodes of several turns, in GRPO, PPO and GKD."""

from typing import Literal

from swift_megatron.config.fields import Earlier, FlagGroup, derived
from swift_megatron.config.groups.online import online
from swift_megatron.config.tasks import ONLINE


def _in_trl_style(c: Earlier) -> bool:
    return bool(c["tools"] or c["environment_factory"])


class EpisodeFlags(FlagGroup):
    title = "Multi-turn episodes"

    tools: list[str] = online([], "Functions from --external_plugins that the model may call, as in TRL.")
    environment_factory: str | None = online(None, "An environment class from --external_plugins, as in TRL.")
    gym_env: str | None = online(None, "An entry of ms-swift's `envs`, for rows whose env_config names none.")
    use_gym_env: bool = derived(
        lambda c: bool(c["gym_env"]),
        "on with --gym_env",
        "Add the environment's total reward as gym_reward.",
        tasks=ONLINE,
    )
    multi_turn_scheduler: str | None = derived(
        lambda c: "gym_scheduler" if c["use_gym_env"] else None,
        "gym_scheduler with --use_gym_env",
        "An entry of ms-swift's `multi_turns`.",
        tasks=ONLINE,
    )
    agent: str | None = online(None, "A function (row, base_url, api_key) that talks to the model as to OpenAI's API.")
    max_tool_calling_iterations: int | None = online(
        None, "Most rounds of tool calls; TRL's way to give --max_turns.", ge=0
    )
    max_turns: int | None = derived(
        lambda c: None if (rounds := c["max_tool_calling_iterations"]) is None else rounds + 1,
        "no limit",
        "Most turns that the model takes in an episode.",
        tasks=ONLINE,
        ge=1,
    )
    completion_length_limit_scope: Literal["per_round", "total"] = derived(
        lambda c: "total" if _in_trl_style(c) else "per_round",
        "total with --tools or --environment_factory, else per_round",
        "Whether --max_completion_length limits each turn, or all turns and observations together.",
        tasks=ONLINE,
    )
    tool_timeout: float | None = online(300.0, "Seconds that one call of a tool or an environment may take.", gt=0)
    episode_timeout: float | None = online(None, "Seconds after which an episode is dropped.", gt=0)
    max_observation_length: int = online(20_000, "Characters of an observation that are kept.", ge=1)
    allowed_local_media_path: str | None = online(
        None, "A folder whose image files tools, environments and agents may name; without it they can name none."
    )
    max_failed_episodes: float = online(
        0.5, "The run saves and stops if more than this share of a rollout's episodes fail.", ge=0, lt=1
    )
    max_concurrent_episodes: int | None = online(None, "Most episodes that each replica plays at once.", ge=1)

    @property
    def plays_episodes(self) -> bool:
        return bool(self.tools or self.environment_factory or self.multi_turn_scheduler or self.agent)
