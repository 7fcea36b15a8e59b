import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from swift_megatron.launch.cluster import LAUNCH_ID, free_port
from swift_megatron.utils.system import may_have_gpu

ROOT = Path(__file__).parents[2]
LAUNCH = "import sys, swift_megatron.launch.launcher as it; sys.exit(it.launch('tests.launch.ranks', sys.argv[1:]))"
# Far below the 600 seconds for which a stuck rank would wait, far above what a busy machine needs.
PATIENCE = 120


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Launches:
    def __init__(self, folder):
        self.folder = folder
        self.started = []
        (folder / "tmp").mkdir()

    def start(self, scenario, *arguments, **variables):
        environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
        environment |= {"NPROC_PER_NODE": "2", "TMPDIR": str(self.folder / "tmp")} | variables
        command = [sys.executable, "-c", LAUNCH, scenario, str(self.folder), *arguments]
        self.started.append(subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True))
        return self.started[-1]

    def start_two_nodes(self, *command):
        shared = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_PORT": str(free_port())}
        return [self.start(*command, NODE_RANK=rank, MASTER_ADDR="127.0.0.1", **shared) for rank in "01"]

    def wait_for_both(self, stem):
        eventually(lambda: all((self.folder / f"{stem}{rank}").exists() for rank in (0, 1)))

    def pids(self, rank):
        """The rank, its agent and its child."""
        return [int(pid) for pid in (self.folder / f"pids{rank}").read_text().split()]

    def finish(self, launcher):
        stderr = launcher.communicate(timeout=PATIENCE)[1]
        return launcher.returncode, stderr

    def assert_nothing_is_left(self):
        pids = [int(pid) for path in self.folder.glob("pids*") for pid in path.read_text().split()]
        assert pids
        eventually(lambda: not any(is_running(pid) for pid in pids))

    def assert_no_files_are_left(self):
        assert not list((self.folder / "tmp").glob("swift-megatron-*"))


@pytest.fixture
def launches(tmp_path):
    launches = Launches(tmp_path)
    yield launches
    for launcher in launches.started:
        launcher.kill()
        launcher.wait()


@pytest.mark.slow
def test_ranks_meet_and_get_their_arguments_and_environment(launches):
    arguments = ["--log", "--system", "$HOME, $$x$$ and ${local_rank}", "--nnodes", "-m", ""]
    assert launches.finish(launches.start("succeed", *arguments, **{LAUNCH_ID: "stale"})) == (0, "")
    reports = [json.loads((launches.folder / f"report{rank}").read_text()) for rank in (0, 1)]
    for report in reports:
        assert (report["sum"], report["arguments"], report["stdin"]) == (3, arguments, "")
        assert report["environment"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
        assert report["environment"]["OMP_NUM_THREADS"] == str(max(1, len(os.sched_getaffinity(0)) // 2))
        assert report["owns_allocator"] and ("GLIBC_TUNABLES" in report["environment"]) != may_have_gpu()
        assert report["environment"]["TORCH_CPP_LOG_LEVEL"] == "WARNING"
    assert reports[0]["environment"][LAUNCH_ID] == reports[1]["environment"][LAUNCH_ID] != "stale"
    launches.assert_nothing_is_left()
    launches.assert_no_files_are_left()


def test_one_failed_rank_ends_all_and_its_error_is_the_only_one_shown(launches):
    outcome = launches.finish(launches.start("fail_after_the_peers_notice"))
    assert outcome == (2, "error on rank 1: rows.jsonl line 7 is broken.\n")
    launches.assert_nothing_is_left()
    launches.assert_no_files_are_left()


@pytest.mark.slow
def test_a_bug_shows_one_traceback_while_peers_are_stuck_in_a_collective(launches):
    status, stderr = launches.finish(launches.start("fail_during_a_collective"))
    assert status == 1
    assert stderr.startswith("error on rank 1: Traceback") and stderr.endswith("ZeroDivisionError: the real bug\n")
    assert stderr.count("Traceback") == 1
    launches.assert_nothing_is_left()


@pytest.mark.slow
def test_an_error_of_every_rank_is_shown_once(launches):
    status, stderr = launches.finish(launches.start("fail_everywhere"))
    assert status == 2
    assert stderr in [f"error on rank {rank}: No usable rows.\n" for rank in (0, 1)]


@pytest.mark.slow
def test_a_returned_status_is_passed_on_silently(launches):
    assert launches.finish(launches.start("return_a_status")) == (3, "")


@pytest.mark.slow
def test_a_stalled_collective_names_ddp_timeout(launches):
    status, stderr = launches.finish(launches.start("stall"))
    assert status == 1
    assert "error on rank 0" in stderr and "--ddp_timeout" in stderr and "Traceback" not in stderr
    launches.assert_nothing_is_left()


def test_a_killed_rank_is_reported_and_ends_peers_that_survive_sigterm(launches):
    launcher = launches.start("save_when_signalled")
    launches.wait_for_both("ready")
    os.kill(launches.pids(1)[0], signal.SIGKILL)
    status, stderr = launches.finish(launcher)
    assert status == 137
    assert stderr.startswith("error on rank 1: Killed by SIGKILL.") and stderr.count("\n") == 1
    launches.assert_nothing_is_left()


@pytest.mark.parametrize(
    ("first", "save_seconds"),
    [
        (signal.SIGTERM, 0.3),
        pytest.param(signal.SIGINT, 0.3, marks=pytest.mark.slow),
        pytest.param(signal.SIGTERM, 35, marks=pytest.mark.slow, id="longer than torchrun would wait"),
    ],
)
def test_a_signal_is_passed_on_once_and_the_save_finishes(launches, first, save_seconds):
    launcher = launches.start("save_when_signalled")
    launches.wait_for_both("ready")
    launcher.send_signal(first)
    launches.wait_for_both("saving")
    launcher.send_signal(signal.SIGTERM)
    os.kill(launches.pids(0)[1], signal.SIGTERM)
    time.sleep(save_seconds)
    (launches.folder / "disk").touch()
    assert launches.finish(launcher) == (0, "")
    assert [(launches.folder / f"saved{rank}").read_text() for rank in (0, 1)] == [first.name] * 2
    launches.assert_nothing_is_left()


@pytest.mark.slow
def test_a_second_ctrl_c_kills(launches):
    launcher = launches.start("save_when_signalled")
    launches.wait_for_both("ready")
    launcher.send_signal(signal.SIGINT)
    launches.wait_for_both("saving")
    launcher.send_signal(signal.SIGINT)
    assert launches.finish(launcher) == (130, "error: Stopped at once, without saving.\n")
    launches.assert_nothing_is_left()


def test_a_killed_launcher_leaves_no_process(launches):
    launcher = launches.start("save_when_signalled")
    launches.wait_for_both("ready")
    launcher.kill()
    assert launches.finish(launcher) == (-signal.SIGKILL, "")
    launches.assert_nothing_is_left()
    launches.assert_no_files_are_left()


@pytest.mark.slow
@pytest.mark.parametrize("launcher_too", [False, True])
def test_a_killed_agent_leaves_no_process(launches, launcher_too):
    launcher = launches.start("save_when_signalled")
    launches.wait_for_both("ready")
    if launcher_too:
        launcher.send_signal(signal.SIGSTOP)
    os.kill(launches.pids(0)[1], signal.SIGKILL)
    if launcher_too:
        launcher.kill()
    assert launches.finish(launcher)[0] == (-signal.SIGKILL if launcher_too else 1)
    launches.assert_nothing_is_left()


@pytest.mark.slow
def test_a_busy_port_is_named(launches):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        outcome = launches.finish(launches.start("succeed", MASTER_PORT=str(port)))
    assert outcome == (2, f"error: MASTER_PORT {port} is in use. Choose another.\n")


@pytest.mark.slow
def test_ctrl_c_ends_the_wait_for_a_missing_node(launches):
    launcher = launches.start("succeed", NNODES="2", MASTER_PORT=str(free_port()))
    eventually(lambda: any((launches.folder / "tmp").glob("swift-megatron-*/torchrun")))
    launcher.send_signal(signal.SIGINT)
    assert launches.finish(launcher) == (130, "error: Stopped by SIGINT before the ranks had started.\n")


@pytest.mark.slow
def test_two_nodes_form_one_group(launches):
    assert [launches.finish(node) for node in launches.start_two_nodes("succeed")] == [(0, "")] * 2
    assert [json.loads((launches.folder / f"report{rank}").read_text())["sum"] for rank in (0, 1)] == [3, 3]


@pytest.mark.slow
@pytest.mark.parametrize("culprit", "01")
def test_every_node_stops_and_shows_the_failed_rank(launches, culprit):
    outcomes = [launches.finish(node) for node in launches.start_two_nodes("fail_unseen", culprit)]
    assert outcomes == [(2, f"error on rank {culprit}: rows.jsonl line 7 is broken.\n")] * 2
    launches.assert_nothing_is_left()
