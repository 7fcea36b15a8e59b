"""A learner and a pipeline in plain PyTorch, so that any trainer's own step can run on a `PlainModel`."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swift_megatron.engine.batching.step_batch import Batch
from swift_megatron.engine.learner import Update
from swift_megatron.engine.pipeline import Pipeline
from swift_megatron.engine.scoring import Forward
from swift_megatron.models.files.tensor_files import TensorFiles
from swift_megatron.verify.differences import norm
from swift_megatron.verify.plain_model import PlainForward, PlainModel


class PlainLearner:
    """It has no optimizer: `follow` gives it each step's weights."""

    loss_scale = 1.0

    def __init__(self, model: PlainModel, start: TensorFiles) -> None:
        """`start` has the trained tensors. Only those that no file holds, such as a new adapter's, come from it."""
        self.model, self.chunks, self._recorded = model, [model], set(start.shapes)
        for name in start.shapes.keys() - model.stored:
            model.assign(name, start.read(name))
        self.trained = list(start.shapes if model.source.adapter else filter(model.source.trains, model.places))
        for name in self.trained:
            model.leaf(name)[0].requires_grad_()

    def follow(self, weights: TensorFiles) -> None:
        for name in weights.shapes:
            self.model.assign(name, weights.read(name))

    def gradients(self) -> Iterator[tuple[str, Tensor]]:
        """Without those of parameters, such as a vision tower's, that neither side trains."""
        for name in self.trained:
            leaf, place = self.model.leaf(name)
            if leaf.grad is not None or name in self._recorded:
                yield name, place.of(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)

    def zero_grad(self) -> None:
        for name in self.trained:
            self.model.leaf(name)[0].grad = None

    def update(self, step: int) -> Update:
        return Update(math.hypot(*(norm(gradient) for _, gradient in self.gradients())), learning_rate=0.0)

    def sync_params(self) -> None:
        """One process always has all of them."""


class PlainPipeline(Pipeline):
    """A loop over the micro-batches in place of Megatron's schedule."""

    def compute_token_values(
        self,
        chunks: Sequence[nn.Module],
        step_batch: Batch,
        name: str,
        score: Callable[..., Tensor],
        joined: int = 1,
    ) -> Batch:
        """`joined` only saves time, so the oracle keeps to the planned micro-batches."""
        plain: Callable[..., Tensor] = PlainForward.values if score is Forward.values else score
        return super().compute_token_values(chunks, step_batch, name, plain)

    def _schedule(
        self,
        chunks: Sequence[nn.Module],
        batches: Sequence[Any],
        forward_step: Callable[..., Any],
        pipeline_tokens: Callable[[Any], int] | None,
    ) -> list[Any]:
        model, results, tokens = chunks[0], [], 0
        assert isinstance(model, PlainModel)
        for batch in batches:
            output, loss_func = forward_step(iter([batch]), model)
            loss, count, metrics = loss_func(output)
            if torch.is_grad_enabled():
                (loss + sum(model.router_losses)).backward()
                model.router_losses.clear()
            tokens += int(count)
            results.append(metrics)
        if torch.is_grad_enabled():
            # A trainer's loss is a sum over the step's tokens, as Megatron's schedule wants it.
            for leaf in (*model.parameters(), *model.factors.values()):
                if leaf.grad is not None:
                    leaf.grad /= tokens
        return results
