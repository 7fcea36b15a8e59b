"""TRL's own trainer takes the same completions and the same SGD steps."""

import pytest

from tests.support.trl_arguments import plain_sgd_on_cpu
from tests.trainers.online import rewards
from tests.trainers.online.runs import PLAIN_SGD, assert_matches, cases, run

TWO_REWARDS = {"reward_funcs": ["id_sum", "first_id_or_none"], "reward_weights": [1.0, 2.5]}
CASES = {
    "grpo with a KL term": {"loss_type": ["grpo"], "beta": 0.2, "temperature": 0.7},
    "dapo": {"loss_type": ["dapo"], "epsilon": 0.1, "epsilon_high": 0.28, "overlong_filter": True}
    | {"scale_rewards": "batch", **TWO_REWARDS},
    "bnpo with entropy": {"loss_type": ["bnpo"], "scale_rewards": "none", "lr": 0.15, "beta": 0.1}
    | {"entropy_coef": 0.3, "top_entropy_quantile": 0.6},
    "dr_grpo by sequence": {"loss_type": ["dr_grpo"], "importance_sampling_level": "sequence", "epsilon": 0.05}
    | {"off_policy_sequence_mask_delta": 0.3, "reward_funcs": ["first_id_or_none"]},
    # TRL's epsilons are 1e-4 here and ours 1e-8, which large rewards make negligible.
    "cispo with gdpo": {"loss_type": ["cispo"], "epsilon_high": 1.1, "scale_rewards": "gdpo", **TWO_REWARDS}
    | {"reward_weights": [100.0, 250.0], "lr": 0.01},
    "sapo": {"loss_type": ["sapo"], "tau_pos": 2.0, "tau_neg": 3.0, "overlong_filter": True},
    # The cap binds only where a negative advantage meets a ratio above it.
    "delta": {"loss_type": ["grpo"], "delta": 0.9},
    "a moving reference": {"loss_type": ["grpo"], "beta": 0.5, "train_iters": 6}
    | {"sync_ref_model": True, "ref_model_sync_steps": 2, "ref_model_mixup_alpha": 0.7},
    "on-policy": {"loss_type": ["grpo"], "num_iterations": 1, "train_iters": 3, "beta": 0.04},
}
SAME_NAMES = "num_generations num_iterations max_completion_length temperature beta epsilon epsilon_high delta "
SAME_NAMES += "importance_sampling_level reward_weights top_entropy_quantile entropy_coef "
SAME_NAMES += "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha"


def train_with_trl(config, rollouts, folder):
    import datasets
    import transformers
    import trl

    gradients, remaining = [], iter(rollouts)

    def replay(prompts, trainer):
        drawn = [(group.prompt.prompt, each) for group in next(remaining) for each in group.episodes]
        return {
            "prompt_ids": [prompt.tolist() for prompt, _ in drawn],
            "completion_ids": [each.tokens.tolist() for _, each in drawn],
            "logprobs": [each.logprobs.tolist() for _, each in drawn],
        }

    class Gradients(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append({name: parameter.grad.clone() for name, parameter in model.named_parameters()})

    gdpo = config.scale_rewards == "gdpo"
    arguments = trl.GRPOConfig(
        **{name: getattr(config, name) for name in SAME_NAMES.split()},
        loss_type=config.loss_type[0],
        scale_rewards="group" if gdpo else config.scale_rewards,
        multi_objective_aggregation="normalize_then_sum" if gdpo else "sum_then_normalize",
        mask_truncated_completions=config.overlong_filter,
        off_policy_mask_threshold=config.off_policy_sequence_mask_delta,
        sapo_temperature_pos=config.tau_pos,
        sapo_temperature_neg=config.tau_neg,
        use_bias_correction_kl=False,
        **plain_sgd_on_cpu(config, folder),
    )
    trainer = trl.GRPOTrainer(
        config.model,
        reward_funcs=[getattr(rewards, name) for name in config.reward_funcs],
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["replaced"] * 24}),
        rollout_func=replay,
        callbacks=[Gradients()],
    )
    trainer.train()
    return trainer.state.log_history[:-1], gradients


@pytest.mark.filterwarnings("ignore:.*rollout_func")
@pytest.mark.parametrize("case", cases(CASES, quick=["grpo with a KL term"]))
def test_loss_gradients_and_metrics_match_trl(case, configure, tmp_path):
    shared = {"num_iterations": 2, "train_iters": 4, "beta": 0.0, "micro_batch_size": 2}
    config = configure(**PLAIN_SGD | shared | CASES[case])
    ours = run(config)
    history, gradients = train_with_trl(config, ours.rollouts, tmp_path)

    keys = ["loss", "kl", "cispo_clip_ratio", "reward", "completions/mean_length", "completions/clipped_ratio"]
    keys += [f"rewards/{name}/{statistic}" for name in config.reward_funcs for statistic in ("mean", "std")]
    if config.importance_sampling_level == "token" and config.delta is None:
        keys += [f"clip_ratio/{name}" for name in ("low_mean", "high_mean", "region_mean", "low_min", "high_max")]
    assert_matches(ours.trace, [{key: line[key] for key in keys if key in line} for line in history], gradients)
    if config.num_iterations > 1 and case != "sapo":
        assert any(line.get("clip_ratio/region_mean") or line.get("cispo_clip_ratio") for line in ours.trace.lines)
