"""A new preference objective: DPO in which a longer chosen answer must win by a larger margin.

    loss = -log sigmoid(chosen reward - rejected reward - MARGIN_PER_TOKEN * (chosen length - rejected length))

The base class scores the pairs in any layout, runs the reference, averages over the step and logs.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from swift_megatron import MegatronDPOTrainer, Pairs, register_trainer

MARGIN_PER_TOKEN = 0.02


class LengthMarginTrainer(MegatronDPOTrainer):
    def pair_loss(self, pairs: Pairs, pack: object) -> Tensor:
        """One loss for each pair."""
        chosen, rejected = self.rewards(pairs)
        margin = MARGIN_PER_TOKEN * (pairs.chosen_length - pairs.rejected_length)
        return -logsigmoid(chosen - rejected - margin)


register_trainer("length_margin", LengthMarginTrainer)
