"""What a step does not do: talk or wait for metrics, keep a graph for logs, or run a pass that nothing reads."""

import pytest
import torch
from torch.profiler import profile, record_function

from swift_megatron.training.progress import Progress
from tests.support.fixed_sampler import use_fixed_completions
from tests.support.ranks import run_ranks
from tests.support.training import start_trainer
from tests.trainers.online.runs import run

EVERY_LOG = {"log_entropy": True, "log_kl": True, "log_rollout_offpolicy_metrics": True}


def labelled(label, function):
    def call(*arguments):
        with record_function(label):
            return function(*arguments)

    return call


def profile_a_step(config):
    trainer = start_trainer(config)
    use_fixed_completions(trainer)
    progress = Progress(trainer, [])
    for owner, name in ((trainer, "get_batch"), (trainer, "loss_func"), (trainer.metrics, "add")):
        setattr(owner, name, labelled(name, getattr(owner, name)))
    trainer.forward_backward = labelled("passes", trainer.forward_backward)
    with profile() as profiler:
        update = trainer.train_step()
        with record_function("log line"):
            progress.record_step(update, 1.0)
            line = progress.write_line(update.learning_rate, None)
    progress.close()
    # The raw events: building the profiler's own tree would take longer than the step.
    events = [(each.name(), each.start_ns(), each.end_ns()) for each in profiler.profiler.kineto_results.events()]
    labels = ("get_batch", "loss_func", "add", "passes", "log line", "aten::item")
    return [event for event in events if event[0] in labels or event[0].startswith("c10d::")], line


def test_the_loss_path_has_no_collective_and_no_item_and_a_log_line_has_one_collective(configure, tiny_model, tmp_path):
    flags = {"global_batch_size": 32, "micro_batch_size": 1, "rollout_importance_sampling_mode": "sequence_mask"}
    flags |= {"off_policy_sequence_mask_delta": 0.5, "output_dir": str(tmp_path), **EVERY_LOG}
    config = configure(model=tiny_model("llama", num_hidden_layers=1), **flags)
    for events, line in run_ranks(2, profile_a_step, config):

        def starts(prefix, *labels, events=events):
            spans = [(start, end) for name, start, end in events if name in labels]
            found = [start for name, start, _ in events if name.startswith(prefix)]
            return [time for time in found if any(start <= time <= end for start, end in spans)]

        assert len(starts("loss_func", "passes")) == 16
        assert starts("aten::item", "get_batch", "loss_func", "add") == []
        assert starts("c10d::", "get_batch", "loss_func", "add") == []
        # Only the gradients' own reduction, after the last micro-batch.
        assert min(starts("c10d::", "passes")) > max(starts("loss_func", "passes"))
        assert len(starts("c10d::", "log line")) == 1
        assert starts("aten::item", "log line"), "the profiler sees an item where there is one"
        assert sum(key.startswith("rollout_correction/") for key in line) == 16


def count_work(trainer):
    """Adds `saved_bytes`, `passes` and `has_reference` to every log line."""
    use_fixed_completions(trainer)
    saved, passes = [], []
    step, compute_token_values, log = trainer.train_step, trainer.pipeline.compute_token_values, trainer.custom_log

    def counted_step():
        saved.clear()
        passes.clear()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each.nbytes) or each, lambda each: each
        ):
            return step()

    def counted_sweep(chunks, step_batch, name, *rest):
        passes.append(name)
        return compute_token_values(chunks, step_batch, name, *rest)

    trainer.train_step, trainer.pipeline.compute_token_values = counted_step, counted_sweep
    trainer.custom_log = lambda values: (
        log(values)
        | {
            "saved_bytes": sum(saved),
            "passes": list(passes),
            "has_reference": trainer.reference is not None,
        }
    )


@pytest.mark.parametrize(
    ("task", "kl_weight"), [("grpo", "beta"), pytest.param("ppo", "kl_coef", marks=pytest.mark.slow)]
)
def test_logged_only_terms_save_no_byte_and_change_no_gradient_bit(task, kl_weight, configure):
    flags = {kl_weight: 0.0, "train_iters": 2}
    quiet, logged, trained = (
        run(configure(task, **flags | extra), prepare=count_work).trace
        for extra in ({}, EVERY_LOG, {"entropy_coef": 0.1})
    )
    for key in ("kl", "entropy/entropy_mean", "rollout_correction/training_ppl"):
        assert logged.lines[-1][key] > 0 and key not in quiet.lines[-1]
    for key in ("rollout_correction/k3_kl", "rollout_correction/rollout_log_ppl"):
        assert quiet.lines[-1][key] == logged.lines[-1][key] > 0
    for plain, with_logs, with_bonus in zip(quiet.lines, logged.lines, trained.lines, strict=True):
        assert 0 < plain["saved_bytes"] == with_logs["saved_bytes"] < with_bonus["saved_bytes"]
    for plain, with_logs in zip(quiet.gradients, logged.gradients, strict=True):
        assert all(torch.equal(plain[name], with_logs[name]) for name in plain)


@pytest.mark.parametrize(
    ("task", "flags", "passes"),
    [
        ("grpo", {"beta": 0.0, "rollout_importance_sampling_mode": "token_mask"}, [[], []]),
        ("grpo", {"beta": 0.1}, [["reference"], ["reference"]]),
        ("grpo", {"beta": 0.0, "num_iterations": 2}, [["policy"], []]),
        ("ppo", {"kl_coef": 0.0, "num_ppo_epochs": 1}, [["value"], ["value"]]),
    ],
)
def test_only_the_passes_and_models_that_something_reads_exist(task, flags, passes, configure):
    lines = run(configure(task, train_iters=2, **flags), prepare=count_work).trace.lines
    assert [line["passes"] for line in lines] == passes
    assert lines[0]["has_reference"] == ("reference" in passes[0])
