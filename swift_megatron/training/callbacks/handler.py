"""Calls the callbacks as transformers' `Trainer` does, and has all ranks agree on what they ask."""

import contextlib
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState

from swift_megatron.errors import CheckpointError
from swift_megatron.parallel.collectives import gather_objects
from swift_megatron.tasks.steps import prompts_per_rollout
from swift_megatron.trainers.base import BaseMegatronTrainer
from swift_megatron.training.best_checkpoint import BestCheckpoint
from swift_megatron.training.callbacks.arguments import CallbackArguments, keywords
from swift_megatron.training.callbacks.checks import describe, overridden_events
from swift_megatron.training.callbacks.events import Events
from swift_megatron.training.callbacks.stateful import StatefulCallbacks

STATE_FORMAT = 1
_SAVED_FIELDS = ("log_history", "num_input_tokens_seen", "total_flos")


@dataclass
class _Outcome:
    """Of one event on one rank. `changed` names the callback that changed each flag of the control."""

    changed: dict[str, str] = field(default_factory=dict)
    failure: str | None = None


class CallbackEvents(Events):
    def __init__(self, callbacks: Sequence[TrainerCallback], host: dist.ProcessGroup) -> None:
        super().__init__()
        self._callbacks, self._host = list(callbacks), host
        own = {event for callback in callbacks for event in overridden_events(callback)}
        self.heard = frozenset().union(*gather_objects(own, host))
        self._stateful = StatefulCallbacks(callbacks)
        self._outcome, self._in_epoch = _Outcome(), False

    def train_begin(self, trainer: BaseMegatronTrainer, best: BestCheckpoint, saved: dict[str, Any] | None) -> None:
        self._trainer, self._best, config = trainer, best, trainer.config
        self._args, self._keywords = CallbackArguments(trainer, best), keywords(trainer)
        self._start, self._first_step, self._logged_step = time.monotonic(), trainer.step, trainer.step
        self._loss_sum, self._loss_steps = 0.0, 0
        self._state = TrainerState(
            max_steps=trainer.total_steps,
            logging_steps=config.logging_steps,
            eval_steps=config.eval_steps,
            save_steps=config.save_steps,
            train_batch_size=config.micro_batch_size,
            num_train_epochs=config.num_train_epochs or self._epochs_of_all_steps(),
            is_local_process_zero=vars(self._args)["local_process_index"] == 0,
            is_world_process_zero=trainer.topology.is_main,
        )
        self._state.epoch = self._epoch()
        self._fire("on_init_end")
        if saved:
            self._restore(saved)
        self._fire("on_train_begin")

    def step_begin(self) -> None:
        if not self._in_epoch:
            self._in_epoch = True
            self._fire("on_epoch_begin")
        self._fire("on_step_begin")

    def step_end(self) -> None:
        self._state.epoch = self._epoch()
        self._state.num_input_tokens_seen += self._trainer.totals.tokens
        self._fire("on_step_end")

    def logged(self, values: Mapping[str, float]) -> None:
        evaluated = {key: value for key, value in values.items() if key.startswith("eval_")}
        if "learning_rate" in values:
            steps, self._logged_step = self._trainer.step - self._logged_step, self._trainer.step
            self._loss_sum += steps * values.get("loss", 0.0)
            self._loss_steps += steps
            self._state.total_flos += steps * values.get("flops_per_second", 0.0) * values.get("step_time", 0.0)
            self._log({key: value for key, value in values.items() if key not in evaluated})
        if evaluated:
            self._log(evaluated)
            self._fire("on_evaluate", metrics=evaluated | {"epoch": self._state.epoch})

    def saved(self) -> None:
        self._fire("on_save")

    def epoch_end(self) -> None:
        self._in_epoch = False
        self._fire("on_epoch_end")

    def train_end(self) -> None:
        seconds, steps = time.monotonic() - self._start, self._trainer.step - self._first_step
        totals = {"total_flos": self._state.total_flos, "train_loss": self._loss_sum / max(self._loss_steps, 1)}
        self._log({"train_runtime": seconds, "train_steps_per_second": steps / seconds, **totals})
        self._fire("on_train_end")

    def state_dict(self) -> dict[str, Any]:
        own = {}
        for name, callback in self._stateful.by_name.items():
            with self._blaming(callback, "state"):
                own[name] = self._stateful.export(callback)
        self._agree()
        # The lowest rank that has a callback speaks for it, so that any layout can resume.
        states = {name: state for each in reversed(gather_objects(own, self._host)) for name, state in each.items()}
        fields = {name: getattr(self._state, name) for name in _SAVED_FIELDS}
        return {"format": STATE_FORMAT, **fields, "logged_step": self._logged_step, "stateful_callbacks": states}

    def _restore(self, saved: Mapping[str, Any]) -> None:
        if saved["format"] > STATE_FORMAT:
            raise CheckpointError("A newer release saved the state of this run's callbacks. Upgrade to resume it.")
        for name in _SAVED_FIELDS:
            setattr(self._state, name, saved[name])
        self._logged_step = saved["logged_step"]
        for name, callback in self._stateful.by_name.items():
            if name in saved["stateful_callbacks"]:
                with self._blaming(callback, "from_state"):
                    self._stateful.restore(callback, saved["stateful_callbacks"][name])
        self._agree()

    def _log(self, logs: Mapping[str, float]) -> None:
        logs = {**logs, "epoch": self._state.epoch}
        self._state.log_history.append({**logs, "step": self._trainer.step})
        self._fire("on_log", logs=logs)

    def _fire(self, event: str, **more: Any) -> None:
        if event not in self.heard:
            return
        state, best, before = self._state, self._best, asdict(self.due)
        state.global_step = self._trainer.step
        state.best_metric, state.best_global_step = best.evaluated_value, best.evaluated_step
        state.best_model_checkpoint = best.folder and str(best.folder)
        control = TrainerControl(**before)
        for callback in list(self._callbacks):
            with self._blaming(callback, event):
                result = getattr(callback, event)(self._args, state, control, **self._keywords, **more)
                control = self._checked(control if result is None else result)
                changed = [flag for flag, value in before.items() if bool(getattr(control, flag)) != value]
                self._outcome.changed = {
                    flag: self._outcome.changed.get(flag, type(callback).__name__) for flag in changed
                }
            if callback not in self._callbacks:
                # What it asked for before it failed does not count.
                control = TrainerControl(
                    **{flag: was != (flag in self._outcome.changed) for flag, was in before.items()}
                )
        self._agree()

    def _checked(self, control: Any) -> TrainerControl:
        if not isinstance(control, TrainerControl):
            raise TypeError(f"it returned {type(control).__name__}. Return `control` or nothing")
        if control.should_epoch_stop:
            raise ValueError("should_epoch_stop is not supported, since no row is skipped. Set should_training_stop")
        if control.should_evaluate and self._trainer.setup.data.val is None:
            raise ValueError("should_evaluate needs validation rows. Give eval_dataset or split_dataset_ratio")
        return control

    @contextlib.contextmanager
    def _blaming(self, callback: Any, event: str) -> Iterator[None]:
        """A callback that has failed is called no more. The others see the step to its end."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._callbacks = [other for other in self._callbacks if other is not callback]
            rank = f" on rank {dist.get_rank()}" if self._host.size() > 1 else ""
            failure = f"The callback {type(callback).__name__} failed in {event}{rank} with {describe(error)}"
            self._outcome.failure, self.error = self._outcome.failure or failure, self.error or error

    def _agree(self) -> None:
        """A flag changes if any rank changed it. Only then does more than one number travel."""
        outcome, self._outcome = self._outcome, _Outcome()
        news = torch.tensor(int(outcome != _Outcome()), device="cpu")
        if self._host.size() > 1:
            dist.all_reduce(news, dist.ReduceOp.MAX, self._host)
        outcomes = gather_objects(outcome, self._host) if news else []
        for flag, name in {flag: name for each in reversed(outcomes) for flag, name in each.changed.items()}.items():
            setattr(self.due, flag, not getattr(self.due, flag))
            if flag == "should_training_stop" and self.due.should_training_stop:
                self.stopped_by = name
        self.failure = self.failure or next((each.failure for each in outcomes if each.failure), None)

    def _epoch(self) -> float:
        """Passes over the data so far. A streamed dataset counts as one epoch, as in transformers."""
        trainer, config = self._trainer, self._trainer.config
        if not trainer.stream.pack_groups_per_epoch:
            return trainer.step / trainer.total_steps
        unspent = 0.0
        if config.task_spec.online:
            unspent = (
                prompts_per_rollout(config) * (-trainer.step % config.steps_per_rollout) / config.steps_per_rollout
            )
        return (trainer.stream.position - unspent) / trainer.stream.pack_groups_per_epoch

    def _epochs_of_all_steps(self) -> int:
        trainer, config = self._trainer, self._trainer.config
        if not trainer.stream.pack_groups_per_epoch:
            return 1
        online = config.task_spec.online
        per_step = prompts_per_rollout(config) / config.steps_per_rollout if online else config.global_batch_size
        return math.ceil(trainer.total_steps * per_step / trainer.stream.pack_groups_per_epoch)
