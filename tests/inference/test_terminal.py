"""The real `megatron infer` behind its launcher, in a terminal and in a pipe."""

import os
import pty
import select
import signal
import subprocess
import sys

import psutil
import pytest

from swift_megatron.errors import printable
from tests.inference.test_chat import QUESTIONS, generated
from tests.launch.test_launcher import PATIENCE, eventually

pytestmark = pytest.mark.slow


def command(model, ranks, *flags):
    words = [sys.executable, "-m", "swift_megatron", "infer", "--model", model, *flags]
    words += ["--pipeline_model_parallel_size", str(ranks)]
    return {"args": words, "env": os.environ | {"NPROC_PER_NODE": str(ranks) * (ranks > 1)}}


def test_piped_messages_reach_rank_0_and_only_replies_come_out(tiny_model):
    model = tiny_model(initializer_range=0.4)
    started = command(model, 2, "--max_new_tokens", "12")
    result = subprocess.run(**started, input="\n".join(QUESTIONS).encode(), capture_output=True, timeout=5 * PATIENCE)
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.decode() == "".join(printable(each) + "\n" for each in generated(model))


@pytest.mark.parametrize(("ranks", "ending"), [(1, "Ctrl-D"), (2, "Ctrl-D"), (2, "kill")])
def test_ctrl_c_stops_only_the_reply_and_leaving_ends_every_process(tiny_model, ranks, ending):
    # It repeats one token, and has room for hours of that.
    model = tiny_model(max_position_embeddings=10**6, initializer_range=0.001)
    ours, theirs = pty.openpty()
    started = command(model, ranks, "--response_prefix", "Well:")
    process = subprocess.Popen(**started, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)

    def expect(text):
        seen = b""
        while text not in seen:
            assert select.select([ours], [], [], 5 * PATIENCE)[0], seen
            seen += os.read(ours, 4096)

    try:
        expect(b"<<< ")
        descendants = psutil.Process(process.pid).children(recursive=True)
        for _ in range(2):
            os.write(ours, b"hello\n")
            expect(b"Well:")
            process.send_signal(signal.SIGINT)
            expect(b"<<< ")
        if ending == "kill":
            process.kill()
        else:
            os.write(ours, b"\x04")
            assert process.wait(PATIENCE) == 0
        eventually(lambda: all(map(_has_ended, descendants)))
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
