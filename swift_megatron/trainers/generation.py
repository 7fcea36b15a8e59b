"""`--predict_with_generate`, for the tasks whose evaluation would otherwise sample nothing from the policy."""

from collections.abc import Sequence

from swift_megatron.data.validation import ValidationRows
from swift_megatron.rollout.episodes import Group
from swift_megatron.rollout.evaluation import generation_values
from swift_megatron.rollout.source import RolloutSource, TrainerResources
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.dataset_metrics import of_dataset
from swift_megatron.types import Sample
from swift_megatron.utils.metrics import MetricState, MetricWindow, resolve


class GenerationEvaluator:
    """Samples from the validation prompts and scores the completions. Its methods are collective.

    An online trainer starts and closes its own `source`. For the others, this does.
    """

    def __init__(self, setup: Setup, source: RolloutSource, prompts: Sequence[Sample]) -> None:
        self.config, self.source, self._prompts = setup.config, source, prompts
        self._owns_source = not self.config.task_spec.online
        longest, completion = max(len(each.prompt) for each in prompts), self.config.max_completion_length
        cause = f"A validation prompt with --max_completion_length {completion} gives"
        setup.source.architecture.check_length(longest + completion, cause, sampled=True)

    def check(self) -> None:
        if self._owns_source:
            self.source.check()

    def load(self, trainer: TrainerResources) -> None:
        if self._owns_source:
            self.source.load(trainer)

    def close(self) -> None:
        if self._owns_source:
            self.source.close()

    def evaluate(self, step: int, validation: ValidationRows) -> tuple[MetricState, list[Group]]:
        """The metrics, which every rank has in full, and the groups behind them."""
        rows = set(validation.rows)
        if not (prompts := [each for each in self._prompts if each.row in rows]):
            return {}, []
        self.source.sync(step)
        groups = self.source.policy_groups(prompts)
        if not self.config.use_vllm:
            # Frees the built-in sampler's cache, which training has no use for.
            self.close()
        counted = MetricWindow()
        counted.add(self.source.take_metrics())
        values = resolve(counted.state()) | self._values(groups, validation.pooled)
        for name, own in validation.datasets.items():
            values |= of_dataset(name, self._values(groups, own))
        # The maximum of equal numbers is exact, whatever the number of ranks.
        return {key: ("max", value, 1.0) for key, value in values.items()}, groups

    def summary(self) -> str:
        config = self.config
        manner = f"at temperature {config.eval_temperature:g}" if config.eval_temperature else "greedy"
        sampler = f"vLLM ({config.vllm_mode})" if config.use_vllm else "the built-in sampler"
        return (
            f"{config.num_generations_eval} completion(s) a prompt, {manner}, by {sampler}\n"
            f"rewards: {', '.join(self.source.reward_names) or 'none, so the completions are only saved'}"
        )

    def _values(self, groups: Sequence[Group], rows: range) -> dict[str, float]:
        own = [group for group in groups if group.prompt.row in rows]
        return generation_values(own, self.source.reward_names, self.config.task_spec.eval_metrics or ("loss",))
