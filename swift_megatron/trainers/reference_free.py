"""Preference objectives that need no reference model."""

from torch import Tensor
from torch.nn.functional import logsigmoid

from swift_megatron.algorithms.preference import Pairs, log_odds_ratio, smoothed_logistic
from swift_megatron.engine.batching.micro_batch import MicroBatch
from swift_megatron.trainers.dpo import MegatronDPOTrainer


class MegatronCPOTrainer(MegatronDPOTrainer):
    """Contrastive preference optimisation (Xu et al., 2024)."""

    needs_reference = False

    def pair_loss(self, pairs: Pairs, pack: MicroBatch) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return smoothed_logistic(chosen - rejected, self.config.label_smoothing)

    def nll_weight(self) -> float:
        return self.config.cpo_alpha


class MegatronSimPOTrainer(MegatronCPOTrainer):
    """SimPO (Meng et al., 2024): the reward is the mean log-prob, and the chosen completion must win by a margin."""

    def rewards(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        beta = self.config.beta
        return beta * pairs.chosen / pairs.chosen_length, beta * pairs.rejected / pairs.rejected_length

    def pair_loss(self, pairs: Pairs, pack: MicroBatch) -> Tensor:
        chosen, rejected = self.rewards(pairs)
        return smoothed_logistic(chosen - rejected - self.config.simpo_gamma, self.config.label_smoothing)


class MegatronORPOTrainer(MegatronSimPOTrainer):
    """ORPO (Hong et al., 2024): the SFT loss plus a penalty on the rejected completion's odds."""

    def pair_loss(self, pairs: Pairs, pack: MicroBatch) -> Tensor:
        return -self.config.beta * logsigmoid(log_odds_ratio(pairs))

    def nll_weight(self) -> float:
        return 1.0
