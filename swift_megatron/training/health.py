"""Tells a run that learns from one that only takes steps."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from swift_megatron.engine.learner import Update
from swift_megatron.parallel.collectives import gather_objects, reduce_metrics
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.loop_state import LoopState
from swift_megatron.utils.metrics import resolve
from swift_megatron.utils.run_names import checkpoints_in

_LOSSES = ("loss", "value_loss")
# No working model comes near it. Far above it a norm gives 0, and the loss is finite again.
_LARGEST_WEIGHT = 1e6


class Health:
    """All ranks come to the same verdicts. A step whose update was applied reads nothing from the device."""

    def __init__(self, trainer: BaseMegatronTrainer, state: LoopState, warn: Callable[[str], None]) -> None:
        self._trainer, self._state, self._warn = trainer, state, warn
        self._rollouts = getattr(trainer, "rollouts", None)
        self._scales: list[Tensor] = []
        self._diverged = False
        self._warned_of: set[str] = set()

    def before_step(self) -> None:
        self._scales = [scale.clone() for scale in self._loss_scales()]
        if self._rollouts:
            # An evaluation's rewards teach nothing.
            self._rollouts.take_rewards_with_values()

    def after_step(self, update: Update) -> None:
        state, step = self._state, self._trainer.step
        self._note_rewards()
        if update.grad_norm is not None:
            state.skipped_in_a_row, state.sound_step, self._diverged = 0, step - 1, False
            return
        state.skipped += 1
        window = resolve(reduce_metrics(self._trainer.metrics.state(), self._trainer.topology.host))
        # No loss scale mends a forward pass.
        self._diverged = not _losses_are_finite(window)
        halved = any(now < before for now, before in zip(self._loss_scales(), self._scales, strict=True))
        if halved and not self._diverged:
            self._warn(f"Step {step}: fp16 overflowed, so the update was skipped and the scale halved.")
            return
        state.skipped_in_a_row += 1
        self._warn(f"Step {step}: the gradient was not finite, so the update was skipped.")

    def divergence(self) -> str | None:
        count = self._state.skipped_in_a_row
        if count < self._trainer.config.max_nonfinite_steps:
            return None
        what = "The loss and the gradient were" if self._diverged else "The gradient was"
        return f"{what} not finite in {count} steps in a row, up to step {self._trainer.step}. {self._remedy()}"

    def lack_of_rewards(self, *, last: bool) -> str | None:
        count, step = self._state.unscored_in_a_row, self._trainer.step
        if count < self._trainer.config.max_nonfinite_steps and not (last and count == step):
            return None
        return (
            f"The reward {' and '.join(self._counted_rewards())} gave None or NaN for every completion in {count} "
            f"step(s) in a row, up to step {step}, so they taught nothing. Fix it or the columns that it reads; if "
            "such stretches are expected, raise --max_nonfinite_steps."
        )

    def broken_weights(self) -> str | None:
        """Collective."""
        largest = [torch.zeros((), device=self._trainer.topology.device)]
        for learner in self._trainer.learners.values():
            learner.sync_params()
            weights = (shard.local.detach() for shard in learner.model.trainable_shards)
            largest += [weight.abs().max().float() for weight in weights if weight.numel()]
        if all(gather_objects(float(torch.stack(largest).max()) <= _LARGEST_WEIGHT)):
            return None
        return (
            f"After step {self._trainer.step} some weights are not finite or exceed {_LARGEST_WEIGHT:,.0f}, so the run "
            f"has diverged and that step is not saved. {self._remedy()}"
        )

    def final_failure(self, last_line: Mapping[str, float]) -> str | None:
        """Why the run, which has taken its last step, is no success."""
        step = self._trainer.step
        evaluated = {key: value for key, value in last_line.items() if key.startswith("eval_")}
        if self._diverged or not _losses_are_finite(evaluated):
            return f"The loss is not finite at the run's last step, {step}. {self._remedy()}"
        if self._state.skipped == step:
            return f"The gradient was not finite in any of the {step} step(s), so nothing was learnt. {self._remedy()}"
        return self.lack_of_rewards(last=True)

    def _loss_scales(self) -> list[Tensor]:
        if self._trainer.setup.dtype != torch.float16:
            return []
        return [learner.loss_scale for learner in self._trainer.learners.values()]

    def _remedy(self) -> str:
        if self._state.skipped == self._trainer.step:
            wider = "use --torch_dtype bfloat16 or float32, and " * (self._trainer.setup.dtype == torch.float16)
            return f"No update was ever applied: {wider}check the model's weights and the loss."
        sound = [path for step, path in checkpoints_in(self._trainer.folder) if step <= self._state.sound_step]
        return "Lower --lr, or use --torch_dtype bfloat16 or float32." + "".join(
            f" The last good checkpoint is {path}; give it to --resume_from_checkpoint." for path in sound[:1]
        )

    def _counted_rewards(self) -> list[str]:
        assert self._rollouts is not None
        names, weights = self._rollouts.reward_names, self._rollouts.reward_weights(self._trainer.config)
        return [name for name, weight in zip(names, weights, strict=True) if weight] or names

    def _note_rewards(self) -> None:
        # With a teacher, a step learns without any reward.
        if not self._rollouts or not self._rollouts.reward_names or self._trainer.config.task_spec.distils:
            return
        state, scored = self._state, self._rollouts.take_rewards_with_values()
        if scored is None:
            # The step went on with the rollout of the one before.
            state.unscored_in_a_row += bool(state.unscored_in_a_row)
            return
        state.unscored_in_a_row = 0 if scored.intersection(self._counted_rewards()) else state.unscored_in_a_row + 1
        for name in self._rollouts.reward_names:
            if name not in scored and name not in self._warned_of:
                self._warned_of.add(name)
                self._warn(f"Step {self._trainer.step}: the reward {name} gave None or NaN for every completion.")


def _losses_are_finite(values: Mapping[str, float]) -> bool:
    return all(math.isfinite(value) for key, value in values.items() if key.removeprefix("eval_") in _LOSSES)
