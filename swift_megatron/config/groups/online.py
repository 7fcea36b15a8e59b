"""Flags for the tasks that sample their own completions: GRPO, PPO and GKD."""

from functools import partial
from typing import Any, Literal

from swift_megatron.config.fields import Earlier, FlagGroup, also_in_generation, derived, flag
from swift_megatron.config.tasks import ONLINE, REWARDED, task_spec

online = partial(flag, tasks=ONLINE)
rewarded = partial(flag, tasks=REWARDED)
grpo = partial(flag, tasks=("grpo",))
ppo = partial(flag, tasks=("ppo",))


def sampling(*args: Any, **limits: Any) -> Any:
    return also_in_generation(online(*args, **limits))


def reward(*args: Any, **limits: Any) -> Any:
    return also_in_generation(rewarded(*args, **limits))


class SamplingFlags(FlagGroup):
    title = "Sampling"

    num_generations: int = derived(
        lambda c: 1 if {"critic", "teacher"} & {*task_spec(c["task"]).roles} else 8,
        "8; 1 for ppo and gkd",
        "Completions for each prompt.",
        tasks=ONLINE,
        ge=1,
    )
    steps_per_generation: int = online(1, "Optimizer steps that one rollout is split into.", ge=1)
    generation_batch_size: int = derived(
        lambda c: c["global_batch_size"] * c["steps_per_generation"],
        "--global_batch_size x --steps_per_generation",
        "Completions in one rollout; another way to give --steps_per_generation.",
        tasks=ONLINE,
        ge=1,
    )
    max_completion_length: int = sampling(512, "Most tokens in a completion.", ge=1)
    temperature: float = sampling(0.9, "Divides the logits, in sampling and in training.", ge=0)
    top_p: float = sampling(1.0, "Sample from the likeliest tokens that hold this much probability.", gt=0, le=1)
    top_k: int = sampling(-1, "Sample from this many tokens; -1 or 0 means all.", ge=-1)
    repetition_penalty: float = sampling(1.0, "Above 1, makes tokens already seen less likely.", gt=0)
    sampler_max_sequences: int = sampling(64, "Sequences that the built-in sampler decodes at once.", ge=1)
    log_completions: bool = online(False, "Write prompts, completions and rewards to completions.jsonl.")


def _evaluation_samples(c: Earlier) -> int:
    is_offline = c["predict_with_generate"] and not task_spec(c["task"]).online
    return 1 if is_offline or not c["eval_temperature"] else c["num_generations"]


class GenerationFlags(FlagGroup):
    title = "Evaluation by generation"

    predict_with_generate: bool = flag(
        False, "Sample from each validation prompt and score it with the rewards, as grpo and ppo always do."
    )
    eval_temperature: float = also_in_generation(
        derived(
            lambda c: c["temperature"],
            "--temperature",
            "The temperature at which an evaluation samples; 0 is greedy.",
            tasks=ONLINE,
            ge=0,
        )
    )
    num_generations_eval: int = also_in_generation(
        derived(
            _evaluation_samples,
            "--num_generations for grpo, ppo and gkd; 1 for the others, and when greedy",
            "Completions for each validation prompt: the k of eval_pass@k.",
            tasks=ONLINE,
            ge=1,
        )
    )


class AsyncFlags(FlagGroup):
    title = "Asynchronous rollouts"

    async_generate: bool = rewarded(False, "Sample and reward later rollouts while this one is trained.")
    max_staleness: int = rewarded(1, "How many rollouts the sampler works ahead of the trainer.", ge=0)
    in_flight_updates: bool = rewarded(
        False, "Replace the vLLM servers' weights in mid-episode and train on what ends first. Depends on timing."
    )


class RewardFlags(FlagGroup):
    title = "Rewards"

    reward_funcs: list[str] = reward(
        [], "accuracy, format, cosine, repetition, soft_overlong, or names from --external_plugins."
    )
    reward_model: list[str] = reward([], "Reward model folders or hub ids.")
    reward_weights: list[float] = also_in_generation(
        derived(
            lambda c: [1.0] * (len(c["reward_funcs"]) + len(c["reward_model"])),
            "1 each",
            "Weight of each reward function, then of each reward model, then optionally of an environment or agent.",
            tasks=REWARDED,
        )
    )
    reward_timeout: float | None = reward(
        None, "Seconds that one call of a reward function may take before the run saves and stops.", gt=0
    )
    cosine_min_len_value_correct: float = reward(1.0, "cosine: reward of a right answer of length 0.")
    cosine_max_len_value_correct: float = reward(0.5, "cosine: reward of a right answer of --cosine_max_len.")
    cosine_min_len_value_wrong: float = reward(-0.5, "cosine: reward of a wrong answer of length 0.")
    cosine_max_len_value_wrong: float = reward(0.0, "cosine: reward of a wrong answer of --cosine_max_len.")
    cosine_max_len: int = also_in_generation(
        derived(
            lambda c: c["max_completion_length"],
            "--max_completion_length",
            "cosine: length at which the curve ends.",
            tasks=REWARDED,
            ge=1,
        )
    )
    repetition_n_grams: int = reward(3, "repetition: words in an n-gram.", ge=1)
    repetition_max_penalty: float = reward(-1.0, "repetition: reward of a completion that only repeats.", le=0)
    soft_max_length: int = also_in_generation(
        derived(
            lambda c: c["max_completion_length"],
            "--max_completion_length",
            "soft_overlong: length at which the reward reaches -1.",
            tasks=REWARDED,
            ge=1,
        )
    )
    soft_cache_length: int | None = reward(None, "soft_overlong: tokens over which it falls from 0; required.", ge=1)


class PolicyFlags(FlagGroup):
    title = "Policy update"

    epsilon: float = rewarded(0.2, "The probability ratio is clipped below at 1 - epsilon.", ge=0)
    epsilon_high: float = derived(
        lambda c: c["epsilon"],
        "--epsilon",
        "The ratio is clipped above at 1 + this; for cispo, at this value itself.",
        tasks=REWARDED,
        ge=0,
    )
    entropy_coef: float = rewarded(0.0, "Weight of an entropy bonus.")
    log_entropy: bool = rewarded(False, "Log the policy's entropy.")
    log_kl: bool = rewarded(False, "Log the KL to the reference even when its weight is 0.")
    overlong_filter: bool = rewarded(False, "Leave completions that hit the length limit out of the loss.")
    rollout_importance_sampling_mode: (
        Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] | None
    ) = rewarded(None, "Reweight tokens for the gap between the sampler's and the trainer's probabilities.")
    rollout_importance_sampling_threshold: float = rewarded(2.0, "Weight at which that mode truncates or masks.", gt=0)
    log_rollout_offpolicy_metrics: bool = rewarded(False, "Log every measure of that gap under rollout_correction/.")
    off_policy_sequence_mask_delta: float | None = rewarded(
        None, "Mask completions of negative advantage whose mean log-prob fell by more than this.", ge=0
    )
    router_replay_mode: Literal["disabled", "R2", "R3"] = rewarded(
        "disabled", "Train each token with the experts that the old-policy pass (R2) or the sampler (R3) chose."
    )


class GrpoFlags(FlagGroup):
    title = "GRPO"

    num_iterations: int = grpo(1, "Passes over each rollout.", ge=1)
    advantage_estimator: Literal["grpo", "rloo", "reinforce_plus_plus"] = grpo("grpo", "How rewards become advantages.")
    scale_rewards: Literal["group", "batch", "none", "gdpo"] = grpo("group", "Whose deviation divides the advantages.")
    kl_in_reward: bool = grpo(False, "Subtract the KL from the reward instead of adding it to the loss.")
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = grpo(
        "token", "Take the probability ratio for each token, or for the whole completion (GSPO)."
    )
    delta: float | None = grpo(None, "Cap on the unclipped ratio.", gt=0)
    tau_pos: float = grpo(1.0, "sapo: sharpness of the gate for positive advantages.", gt=0)
    tau_neg: float = grpo(1.05, "sapo: sharpness of the gate for the others.", gt=0)
    real_tau: float = grpo(0.5, "real: divides each completion's mean log-ratio.", gt=0)
    fipo_decay_rate: float = grpo(32.0, "fipo: tokens after which a later log-ratio counts half.", gt=0)
    fipo_clip_range: float | None = grpo(0.2, "fipo: how far a token's weight may be from 1; 0 means any.", ge=0)
    fipo_clip_high_only: bool = grpo(True, "fipo: with that range, keep the weight from falling below 1.")
    fipo_safety_threshold: float | None = grpo(
        4.0, "fipo: a token of negative advantage with a ratio above this has a weight from 0.8 to 1.", gt=0
    )
    dynamic_sample: bool = grpo(False, "Replace groups whose rewards are all equal with fresh prompts.")
    max_resample_times: int = grpo(3, "Most rounds of such replacement.", ge=1)
    top_entropy_quantile: float = grpo(1.0, "Train only this share of tokens, those of highest entropy.", gt=0, le=1)


class PpoFlags(FlagGroup):
    title = "PPO"

    kl_coef: float = ppo(0.05, "Weight of the KL penalty in each token's reward.", ge=0)
    cliprange_value: float = ppo(0.2, "How far a value may move from its rollout estimate before clipping.", gt=0)
    vf_coef: float = ppo(0.1, "Weight of the value loss.", ge=0)
    gamma: float = ppo(1.0, "Discount for each token.", ge=0, le=1)
    lam: float = ppo(0.95, "The lambda of generalised advantage estimation.", ge=0, le=1)
    num_ppo_epochs: int = ppo(4, "Passes over each rollout.", ge=1)
    whiten_advantages: bool = ppo(True, "Standardise the advantages over the whole rollout.")
    critic_model: str | None = ppo(None, "Model or reward model that the critic starts from; unset means the policy.")
    critic_lr: float = derived(lambda c: c["lr"], "--lr", "Peak learning rate of the critic.", tasks=("ppo",), ge=0)
    critic_warmup_steps: int = ppo(0, "First steps in which only the critic learns.", ge=0)
