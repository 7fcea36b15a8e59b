"""What FP8 needs of a card, and which recipe each of a run's models gets."""

from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError

_OLDEST_CARDS = {
    "delayed": ((8, 9), "Ada"),
    "tensorwise": ((8, 9), "Ada"),
    "blockwise": ((9, 0), "Hopper"),
    "mxfp8": ((10, 0), "Blackwell"),
}
DELAYED_SCALES_WARNING = (
    "--fp8_recipe delayed starts the policy's scales at 1, moves them only in training passes and does not save them. "
    "So the first rollout, evaluation and step of a run, also a resumed one, are coarse. Prefer tensorwise."
)


def check_card(config: TrainConfig, capability: tuple[int, int]) -> None:
    oldest, generation = _OLDEST_CARDS[config.fp8_recipe]
    if config.fp8_format and capability < oldest:
        has_fp8 = capability >= _OLDEST_CARDS["tensorwise"][0]
        raise ConfigError(
            f"--fp8_recipe {config.fp8_recipe} needs a GPU of the {generation} generation or later (compute capability "
            f"{oldest[0]}.{oldest[1]}), and this one has {capability[0]}.{capability[1]}. "
            + ("Use --fp8_recipe tensorwise." if has_fp8 else "Leave out --fp8_format.")
        )


def fp8_options(config: TrainConfig, *, trainable: bool) -> dict[str, Any]:
    """Fields of Megatron's `TransformerConfig`."""
    if not config.fp8_format:
        return {}
    return {
        "fp8": config.fp8_format,
        # A frozen model never has a training pass, so delayed scales would stay at 1 for good.
        "fp8_recipe": "tensorwise" if config.fp8_recipe == "delayed" and not trainable else config.fp8_recipe,
        "fp8_amax_history_len": config.fp8_amax_history_len,
        "fp8_amax_compute_algo": config.fp8_amax_compute_algo,
    }
