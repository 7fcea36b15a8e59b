"""`--early_stop_interval`: whether a run has stopped gaining."""

from swift_megatron.config import TrainConfig
from swift_megatron.training.best_checkpoint import watched_key
from swift_megatron.training.loop_state import LoopState


def lack_of_gain(config: TrainConfig, state: LoopState) -> str | None:
    """Why the run should end. It follows from the state alone, so a checkpoint of a stopped run gives it again."""
    interval, count = config.early_stop_interval, state.evaluations_without_gain
    if not interval or count < interval or state.best_metric != watched_key(config):
        return None
    since = "" if state.best_evaluated_step is None else f" since step {state.best_evaluated_step}"
    return f"{state.best_metric} has not improved in {count} evaluation(s){since} (--early_stop_interval {interval})"
