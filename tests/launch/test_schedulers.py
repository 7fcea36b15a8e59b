"""What each scheduler's variables make of a process. tests/slurm has a real Slurm."""

import os
import random
import subprocess
import sys
from dataclasses import astuple
from unittest import mock

import pytest

from swift_megatron.cli.main import main
from swift_megatron.errors import ConfigError
from swift_megatron.launch.cluster import LAUNCH_ID, Cluster, become_rank, take_place_on_node, wants_torchrun
from swift_megatron.launch.script_tasks import as_rank
from swift_megatron.launch.slurm import first_host, tasks_per_node
from swift_megatron.launch.tasks import job_port

PORT = job_port(77, 0)


def srun(counts, node, local, nodes="gpu[07-09,12]"):
    total = sum(map(int, counts.split(",")))
    return (
        f"SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS={total} SLURM_STEP_TASKS_PER_NODE={counts} "
        f"SLURM_STEP_NODELIST={nodes} SLURM_NODEID={node} SLURM_LOCALID={local} "
    )


def mpirun(size, rank, local_size, local_rank):
    names = ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")
    values = (size, rank, local_size, local_rank)
    return "".join(f"OMPI_COMM_WORLD_{name}={value} " for name, value in zip(names, values, strict=True))


@pytest.fixture
def given():
    with mock.patch.dict(os.environ, clear=True):
        yield lambda variables: os.environ.update(word.split("=", 1) for word in variables.split())


JOINED = {
    "a task for each GPU": (srun("8,8", 1, 3) + "SLURM_GPUS_ON_NODE=8", (1, 16, 11, "gpu07", PORT)),
    "uneven tasks": (srun("2,1", 1, 0) + "SLURM_GPUS_ON_NODE=2", (1, 3, 2, "gpu07", PORT)),
    "one node": (srun("2", 0, 1), (1, 2, 1, "127.0.0.1", PORT)),
    "a task for each node": (srun("1,1", 1, 0) + "SLURM_GPUS_ON_NODE=8", (8, 2, 1, "gpu07", PORT)),
    "hidden GPUs": (srun("1,1", 1, 0) + "SLURM_GPUS_ON_NODE=8 CUDA_VISIBLE_DEVICES=2,3", (2, 2, 1, "gpu07", PORT)),
    "one task": (srun("1", 0, 0) + "SLURM_GPUS_ON_NODE=4 MASTER_PORT=9", (4, 1, 0, "127.0.0.1", 9)),
    "NPROC_PER_NODE": (srun("1,1", 1, 0) + "SLURM_GPUS_ON_NODE=8 NPROC_PER_NODE=4", (4, 2, 1, "gpu07", PORT)),
    "all by hand": (srun("1,1", 0, 0) + "NNODES=2 NODE_RANK=1 MASTER_ADDR=ib MASTER_PORT=9", (1, 2, 1, "ib", 9)),
    "the same in other words": (srun("8,8", 1, 3) + "NNODES=2 NPROC_PER_NODE=8", (1, 16, 11, "gpu07", PORT)),
    "an srun for each node": (srun("1", 0, 0) + "NNODES=2 NODE_RANK=1 MASTER_ADDR=a", (1, 2, 1, "a", 29500)),
    "mpirun in a Slurm job": (srun("1,1", 1, 0) + mpirun(4, 3, 2, 1) + "MASTER_ADDR=a", (1, 4, 3, "a", 29500)),
    "srun with PMI": (srun("2", 0, 1) + "PMI_SIZE=2 PMI_RANK=1", (1, 2, 1, "127.0.0.1", PORT)),
    "MPICH": ("PMI_SIZE=2 PMI_RANK=1 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=1", (1, 2, 1, "127.0.0.1", 29500)),
    "Kubeflow": (
        "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=8 PET_MASTER_ADDR=a PET_MASTER_PORT=9 WORLD_SIZE=16 RANK=1",
        (8, 2, 1, "a", 9),
    ),
    "one pod, counted by hand": (
        "PET_NNODES=1 WORLD_SIZE=8 RANK=0 NNODES=1 NPROC_PER_NODE=8 MASTER_PORT=9",
        (8, 1, 0, "127.0.0.1", 9),
    ),
    "counted pods": ("WORLD_SIZE=2 RANK=1 MASTER_ADDR=a MASTER_PORT=9 NPROC_PER_NODE=8", (8, 2, 1, "a", 9)),
    "counted ranks": ("WORLD_SIZE=8 NPROC_PER_NODE=8 MASTER_PORT=9", (8, 1, 0, "127.0.0.1", 9)),
    "an indexed Job": ("NNODES=3 JOB_COMPLETION_INDEX=2 MASTER_ADDR=a", (1, 3, 2, "a", 29500)),
}


@pytest.mark.parametrize(("variables", "expected"), JOINED.values(), ids=JOINED)
def test_tasks_are_joined(given, variables, expected):
    given(variables)
    assert wants_torchrun() and astuple(Cluster.from_environment())[:5] == expected


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_ID=77 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GPUS_ON_NODE=8",
        srun("2", 0, 0) + "SLURM_STEP_ID=4294967290",
        srun("1", 0, 0) + "SLURM_GPUS_ON_NODE=1 SLURM_ARRAY_TASK_ID=3",
        srun("2", 0, 1) + "SWIFT_MEGATRON_SCHEDULER=none",
        "JOB_COMPLETION_INDEX=3 SWIFT_MEGATRON_SCHEDULER=none",
        mpirun(1, 0, 1, 0),
        "WORLD_SIZE=1 RANK=0 NODE_RANK=0 MASTER_ADDR=a",
        "RANK=0 LOCAL_RANK=0",
        "LOCAL_RANK=-1",
        srun("1,1", 1, 0) + "LOCAL_RANK=3 RANK=11 WORLD_SIZE=16 GROUP_WORLD_SIZE=2",
        srun("2", 0, 1) + "LOCAL_RANK=1 RANK=1 WORLD_SIZE=2",
        "LOCAL_RANK=0 RANK=1 WORLD_SIZE=2 PET_NNODES=1:4 PET_RDZV_ENDPOINT=a:9",
    ],
)
def test_a_process_alone_or_a_ready_made_rank_starts_nothing(given, variables):
    given(variables)
    assert not wants_torchrun()
    become_rank()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (srun("1,1", 0, 0) + "NNODES=1", "srun started 2 tasks on 2 node.*but NNODES=1"),
        (srun("2", 0, 0) + "NPROC_PER_NODE=8", "but NPROC_PER_NODE=8"),
        (srun("1,1", 1, 0) + "NNODES=2 NODE_RANK=0", "this is task 1, but NODE_RANK=0"),
        (srun("1,1", 0, 0) + "LOCAL_RANK=0 WORLD_SIZE=8 GROUP_WORLD_SIZE=1", "Give torchrun --nnodes 2"),
        (srun("2", 0, 0) + "LOCAL_RANK=0", "Unset LOCAL_RANK"),
        (srun("2", 0, 2), "SLURM_LOCALID=2 is not valid"),
        ("SLURM_STEP_NUM_TASKS=2", "SLURM_JOB_ID is not"),
        (mpirun(4, 0, 2, 0), "Set MASTER_ADDR"),
        ("PMI_SIZE=2 PMI_RANK=0", "PMI_SIZE=2 says that this process is one of several"),
        ("PMIX_RANK=1", "PMIX_RANK=1 says"),
        ("JOB_COMPLETION_INDEX=0 NPROC_PER_NODE=8", "JOB_COMPLETION_INDEX=0 says"),
        ("NODE_RANK=1 MASTER_ADDR=a", "NODE_RANK=1 says"),
        ("RANK=1", "RANK=1 says"),
        ("LOCAL_RANK=1", "WORLD_SIZE is not"),
        ("WORLD_SIZE=2", "RANK is not"),
        ("WORLD_SIZE=2 RANK=0", "Set MASTER_ADDR"),
        ("WORLD_SIZE=2 RANK=0 MASTER_ADDR=a NNODES=1", "but NNODES=1"),
        ("PET_NNODES=2 PET_NODE_RANK=0 NNODES=1", "Kubeflow started 2 tasks.*but NNODES=1"),
        ("PET_NNODES=1:4 PET_RDZV_ENDPOINT=a:9", "only torchrun can find"),
        ("SWIFT_MEGATRON_SCHEDULER=slurm", "give auto or none"),
    ],
)
def test_what_would_train_apart_is_refused(given, variables, message):
    given(variables)
    with pytest.raises(ConfigError, match=message):
        Cluster.from_environment() if wants_torchrun() else become_rank()


@pytest.mark.parametrize("command", ["export --to_mcore true --model", "report", "check sft --model"])
def test_only_the_first_task_runs_a_command_of_one_process(given, command, tmp_path, capsys):
    """The folder is missing, so a task that sets to work ends with status 2."""
    argv = [*command.split(), str(tmp_path / "missing")]
    given(srun("2", 0, 0))
    assert main(argv) == 2
    given(srun("2", 0, 1))
    assert main(argv) == 0 and "Only the first of srun's 2 tasks" in capsys.readouterr().out
    given("SWIFT_MEGATRON_SCHEDULER=none")
    assert main(argv) == 2


def test_a_script_is_refused_where_its_task_has_several_gpus(given):
    given(srun("1,1", 0, 0) + "SLURM_GPUS_ON_NODE=8")
    with pytest.raises(ConfigError, match="meant to run 8 ranks.*one task for each GPU"), as_rank(1):
        pass


@pytest.mark.parametrize(("arguments", "joined"), [([], False), (["-u"], False), (["-c", "input()"], True)])
def test_what_is_typed_into_sruns_terminal_runs_alone(given, arguments, joined):
    with subprocess.Popen([sys.executable, *arguments], stdin=subprocess.PIPE) as task:
        given(srun("2", 0, 0) + f"SLURM_PTY_PORT=9 SLURM_TASK_PID={task.pid}")
        assert wants_torchrun() == joined
        task.kill()


@pytest.mark.parametrize(("visible", "expected"), [(8, ("3", "8")), (1, ("0", "1")), (0, ("3", "8"))])
def test_local_rank_names_a_gpu_that_the_task_can_see(given, visible, expected):
    given(srun("8,8", 1, 3) + "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1")
    os.environ.update(Cluster.from_environment().environment())
    with mock.patch("torch.cuda.device_count", return_value=visible):
        take_place_on_node()
    assert (os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]) == expected


@pytest.mark.parametrize(
    ("usable", "variables"), [(64, ""), (64, "SLURM_CPUS_PER_TASK=8"), (8, "SLURM_CPUS_PER_TASK=8")]
)
def test_tasks_share_out_the_cores_and_share_their_prepared_data(given, usable, variables):
    given(srun("8", 0, 3) + variables)
    with mock.patch("os.sched_getaffinity", return_value=range(usable), create=True):
        environment = Cluster.from_environment().environment()
    assert (environment["OMP_NUM_THREADS"], environment[LAUNCH_ID]) == ("8", "slurm-77.0.0")


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("a,b[1-2]", "a"), ("n[009,011-013],m", "n009"), ("rack[2-3]-gpu[07-09].ib", "rack2-gpu07.ib")],
)
def test_the_first_host_of_a_compressed_list(nodes, host):
    assert first_host(nodes) == host


@pytest.mark.parametrize("text", ["", "n[", "n[a-b]", "[]", "a b", ",a", "\x1b[2J"])
def test_a_broken_list_is_refused(text):
    with pytest.raises(ConfigError, match="SLURM_STEP_NODELIST"):
        first_host(text)
    with pytest.raises(ConfigError, match="SLURM_STEP_TASKS_PER_NODE"):
        tasks_per_node(text, 2)


def test_compressed_task_counts_are_read_back():
    rng = random.Random(0)
    for _ in range(100):
        runs = [(rng.randint(1, 12), rng.randint(1, 12)) for _ in range(rng.randint(1, 4))]
        text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in runs)
        counts = [tasks for tasks, nodes in runs for _ in range(nodes)]
        assert tasks_per_node(text, sum(counts)) == counts
        with pytest.raises(ConfigError):
            tasks_per_node(text, sum(counts) + 1)


def test_near_jobs_and_steps_get_different_ports():
    assert len({job_port(job, step) for job in range(5000, 6000) for step in range(13)}) == 13000
    assert len({job_port(77, step) for step in range(10000)}) == 10000
