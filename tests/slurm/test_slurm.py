"""The commands, a script and the shipped examples under a real Slurm. `make test-slurm` runs these."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from swift_megatron.launch.cluster import free_port
from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, names
from tests.launch.test_launcher import LAUNCH
from tests.slurm.daemons import PATH, PATIENCE, ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

STEPS = 5
LAST = f"checkpoint-{STEPS}"
SCRIPT = "examples/slurm/sft.sbatch"
RANKS = [sys.executable, "-c", LAUNCH]


@pytest.fixture(scope="module")
def flags(tiny_model, dataset):
    """They replace every flag of the examples that decides a number."""
    words = f"""
        --torch_dtype float32 --global_batch_size 4 --lr 1e-3 --train_iters {STEPS} --logging_steps 1 --report_to none
    """
    return [*words.split(), "--model", str(tiny_model(**SMALL)), "--dataset", str(dataset("sft", 14))]


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    """The run of NPROC_PER_NODE=2, without a scheduler."""
    output = tmp_path_factory.mktemp("unbroken")
    assert start(["megatron", "sft", *flags, "--output_dir", output], NPROC_PER_NODE="2").wait(PATIENCE) == 0
    return only_run(output)


def start(command, **variables):
    environment = os.environ | {"PATH": PATH, "OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)


def only_run(output):
    [name] = names(output)
    return output / name


def assert_same_run(output, unbroken):
    assert_same_checkpoint(only_run(output) / LAST, unbroken / LAST)
    assert log(only_run(output)) == log(unbroken) and len(log(unbroken)) >= STEPS


def our_lines(stderr):
    return [line for line in stderr.splitlines() if not line.startswith(("srun:", "slurmstepd"))]


def test_two_tasks_give_the_numbers_of_two_ranks(slurm, flags, unbroken, tmp_path):
    slurm.output("srun", "-N1", "-n2", "--gpus-per-task=1", "megatron", "sft", *flags, "--output_dir", tmp_path)
    assert_same_run(tmp_path, unbroken)


def test_a_script_trains_as_one_run_and_one_tasks_failure_ends_the_other(slurm, flags, unbroken, tmp_path):
    script = [sys.executable, "-m", "tests.slurm.script", *flags, "--output_dir", tmp_path / "run"]
    result = slurm.run("srun", "-N2", "-n2", *script)
    assert_same_run(tmp_path / "run", unbroken)
    assert result.returncode and result.stderr.count("Traceback") == 1, result.stderr
    assert "absent.jsonl" in our_lines(result.stderr)[-1]


def test_the_sbatch_script_is_stopped_in_three_ways_and_ends_at_the_unbroken_weights(slurm, flags, unbroken, tmp_path):
    output, printed = tmp_path / "output", tmp_path / "printed"
    words = [*flags, "--output_dir", output, "--external_plugins", "tests/slurm/hold.py"]
    options = ["--gpus-per-node=1", "--partition=gentle", f"--output={printed}"]
    job = slurm.submit(*options, SCRIPT, *words, HOLD=tmp_path, HELD_STARTS=3)

    def state():
        return slurm.describe(job)["JobState"]

    def wait_until(condition):
        slurm.wait_until(lambda: condition() or state() in ("COMPLETED", "FAILED"))
        assert condition(), printed.read_text()

    def stop(start, how, *, next_partition):
        wait_until(lambda: len(list(tmp_path.glob(f"held{start}.*"))) == 2)
        how()
        wait_until(lambda: state() == "PENDING")
        assert f"checkpoint-{start + 1}" in names(only_run(output))
        # Slurm would keep a requeued job waiting for two minutes.
        slurm.output("scontrol", "update", f"JobId={job}", f"Partition={next_partition}", "StartTime=now+2")

    def preempt():
        slurm.submit("--partition=high", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")

    stop(0, preempt, next_partition="low")
    stop(1, preempt, next_partition="low")
    # What --signal does before the time limit, which is counted in minutes.
    stop(2, lambda: slurm.output("scancel", "--signal=USR1", job), next_partition="low")
    wait_until(lambda: state() == "COMPLETED")
    assert_same_run(output, unbroken)
    stops = re.findall(r"Stopped by (\w+) after step (\d)", printed.read_text())
    assert stops == [("SIGTERM", "1"), ("SIGTERM", "2"), ("SIGUSR1", "3")]
    assert "DUE TO PREEMPTION" in printed.read_text()


def test_a_signal_during_start_up_requeues_the_script_and_scancel_does_not(slurm, flags, tmp_path):
    plugin, started = tmp_path / "slow_start.py", tmp_path / "started"
    plugin.write_text(f"import threading\nopen({str(started)!r}, 'w').close()\nthreading.Event().wait()\n")
    options = ["--nodes=1", "--gpus-per-node=2", f"--output={tmp_path / 'printed'}"]
    job = slurm.submit(*options, SCRIPT, *flags, "--output_dir", tmp_path / "output", "--external_plugins", plugin)
    slurm.wait_until(started.exists)
    started.unlink()
    slurm.output("scancel", "--signal=USR1", job)
    slurm.wait_until(lambda: slurm.describe(job)["JobState"] not in ("RUNNING", "COMPLETING"))
    printed = (tmp_path / "printed").read_text()
    assert slurm.describe(job)["JobState"] == "PENDING", printed
    assert "Starting 2 rank(s)" in printed and printed.count("error: Stopped by SIGUSR1") == 1
    slurm.output("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    slurm.wait_until(started.exists)
    slurm.output("scancel", job)
    slurm.wait_until(slurm.is_idle)
    assert slurm.describe(job)["JobState"] == "CANCELLED"


def test_uneven_tasks_on_two_nodes_are_neighbours_under_any_distribution(slurm, tmp_path):
    slurm.output("srun", "-N2", "-n3", "--distribution=cyclic", *RANKS, "succeed", tmp_path)
    reports = [json.loads((tmp_path / f"report{rank}").read_text()) for rank in range(3)]
    wanted = ("SLURM_PROCID", "SLURM_NODEID", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    assert ["".join(report["environment"][name] for name in wanted) for report in reports] == ["0002", "2012", "1101"]
    assert [report["sum"] for report in reports] == [6] * 3


def test_one_tasks_failure_ends_the_others_with_one_message(slurm, tmp_path):
    result = slurm.run("srun", "-N2", "-n2", *RANKS, "fail_unseen", tmp_path, "1")
    assert (result.returncode, our_lines(result.stderr)) == (2, ["error on rank 1: rows.jsonl line 7 is broken."])


@pytest.mark.parametrize(
    ("scenario", "status", "last_line"),
    [("fail", 1, "ZeroDivisionError: the real bug"), ("stop", 138, "Stopped by SIGUSR1.")],
)
def test_a_scripts_tasks_end_with_one_message_even_if_srun_kills_the_rest(slurm, scenario, status, last_line):
    result = slurm.run("srun", "-N2", "-n2", "--kill-on-bad-exit", sys.executable, "-m", "tests.slurm.tasks", scenario)
    assert our_lines(result.stderr)[-1].endswith(last_line)
    assert result.stderr.count("Traceback") == (scenario == "fail") and result.stderr.count("error on rank") <= 1
    assert f"Exited with exit code {status}" in result.stderr


def test_torchrun_under_srun_works_unless_each_task_would_train_alone(slurm):
    torchrun = "torchrun --master-addr 127.0.0.1 --master-port {} {} -m tests.slurm.tasks succeed"
    together = torchrun.format(free_port(), "--nnodes 2 --node-rank $SLURM_NODEID")
    slurm.output("srun", "-N2", "-n2", "sh", "-c", together)
    apart = slurm.run("srun", "-N2", "-n2", "sh", "-c", torchrun.format(0, ""))
    assert apart.returncode and "Give torchrun --nnodes 2" in apart.stderr


def test_a_batch_script_or_salloc_without_srun_is_one_process(slurm, tmp_path):
    ask = [sys.executable, "-c", "import swift_megatron.launch.cluster as it; print('several:', it.wants_torchrun())"]
    assert "several: False" in slurm.output("salloc", "-N2", "-n4", *ask)
    (tmp_path / "job").write_text('#!/bin/sh\n"$@"\nsrun -N1 -n1 "$@"\nsrun -n2 "$@"\n')
    slurm.submit("-N2", "-n4", "--wait", f"--output={tmp_path / 'printed'}", tmp_path / "job", *ask)
    assert re.findall("True|False", (tmp_path / "printed").read_text()) == ["False", "False", "True", "True"]


def test_the_kubernetes_examples_command_and_variables_train_as_one_run(flags, unbroken, tmp_path):
    service, job = yaml.safe_load_all((ROOT / "examples/kubernetes/sft.yaml").read_text())
    pod = job["spec"]["template"]
    [container] = pod["spec"]["containers"]
    variables = {each["name"]: each["value"] for each in container["env"]}
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert pod["spec"]["subdomain"] == service["metadata"]["name"]
    assert variables["MASTER_ADDR"] == f"{job['metadata']['name']}-0.{pod['spec']['subdomain']}"
    assert int(variables["NNODES"]) == job["spec"]["completions"] == job["spec"]["parallelism"]
    assert int(variables["NPROC_PER_NODE"]) == container["resources"]["limits"]["nvidia.com/gpu"]

    variables |= {"NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    variables["HF_HOME"] = str(tmp_path / "hub")
    command = [*container["command"], *container["args"], *flags, "--output_dir", tmp_path / "run"]
    pods = [start(command, JOB_COMPLETION_INDEX=index, **variables) for index in "01"]
    try:
        assert [each.wait(PATIENCE) for each in pods] == [0, 0]
    finally:
        for each in pods:
            each.kill()
    assert_same_run(tmp_path / "run", unbroken)
