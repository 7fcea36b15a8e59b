"""Defaults that would make the same command train differently in ms-swift."""

from swift_megatron.config.train_config import TrainConfig
from swift_megatron.config.wording import as_typed

# ms-swift 4.6 ties these to --advantage_estimator.
_BY_ESTIMATOR: dict[str, dict[str, object]] = {
    "rloo": {"scale_rewards": "none", "kl_in_reward": True},
    "reinforce_plus_plus": {"scale_rewards": "batch", "kl_in_reward": True},
}


def differing_defaults(config: TrainConfig) -> list[str]:
    """A note, if the command leaves out a flag whose default differs and matters."""
    theirs = _BY_ESTIMATOR.get(config.advantage_estimator, {})
    names = [name for name in theirs if name not in config.model_fields_set and (config.beta or name != "kl_in_reward")]
    if not names:
        return []
    there = " ".join(f"--{name} {as_typed(theirs[name])}" for name in names)
    here = " ".join(f"--{name} {as_typed(getattr(config, name))}" for name in names)
    return [
        f"With --advantage_estimator {config.advantage_estimator}, ms-swift 4.6 defaults to {there}, and this run "
        f"has {here}. Add ms-swift's values to train as it does."
    ]
