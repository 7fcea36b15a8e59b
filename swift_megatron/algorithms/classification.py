"""Losses and metrics of a sequence classifier, as transformers defines them for each `problem_type`."""

from torch import Tensor
from torch.nn import functional

from swift_megatron.types import ProblemType


def classification_loss(logits: Tensor, targets: Tensor, problem_type: ProblemType) -> Tensor:
    """[rows] losses from [rows, labels] logits. `targets` is [rows] classes if single-label, else [rows, labels]."""
    if problem_type == "single_label_classification":
        return functional.cross_entropy(logits, targets.long(), reduction="none")
    if problem_type == "multi_label_classification":
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
    return (logits - targets).square().mean(1)


def classification_metric(logits: Tensor, targets: Tensor, problem_type: ProblemType) -> tuple[str, Tensor]:
    """A log key and its [rows] values. As in ms-swift, a multi-label row is right only if every label is."""
    if problem_type == "single_label_classification":
        return "acc", logits.argmax(1) == targets
    if problem_type == "multi_label_classification":
        return "acc", ((logits > 0) == (targets > 0.5)).all(1)
    return "mae", (logits - targets).abs().mean(1)
