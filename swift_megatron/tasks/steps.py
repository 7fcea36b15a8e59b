"""How many optimizer steps a run takes. Plain arithmetic, which `megatron check` shares with the trainers."""

from swift_megatron.config import TrainConfig


def prompts_per_rollout(config: TrainConfig) -> int:
    return config.generation_batch_size // config.num_generations


def evaluation_limit(config: TrainConfig) -> int | None:
    """The validation rows that `--eval_iters` allows. An online task's batch sizes count completions."""
    if config.eval_iters < 0:
        return None
    answers = config.answers_in_eval_loss if config.task_spec.online else 1
    return -(-config.eval_iters * config.global_batch_size // answers)


def count_steps(config: TrainConfig, pack_groups_per_epoch: int | None) -> int:
    """A last batch, or rollout, counts even if the data does not fill it."""
    if config.train_iters:
        return config.train_iters
    assert pack_groups_per_epoch is not None and config.num_train_epochs is not None
    pack_groups = pack_groups_per_epoch * config.num_train_epochs
    if config.task_spec.online:
        return -(-pack_groups // prompts_per_rollout(config)) * config.steps_per_rollout
    return -(-pack_groups // config.global_batch_size)
