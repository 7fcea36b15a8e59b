"""A GRPO subclass with a flag of its own: a completion is judged against a quantile of its group, not the mean.

megatron rlhf --rlhf_type quantile_baseline --baseline_quantile 0.4 --external_plugins <this file> ...
"""

import numpy as np

from swift_megatron import MegatronGRPOTrainer, register_flag, register_trainer


class QuantileBaselineTrainer(MegatronGRPOTrainer):
    def advantages(self, rewards: np.ndarray, penalties: np.ndarray) -> np.ndarray:
        """From [prompts, generations, rewards] to [prompts, generations]. A missing reward counts as 0."""
        totals = np.nan_to_num(rewards) @ self.config.reward_weights - penalties
        return totals - np.quantile(totals, self.config.baseline_quantile, axis=1, keepdims=True)


register_trainer("quantile_baseline", QuantileBaselineTrainer)
register_flag("baseline_quantile", 0.5, "Quantile of a group's rewards that is its baseline.")
