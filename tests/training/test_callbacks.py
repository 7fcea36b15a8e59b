"""transformers' callbacks in the training loop, beside the same callbacks in its own Trainer."""

import json
import os
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
from transformers import EarlyStoppingCallback, ProgressCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from swift_megatron.errors import ConfigError, SwiftMegatronError
from swift_megatron.training.callbacks.checks import FIRED
from swift_megatron.training.callbacks.stateful import StatefulCallbacks
from swift_megatron.training.run import run_training
from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, names, resumable, state
from tests.support.ranks import run_ranks
from tests.support.training import make_config

medium = pytest.mark.medium


class Recorder(TrainerCallback):
    def __init__(self):
        self.events = []


def _recording(event):
    def record(self, args, state, control, logs=(), metrics=(), **_):
        kind = [key for key in ("loss", "eval_loss", "train_loss") if key in logs or key in metrics]
        if event == "on_save":
            kind = [(Path(args.output_dir) / f"checkpoint-{state.global_step}" / "config.json").exists()]
        self.events.append((event, state.global_step, round(state.epoch or 0, 6), *kind))
        self.state, self.args = state, args.to_dict()

    return record


for _event in FIRED:
    setattr(Recorder, _event, _recording(_event))


class Sets(TrainerCallback):
    """`Sets((event, step, flag, value), ...)`."""

    def __init__(self, *orders):
        for event in {order[0] for order in orders}:
            setattr(self, event, self._obeying([order[1:] for order in orders if order[0] == event]))

    @staticmethod
    def _obeying(orders):
        def obey(args, state, control, **_):
            for step, flag, value in orders:
                if step == state.global_step:
                    setattr(control, flag, value)

        return obey


class StepCounter(TrainerCallback, ExportableState):
    """It keeps one count in its arguments and one in its attributes."""

    def __init__(self, begun=0, limit=0):
        self.begun, self.limit, self.ended = begun, limit, 0

    def on_step_begin(self, args, state, control, **_):
        self.begun += 1

    def on_step_end(self, args, state, control, **_):
        self.ended += 1

    def state(self):
        return {"args": {"begun": self.begun, "limit": self.limit}, "attributes": {"ended": self.ended}}


class Preempts(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3:
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.fixture(scope="module")
def sft(tiny_model, dataset):
    """Six steps, three to an epoch, with validation rows."""
    model, rows, held_out = tiny_model("llama", **SMALL), dataset("sft", 24), [str(dataset("sft", 4, 1))]
    return lambda folder, **flags: resumable("sft", model, rows, folder, **{"val_dataset": held_out} | flags)


def attempt(config, callbacks):
    try:
        run_training(config, callbacks=callbacks)
    except SwiftMegatronError as error:
        return error
    return None


def steps_with(folder, key):
    return [line["step"] for line in log(folder) if key in line]


ORDERS = {
    "steps": ({"save_steps": 3, "eval_steps": 2, "eval_on_start": True}, []),
    "epoch": ({"save_strategy": "epoch", "eval_steps": 6}, []),
    "asked": (
        {"save_steps": 4, "eval_steps": 6},
        [
            ("on_step_begin", 0, "should_save", True),
            ("on_log", 2, "should_evaluate", True),
            ("on_epoch_end", 3, "should_evaluate", True),
            ("on_step_end", 4, "should_save", False),
        ],
    ),
    "stopped": ({"save_steps": 2, "eval_steps": 2}, [("on_evaluate", 4, "should_training_stop", True)]),
}


def both_trainers(configs):
    from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

    results = []
    for config, (flags, orders) in zip(configs, ORDERS.values(), strict=True):
        ours, theirs = Recorder(), Recorder()
        run_training(config, callbacks=[Sets(*orders), ours])
        arguments = TrainingArguments(
            f"{config.output_dir}-theirs",
            **{"eval_strategy": "steps", "logging_steps": 1, "max_steps": 6, "per_device_train_batch_size": 8} | flags,
            use_cpu=True,
            report_to=[],
        )
        rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 24
        model = AutoModelForCausalLM.from_pretrained(config.model)
        # Without the rank's variables, accelerate takes this for a lone process.
        with patch.dict(os.environ, LOCAL_RANK="-1"):
            Trainer(
                model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Sets(*orders), theirs]
            ).train()
        results.append((ours.events, theirs.events, ours.args, theirs.args))
    return results


@medium
def test_events_come_in_the_order_of_transformers_trainer(sft, tmp_path):
    configs = [sft(tmp_path / name, async_save=name == "steps", **flags) for name, (flags, _) in ORDERS.items()]
    for name, (ours, theirs, our_args, their_args) in zip(ORDERS, run_ranks(1, both_trainers, configs)[0], strict=True):
        assert ours == theirs and {event for event, *_ in ours} == set(FIRED), name
        for key in ("max_steps", "eval_strategy", "save_strategy", "eval_steps", "logging_steps", "max_grad_norm"):
            assert our_args[key] == their_args[key]
    assert names(tmp_path / "asked") == ["checkpoint-1", "checkpoint-6"]
    assert steps_with(tmp_path / "asked", "eval_loss") == [2, 3, 6]


def asked_by_the_last_rank(config):
    orders = [(2, "should_log"), (3, "should_save"), (4, "should_evaluate"), (5, "should_training_stop")]
    asking = Sets(*(("on_step_end", step, flag, True) for step, flag in orders))
    run_training(config, callbacks=[asking] if dist.get_rank() == 1 else [])


@pytest.mark.parametrize(
    "cuda", [pytest.param(False, marks=medium), pytest.param(True, marks=[pytest.mark.slow, pytest.mark.gpu])]
)
def test_what_one_rank_alone_asks_for_is_done_by_all(sft, tmp_path, cuda):
    run_ranks(2, asked_by_the_last_rank, sft(tmp_path, logging_steps=100), cuda=cuda)
    assert steps_with(tmp_path, "loss") == [1, 2, 4, 5] and steps_with(tmp_path, "eval_loss") == [4, 5]
    assert names(tmp_path) == ["checkpoint-3", "checkpoint-5"]


def broken_and_unbroken(configs):
    results = []
    for config, breaks in zip(configs, (False, True), strict=True):
        if breaks:
            assert "SIGTERM after step 3" in str(attempt(config, [EarlyStoppingCallback(3), StepCounter, Preempts]))
        counter, recorder = StepCounter(), Recorder()
        run_training(config, callbacks=[EarlyStoppingCallback(3), counter, recorder])
        results.append((counter.begun, counter.ended, recorder.state))
    return results


@medium
def test_early_stopping_and_other_state_survive_a_resume(sft, tmp_path):
    # The loss falls, so that the first evaluation stays the best.
    flags = {"metric_for_best_model": "loss", "greater_is_better": True, "eval_steps": 1, "lr_warmup_iters": 0}
    configs = [sft(tmp_path / name, **flags) for name in ("whole", "broken")]
    (*counts, whole), (*resumed_counts, resumed) = run_ranks(1, broken_and_unbroken, configs)[0]
    assert counts == resumed_counts == [4, 4]
    assert_same_checkpoint(tmp_path / "broken/checkpoint-4", tmp_path / "whole/checkpoint-4")
    lines = log(tmp_path / "whole")
    for each in (whole, resumed):
        assert (each.global_step, each.best_global_step, each.best_metric) == (4, 1, lines[0]["eval_loss"])
        for key in ("loss", "eval_loss"):
            assert [entry[key] for entry in each.log_history if key in entry] == [line[key] for line in lines]
    assert whole.num_input_tokens_seen == resumed.num_input_tokens_seen > 0
    assert whole.total_flos == pytest.approx(resumed.total_flos) and whole.total_flos > 0
    assert whole.log_history[-1]["train_loss"] == pytest.approx(sum(line["loss"] for line in lines) / 4)


class Fails(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 2 and args.process_index == 1:
            control.should_training_stop = True
            raise KeyError("no such thing")


def failing(config):
    error = attempt(config, [Fails])
    return str(error), error.exit_code, type(error.__cause__)


@medium
def test_an_exception_on_one_rank_stops_all_after_a_whole_step(sft, tmp_path):
    (message, status, _), other = run_ranks(2, failing, sft(tmp_path))
    assert other == (message, status, KeyError) and status == 1
    assert f"The callback Fails failed in on_step_end on rank 1 with KeyError ({__file__}, line " in message
    assert "Stopped after step 2 of 6. That step is saved" in message
    assert names(tmp_path) == ["checkpoint-2"] and steps_with(tmp_path, "loss") == [1, 2]
    assert not steps_with(tmp_path, "eval_loss")


MISUSES = {
    "`model` is not available to callbacks": lambda model, **_: model.parameters(),
    "`optimizer` is not available to callbacks": lambda optimizer, **_: optimizer and optimizer.param_groups,
    "args.deepspeed has no counterpart": lambda args, **_: args.deepspeed,
    "args.learning_rate cannot change": lambda args, **_: setattr(args, "learning_rate", 0),
    "should_epoch_stop is not supported": lambda control, **_: setattr(control, "should_epoch_stop", True),
    "should_evaluate needs validation rows": lambda control, **_: setattr(control, "should_evaluate", True),
    "it returned bool": lambda **_: True,
}


def misusing(config):
    errors = []
    for misuse in MISUSES.values():
        callback = TrainerCallback()
        callback.on_train_begin = lambda args, _, control, use=misuse, **more: use(args=args, control=control, **more)
        errors.append(str(attempt(config, [callback])))
    run_training(config, callbacks=[Sets(("on_step_end", 2, "should_save", True))])
    run_training(config.replace(save_strategy="steps"))
    return errors


@medium
def test_what_cannot_be_given_is_refused_and_a_save_needs_no_save_strategy(sft, tmp_path):
    errors = run_ranks(1, misusing, sft(tmp_path, val_dataset=[], save_strategy="no", train_iters=3))[0]
    for expected, error in zip(MISUSES, errors, strict=True):
        assert expected in error and "failed in on_train_begin" in error and "after step 0" in error
    assert names(tmp_path) == ["checkpoint-2", "checkpoint-3"]
    assert state(tmp_path / "checkpoint-2")["origin"] == state(tmp_path / "checkpoint-3")["origin"] != {}


def online_epochs(config):
    recorder = Recorder()
    run_training(config, callbacks=[recorder])
    return [event for event in recorder.events if event[0] in ("on_step_end", "on_epoch_end")]


@medium
def test_a_rollout_counts_towards_the_epoch_as_it_is_trained_on(tiny_model, dataset, tmp_path):
    flags = {"num_iterations": 2, "train_iters": 5, "output_dir": str(tmp_path), "save_strategy": "no"}
    config = make_config("grpo", tiny_model("llama", **SMALL), dataset("grpo", 4), **flags)
    steps = [("on_step_end", step, step / 4) for step in range(1, 6)]
    expected = [*steps[:4], ("on_epoch_end", 4, 1), steps[4], ("on_epoch_end", 5, 1.25)]
    assert run_ranks(1, online_epochs, config) == [expected]


class Clips(TrainerCallback):
    def on_pre_optimizer_step(self, *args, **kwargs): ...


class NeedsArguments(TrainerCallback):
    def __init__(self, path): ...


class Unsavable(TrainerCallback, ExportableState):
    def state(self):
        return {"attributes": {"seen": {1}}}


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (
            [Recorder, Clips()],
            r"callbacks\[1\], Clips, overrides on_pre_optimizer_step, which this trainer never calls",
        ),
        ([ProgressCallback], "on_prediction_step.*has its own progress bar"),
        ([print], "Give a subclass of transformers' TrainerCallback"),
        (Recorder(), "callbacks must be a list"),
        ([NeedsArguments], "could not be made without arguments.*'path'"),
        ([EarlyStoppingCallback(2)], "needs metric_for_best_model"),
        ([Unsavable], "JSON values from state"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_before_the_model_is_read(tmp_path, callbacks, message):
    with pytest.raises(ConfigError, match=message):
        run_training(make_config("sft", "/no/model", "/no/rows.jsonl", output_dir=str(tmp_path)), callbacks=callbacks)


def test_a_resumed_callback_keeps_its_counts_and_takes_new_arguments():
    first, second = StepCounter(limit=1), StepCounter(limit=2)
    saving = StatefulCallbacks([first])
    first.begun, first.ended = 5, 4
    StatefulCallbacks([second]).restore(second, json.loads(json.dumps(saving.export(first))))
    assert vars(second) == {"begun": 5, "ended": 4, "limit": 2}
