"""A plugin with a subclass of every kind of trainer, written with the documented hooks alone."""

import swift_megatron as sm

sm.register_flag("own_scale", 1.0, "Multiplies the loss.", tasks=["own_kto", "own_rm"])


class Squared(sm.MegatronSFTTrainer):
    def token_loss(self, logprobs):
        self.log_mean("own/probability", logprobs.exp())
        return logprobs.square()


class FromBase(sm.BaseMegatronTrainer):
    def loss_func(self, policy):
        losses = policy.logprobs().square() * policy.batch.weights
        return self.step_loss(policy.batch, losses.sum() / self.totals.scored_tokens)


class Doubled(sm.MegatronSFTTrainer):
    def loss_func(self, policy):
        loss, tokens, metrics = super().loss_func(policy)
        return 2 * loss, tokens, metrics


class FromRLHF(sm.MegatronRLHFTrainer):
    def prepare_step(self, step_batch):
        return self.with_reference(step_batch)

    def loss_func(self, policy):
        gaps = policy.logprobs() - policy.batch.token_values("reference")
        return self.step_loss(policy.batch, gaps.square().sum() / self.totals.scored_tokens)


class ScaledKTO(sm.MegatronKTOTrainer):
    def completion_loss(self, log_ratio, desirable, kl):
        return self.config.own_scale * super().completion_loss(log_ratio, desirable, kl)


class ScaledReward(sm.MegatronRewardTrainer):
    def score_loss(self, chosen, rejected, margins):
        return self.config.own_scale * super().score_loss(chosen, rejected, margins)


sm.register_trainer("own_sft", Squared)
sm.register_trainer("own_base", FromBase)
sm.register_trainer("own_doubled", Doubled)
sm.register_trainer("own_rlhf", FromRLHF)
sm.register_trainer("own_kto", ScaledKTO)
sm.register_trainer("own_rm", ScaledReward)
for _base in ("DPO", "ORPO", "SimPO", "CPO", "GRPO", "PPO", "GKD"):
    sm.register_trainer(f"own_{_base.lower()}", type(_base, (getattr(sm, f"Megatron{_base}Trainer"),), {}))
