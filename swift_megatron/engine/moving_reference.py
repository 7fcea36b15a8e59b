"""`--sync_ref_model`: the reference follows the policy, as in TR-DPO (Gorbatovski et al., 2024)."""

import torch
from torch import nn

from swift_megatron.engine.learner import Learner
from swift_megatron.models.model import ShardedModel


class MovingReference:
    """Both models have one layout, so each rank mixes its own parameters and nothing is exchanged.

    Attributes:
        shards: The reference's shards that a mix changes: all but buffers and the weights that it shares.
        moved: Whether they differ from the reference's files, so that a checkpoint must keep them.
    """

    def __init__(self, model: ShardedModel, policy: Learner) -> None:
        self.model, self._policy, self.moved = model, policy, False
        theirs = {(each.name, each.offset): each.parameter for each in policy.model.shards + policy.model.lora_shards}
        self.shards = [
            each
            for each in model.shards + model.lora_shards
            if isinstance(each.parameter, nn.Parameter) and each.parameter is not theirs[each.name, each.offset]
        ]
        # A fused parameter has several shards, and must be mixed once.
        self._targets = {each.parameter: theirs[each.name, each.offset] for each in self.shards}

    @torch.no_grad()
    def mix(self, alpha: float) -> None:
        """Collective. Each weight becomes `alpha` times the policy's plus `1 - alpha` times its own."""
        self._policy.sync_params()
        for own, target in self._targets.items():
            # Unlike a product and a sum, this rounds once, and leaves equal weights equal.
            own.lerp_(target, alpha)
        tower, theirs = self.model.tower, self._policy.model.tower
        # A cache that both have holds what only their common weights computed.
        if tower and theirs and tower.cache and tower.cache is not theirs.cache:
            tower.cache.clear()
        self.moved = True
