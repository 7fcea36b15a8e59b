"""GRPO and PPO in plain transformers and float64, one completion at a time, with none of the product's code."""

import math
import statistics
from dataclasses import dataclass, field

import numpy as np
import torch
import transformers

from tests.trainers.online import rewards


def load(folder, scalar=False):
    if scalar:
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).double()
    return transformers.AutoModelForCausalLM.from_pretrained(folder).double()


@dataclass
class Answer:
    prompt: list
    tokens: list
    sampled: torch.Tensor
    truncated: bool
    reward: float | None
    own: list
    stale: bool
    fixed: dict = field(default_factory=dict)

    def read_by(self, model):
        """The model's output at the position before each of the policy's own tokens."""
        return model(torch.tensor([self.prompt + self.tokens]))[0][0, len(self.prompt) - 1 : -1][self.own]

    def logprobs_and_entropy(self, model, temperature):
        logs = (self.read_by(model) / temperature).log_softmax(-1)
        return logs[range(len(self.own)), [self.tokens[at] for at in self.own]], -(logs.exp() * logs).sum(-1)

    def values(self, critic):
        return critic.score(self.read_by(critic.model))[:, 0]


def answers_of(config, group, step):
    def reward(tokens):
        scores = [getattr(rewards, name)([tokens])[0] for name in config.reward_funcs]
        terms = [weight * each for weight, each in zip(config.reward_weights, scores, strict=True) if each is not None]
        return sum(terms) if terms else None

    def answer(episode):
        tokens, own = episode.tokens.tolist(), np.flatnonzero(episode.policy_mask).tolist()
        sampled, stale = torch.tensor(episode.logprobs[own]).double(), episode.weight_version < step
        return Answer(group.prompt.prompt.tolist(), tokens, sampled, episode.truncated, reward(tokens), own, stale)

    return list(map(answer, group.episodes))


def correction_weights(old, sampled, mode, cap):
    rho = np.exp(np.clip(old - sampled, -20, 20))
    overall = math.exp(np.log(rho).mean()) if len(rho) else 1.0
    return {
        None: np.ones_like(rho),
        "token_truncate": np.minimum(rho, cap),
        "token_mask": np.where(rho <= cap, rho, 0),
        "sequence_truncate": np.full_like(rho, min(overall, cap)),
        "sequence_mask": rho if overall <= cap else 0 * rho,
    }[mode]


def diagnostics(pairs, mode, cap):
    """The rollout_correction/ keys for each sequence's (trainer's, sampler's) log-probs."""
    pairs = [(p[finite], q[finite]) for p, q in pairs if (finite := np.isfinite(p) & np.isfinite(q)).any()]
    if not pairs:
        return {}
    d = np.concatenate([p - q for p, q in pairs])
    rho = np.exp(d.clip(-20, 20))
    trainer, sampler = np.array([[p.mean(), q.mean()] for p, q in pairs]).T
    gap = sampler - trainer
    values = {
        "training_ppl": np.exp(-trainer).mean(),
        "training_log_ppl": -trainer.mean(),
        "rollout_ppl": np.exp(-sampler).mean(),
        "rollout_log_ppl": -sampler.mean(),
        "kl": -d.mean(),
        "k3_kl": (rho - np.log(rho) - 1).clip(-10, 10).mean(),
        "log_ppl_diff": gap.mean(),
        "log_ppl_abs_diff": abs(gap).mean(),
        "log_ppl_diff_max": gap.max(),
        "log_ppl_diff_min": gap.min(),
        "ppl_ratio": np.exp(gap).mean(),
        "chi2_token": (rho**2).mean() - 1,
        "chi2_seq": np.exp(2 * (-gap).clip(-20, 20)).mean() - 1,
    }
    if mode:
        weights = np.concatenate([correction_weights(p, q, mode, cap) for p, q in pairs])
        bounded = weights.clip(1 / cap, cap)
        judged = rho if mode.startswith("token") else np.exp([(p - q).clip(-20, 20).mean() for p, q in pairs])
        values["is_weight_mean"] = weights.mean()
        values["ess"] = 1 / ((bounded / (bounded.mean() + 1e-8)) ** 2).mean()
        values["clipped_frac"] = (judged > cap).mean()
    return {f"rollout_correction/{key}": float(value) for key, value in values.items()}


class Oracle:
    """Repeats a run with plain SGD. Subclasses give `prepare` for a rollout and `losses` for a step."""

    def __init__(self, config):
        self.config = config
        self.policy, self.reference = load(config.model), load(config.ref_model or config.model)
        self.models = {"": (self.policy, config.lr)}

    def train(self, rollouts, passes):
        """The log lines, the last of them the evaluation's if there is one, and each step's gradients."""
        config, lines, gradients = self.config, [], []
        for groups in rollouts[:-1] if config.val_dataset else rollouts:
            answers, size = self._start(groups, len(gradients)), config.global_batch_size
            for start in list(range(0, len(answers), size)) * passes:
                if len(lines) < config.train_iters:
                    loss, line = self._measure(answers[start : start + size])
                    lines.append(line)
                    gradients.append(self._update(loss, step=len(gradients)))
        if config.val_dataset:
            lines.append(self._measure(self._start(rollouts[-1], len(gradients)))[1])
        return lines, gradients

    def answers_of(self, group, step):
        """None stands for an episode that was dropped."""
        return answers_of(self.config, group, step)

    def kept(self, answer):
        return not (self.config.overlong_filter and answer.truncated)

    def weights(self, answer):
        mode, cap = self.config.rollout_importance_sampling_mode, self.config.rollout_importance_sampling_threshold
        if answer.stale and not mode:
            return (answer.fixed["old"] - answer.sampled).exp()
        return torch.tensor(correction_weights(answer.fixed["old"].numpy(), answer.sampled.numpy(), mode, cap))

    def clipped(self, ratio, advantage):
        low, high = 1 - self.config.epsilon, 1 + self.config.epsilon_high
        return torch.maximum(-ratio * advantage, -ratio.clamp(low, high) * advantage)

    @torch.no_grad()
    def _start(self, groups, step):
        places = [self.answers_of(group, step) for group in groups]
        groups = [present for group in places if (present := list(filter(None, group)))]
        answers = [answer for group in groups for answer in group]
        for answer in answers:
            for name, model in (("old", self.policy), ("reference", self.reference)):
                answer.fixed[name] = answer.logprobs_and_entropy(model, self.config.temperature)[0]
        self.prepare(groups, answers)
        return [answer for group in places for answer in group]

    def _measure(self, answers):
        config, mode = self.config, self.config.rollout_importance_sampling_mode
        answers = list(filter(None, answers))
        loss, line = self.losses(answers)
        line["reward"] = statistics.mean(each.reward for each in answers if each.reward is not None)
        if mode or config.log_rollout_offpolicy_metrics:
            pairs = [(each.fixed["old"].numpy(), each.sampled.numpy()) for each in answers]
            line |= diagnostics(pairs, mode, config.rollout_importance_sampling_threshold)
        return loss, line

    def _update(self, loss, step):
        loss.backward()
        gradients = {}
        for prefix, (model, lr) in self.models.items():
            for name, parameter in model.named_parameters():
                if prefix or step >= self.config.critic_warmup_steps:
                    gradients[prefix + name] = parameter.grad
                    parameter.data -= lr * parameter.grad
                parameter.grad = None
        if self.config.sync_ref_model and (step + 1) % self.config.ref_model_sync_steps == 0:
            alpha = self.config.ref_model_mixup_alpha
            for own, trained in zip(self.reference.parameters(), self.policy.parameters(), strict=True):
                own.data = (1 - alpha) * own.data + alpha * trained.data
        return gradients


class GRPO(Oracle):
    """The losses grpo, dr_grpo and dapo, with the options that TRL lacks."""

    def prepare(self, groups, answers):
        config = self.config

        def shaped(answer):
            kl = float((answer.fixed["old"] - answer.fixed["reference"]).sum())
            return answer.reward - config.beta * kl * config.kl_in_reward

        def centred(own):
            if config.advantage_estimator == "rloo" and len(own) > 1:
                return own - (own.sum() - own) / (len(own) - 1)
            return own - own.mean()

        totals = [np.array([shaped(answer) for answer in group]) for group in groups]
        advantages = list(map(centred, totals))
        measured = advantages if config.advantage_estimator == "reinforce_plus_plus" else totals
        if config.scale_rewards == "batch":
            measured = [np.concatenate(measured)] * len(measured)
        if config.scale_rewards != "none":
            stds = [each.std(ddof=1) if len(each) > 1 else 0.0 for each in measured]
            advantages = [own / (std + 1e-4) for own, std in zip(advantages, stds, strict=True)]
        for answer, advantage in zip(answers, np.concatenate(advantages), strict=True):
            answer.fixed["advantage"] = advantage

    def policy_loss(self, logprobs, ratio, answer):
        return self.clipped(ratio, answer.fixed["advantage"])

    def losses(self, answers):
        config, token_losses = self.config, []
        for answer in filter(self.kept, answers):
            logprobs = answer.logprobs_and_entropy(self.policy, config.temperature)[0]
            ratio = (logprobs - answer.fixed["old"]).exp()
            if config.importance_sampling_level == "sequence_token":
                ratio = ratio.log().mean().exp().detach() * logprobs.exp() / logprobs.exp().detach()
            k = answer.fixed["reference"] - logprobs
            penalty = 0 if config.kl_in_reward else config.beta * (k.exp() - k - 1).clamp(max=10)
            token_losses.append((self.policy_loss(logprobs, ratio, answer) + penalty) * self.weights(answer))
        if config.loss_type == ["dr_grpo"]:
            loss = torch.cat(token_losses).sum() / (len(answers) * self.longest())
        elif config.loss_type != ["grpo"]:
            loss = torch.cat(token_losses).mean()
        else:
            loss = sum(each.mean() for each in token_losses if len(each)) / len(answers)
        return loss, {"loss": loss.item()}

    def longest(self):
        return self.config.max_completion_length


class PPO(Oracle):
    """`advantages` collects those of every rollout, for each completion."""

    def __init__(self, config):
        super().__init__(config)
        self.critic, self.advantages = load(config.critic_model or config.model, scalar=True), []
        if not config.critic_model:
            self.critic.score.weight.data.zero_()
        self.models["critic."] = self.critic, config.critic_lr

    def kept(self, answer):
        return super().kept(answer) and answer.reward is not None

    def prepare(self, groups, answers):
        config = self.config
        for answer in answers:
            values = answer.values(self.critic)
            earned = -config.kl_coef * (answer.fixed["old"] - answer.fixed["reference"])
            earned[-1:] += answer.reward or 0.0
            errors = earned + config.gamma * torch.cat([values[1:], torch.zeros(1)]) - values
            decay = (config.gamma * config.lam) ** torch.arange(len(errors)).double()
            advantage = errors.new_tensor([errors[t:] @ decay[: len(errors) - t] for t in range(len(errors))])
            answer.fixed |= {"value": values, "advantage": advantage, "return": advantage + values}
        if config.whiten_advantages:
            counted = torch.cat([answer.fixed["advantage"] for answer in filter(self.kept, answers)])
            for answer in answers:
                answer.fixed["advantage"] = (answer.fixed["advantage"] - counted.mean()) / (counted.var() + 1e-8).sqrt()
        self.advantages += [answer.fixed["advantage"] for answer in answers]

    def losses(self, answers):
        config, answers = self.config, list(filter(self.kept, answers))
        old, reference, advantage, earlier, returns = (
            torch.cat([each.fixed[name] for each in answers])
            for name in ("old", "reference", "advantage", "value", "return")
        )
        scored = [each.logprobs_and_entropy(self.policy, config.temperature) for each in answers]
        logprobs, entropy = map(torch.cat, zip(*scored, strict=True))
        values = torch.cat([each.values(self.critic) for each in answers])
        weights = torch.cat([self.weights(each) for each in answers])
        policy = (self.clipped((logprobs - old).exp(), advantage) * weights - config.entropy_coef * entropy).mean()
        held = earlier + (values - earlier).clamp(-config.cliprange_value, config.cliprange_value)
        free_error, held_error = (values - returns) ** 2, (held - returns) ** 2
        critic = config.vf_coef * 0.5 * torch.maximum(free_error, held_error).mean()
        k = reference - logprobs
        line = {
            "loss": policy,
            "value_loss": critic,
            "entropy/entropy_mean": entropy.mean(),
            "kl": (k.exp() - k - 1).clamp(max=10).mean(),
            "policy/approx_kl": ((logprobs - old).exp() - (logprobs - old) - 1).clamp(max=10).mean(),
            "critic/clip_fraction": (held_error > free_error + 1e-12).double().mean(),
            "critic/values_mean": values.mean(),
            "critic/returns_mean": returns.mean(),
            "critic/explained_variance": 1 - (returns - values).var() / returns.var(),
        }
        return policy + critic, {key: value.item() for key, value in line.items()}
