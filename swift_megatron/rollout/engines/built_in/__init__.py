"""The default sampler: batched decoding on the trainer's own sharded weights."""

from swift_megatron.rollout.engines.built_in.sampler import BuiltInSampler

__all__ = ["BuiltInSampler"]
