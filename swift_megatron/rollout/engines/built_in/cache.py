"""All that a rank stores of the texts that it has read."""

from collections.abc import Sequence

from swift_megatron.models.model import ShardedModel
from swift_megatron.rollout.engines.built_in.kv_cache import KVCache
from swift_megatron.rollout.engines.built_in.scheduler import Move
from swift_megatron.rollout.engines.built_in.state_cache import StateCache


class Cache:
    """For `slots` texts of up to `length` tokens: attention layers' keys and values, and recurrent layers' states."""

    def __init__(self, model: ShardedModel, slots: int, length: int) -> None:
        self.kv, self.states = KVCache(model, slots, length), StateCache(model, slots)
        self.nbytes = self.kv.nbytes + self.states.nbytes

    def copy_all(self, smaller: "Cache") -> None:
        self.kv.reach(smaller.kv.reached)
        self.kv.copy_all(smaller.kv, smaller.kv.reached)
        self.states.copy_all(smaller.states)

    def move(self, moves: Sequence[Move]) -> None:
        self.kv.move(moves)
        self.states.move(moves)
