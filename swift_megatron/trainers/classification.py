"""`--task_type seq_cls`: a reward model's head with a row for each label, read at a text's last token."""

from dataclasses import replace

import numpy as np

from swift_megatron.algorithms.classification import classification_loss, classification_metric
from swift_megatron.engine.batching.step_batch import StepBatch
from swift_megatron.engine.pipeline import LossOutput
from swift_megatron.engine.scoring import Forward, scored_at_end
from swift_megatron.tasks.setup import Setup
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.trainers.dataset_metrics import LossTerm
from swift_megatron.types import TARGET, Completion, Sample
from swift_megatron.utils.metrics import mean

_END = scored_at_end(Completion(np.zeros(0, np.int32), np.zeros(0, np.float32)))


def _scored_behind_prompt(sample: Sample) -> Sample:
    return replace(sample, completions=(_END,))


class MegatronClassificationTrainer(BaseMegatronTrainer):
    """The mean over the step's rows of the loss that `--problem_type` names."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        labels = setup.source.labels
        assert labels and labels.problem_type
        self.num_labels, self.problem_type = len(labels.names), labels.problem_type

    def next_step_batch(self) -> StepBatch:
        return super().next_step_batch().map_samples(_scored_behind_prompt)

    def evaluation_batch(self) -> StepBatch:
        return super().evaluation_batch().map_samples(_scored_behind_prompt)

    def loss_func(self, policy: Forward) -> LossOutput:
        pack, logits = policy.batch, policy.label_logits()
        # Filler has no rows, and so no shape of its own.
        shape = logits.shape[:1] if self.problem_type == "single_label_classification" else logits.shape
        targets = pack.tensor([sample.columns[TARGET] for sample in pack.samples]).view(shape)
        losses = classification_loss(logits, targets, self.problem_type)
        key, values = classification_metric(logits.detach(), targets, self.problem_type)
        return self.step_loss(pack, losses.sum() / self.totals.samples, {key: mean(values)})

    def loss_terms(self, shares: dict[str, float]) -> list[LossTerm] | None:
        return [LossTerm("loss", shares["loss"], self.totals.samples)]

    def summary(self) -> dict[str, str]:
        return {"Head": f"{self.num_labels} label(s), {self.problem_type}"}
