"""Each rank reads its own inputs and takes its share of one plan, so all must have read the same."""

from collections.abc import Mapping

from swift_megatron.errors import ConfigError
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.tasks.setup import Setup


def require_same_inputs(setup: Setup) -> None:
    """Collective."""
    data = setup.data
    require_equal(
        {
            "training rows": data.fingerprint,
            "validation rows": data.val and data.val.fingerprint,
            "rewards": setup.config.reward_funcs,
        }
    )


def require_equal(own: Mapping[str, object]) -> None:
    """Collective."""
    first, *others = gather_objects(own)
    for rank, theirs in enumerate(others, 1):
        for what in (what for what in first if theirs.get(what) != first[what]):
            raise ConfigError(
                f"Rank {rank} has other {what} than rank 0. Give every rank the same, and all of them: the run shares "
                "out the work itself. If the script draws anything at random, give it a seed."
            )
