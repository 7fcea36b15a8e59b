"""Queued rollouts are not trained under settings that would have scored them otherwise."""

from swift_megatron.config import TrainConfig
from swift_megatron.config.groups.online import RewardFlags
from swift_megatron.rollout.asynchronous.source import _DECIDING_FLAGS


def test_every_flag_that_changes_a_reward_has_the_queue_sampled_again():
    deciding = set(_DECIDING_FLAGS.split())

    assert deciding <= TrainConfig.model_fields.keys()
    # The weights are applied only when a rollout is trained.
    assert RewardFlags.model_fields.keys() - deciding == {"reward_weights", "reward_timeout"}
