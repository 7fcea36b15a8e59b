"""Through the training loop: what is logged, what stops a run, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from swift_megatron.errors import ConfigError, SwiftMegatronError
from swift_megatron.rollout import multi_turn, supervisor
from swift_megatron.rollout.fault_log import FaultLog
from swift_megatron.training.run import run_training
from tests.checkpoint.support import assert_same_checkpoint, log, names
from tests.rollout.multi_turn import plugin
from tests.rollout.multi_turn.plugin import Interview
from tests.support.episodes import MODEL
from tests.support.ranks import run_ranks
from tests.support.scripted_sampler import ScriptedSampler
from tests.trainers.online.runs import assert_refused_before_weights_load

medium, slow = pytest.mark.medium, pytest.mark.slow


class FailsToOpen(Interview):
    async def open(self):
        if dist.get_rank() == 1:
            raise OSError("no sandbox here")


def breaks_down(prompt, rng):
    if "And 1?" in prompt:
        raise MemoryError("no room")
    return "abc"


def _run_on_rank(config, players, script):
    """Each rollout has the next of `players`. Returns the exit status and message of a run that stops."""
    supervisor.NOTE_SECONDS, supervisor.CLOSE_SECONDS = 1, 5
    sample, remaining = multi_turn.MultiTurnSource.sample, iter(players)

    def with_next_player(source, *arguments):
        source.runner.player, source.sampler = next(remaining), ScriptedSampler(source.setup.tokenizer, script)
        return sample(source, *arguments)

    multi_turn.MultiTurnSource.sample = with_next_player
    with open(f"{config.output_dir}.out", "a") as output:
        os.dup2(output.fileno(), 1)
    try:
        run_training(config)
    except SwiftMegatronError as error:
        return error.exit_code, str(error)
    finally:
        sys.stdout.flush()


@pytest.fixture
def train(scenario, tmp_path):
    """`train(players, world, **flags)` gives the ending that all ranks agree on, and what they printed."""

    def run(players, world=1, script=plugin.babble, **flags):
        config = scenario(None, output_dir=str(tmp_path / "run"), **flags).config()
        first, *others = run_ranks(world, _run_on_rank, config, players, script)
        assert others == [first] * len(others)
        return first, (tmp_path / "run.out").read_text()

    return run


def marks(folder):
    return sorted(path.name for pattern in ("open*", "closed*") for path in folder.glob(pattern))


ALL_CLOSED = [f"closed{episode}" for episode in range(8)]


@medium
def test_whole_episodes_are_logged_and_too_many_failures_stop_the_run_with_a_checkpoint(train, tmp_path):
    players = [Interview(failing=[2, 3], unmasked=[4]), Interview(failing=range(5), folder=tmp_path)]
    (status, message), output = train(players, log_completions=True, max_turns=3)

    place = f"({plugin.__file__}, line {plugin.look_up.__code__.co_firstlineno + 1})"
    assert status == 1 and "5 of a rollout's 8 episodes failed" in message
    assert f".jsonl, line 3: KeyError: 'key 0' {place}" in message and "That step is saved" in message
    assert (names(tmp_path / "run"), marks(tmp_path)) == (["checkpoint-1"], ALL_CLOSED)
    assert output.count("an episode was dropped") == 1 and f".jsonl, line 1: KeyError: 'key 2' {place}" in output
    assert "--tools add" in output and "up to 3 turns of 6 tokens each" in output

    rows = list(map(json.loads, (tmp_path / "run" / "completions.jsonl").read_text().splitlines()))
    assert [row.get("num_turns") for row in rows] == [2, 3, None, None, 3, 3, 2, 3]
    assert [row.get("forks") for row in rows] == [[], [3], None, None, [], [3], [], [3]]
    assert [row.get("limit") for row in rows if row.get("limit") == "--max_turns"] == ["--max_turns"]
    assert [message["role"] for message in rows[0]["messages"]] == ["user", "assistant"] * 2 + ["user"]
    assert rows[0]["completion"] == "\n".join(message["content"] for message in rows[0]["messages"][1::2])
    assert (rows[2]["reward"], rows[2]["advantage"], rows[2]["failure"]) == (None, None, f"KeyError: 'key 2' {place}")
    [line] = map(json.loads, (tmp_path / "run" / "logging.jsonl").read_text().splitlines())
    assert (line["episodes/dropped"], line["episodes/reached_max_turns"]) == (2, pytest.approx(1 / 6))
    assert line["tokens_saved"] > 0 and line["episodes/wait_time"] > 0


@pytest.mark.parametrize("world", [1, 2])
@slow
def test_sigterm_on_one_rank_breaks_off_hung_episodes_on_all_and_saves(world, train, tmp_path):
    players = [Interview(), Interview(hook="sigterm_then_hang", folder=tmp_path)]
    (status, message), output = train(players, world)

    assert status == 143 and "They were waiting for sigterm_then_hang in" in message
    assert f"Waiting for sigterm_then_hang in {8 // world} episode(s)" in output and "--tool_timeout is 300" in output
    assert (names(tmp_path / "run"), marks(tmp_path)) == (["checkpoint-1"], ALL_CLOSED)


@slow
def test_a_player_that_cannot_open_on_one_rank_stops_all_whatever_their_episodes_do(train, tmp_path):
    (status, message), _ = train([FailsToOpen(hook="hang", folder=tmp_path)], 2)
    assert status == 1 and "No episode can be played: OSError: no sandbox here" in message
    assert not list(tmp_path.glob("open*"))


@slow
def test_a_samplers_failure_drops_no_episode_but_ends_the_run_and_closes_them(train, tmp_path):
    with pytest.raises(MemoryError, match="no room"):
        train([Interview(folder=tmp_path)], 2, script=breaks_down)
    assert marks(tmp_path) == ALL_CLOSED


@slow
def test_an_async_tool_that_blocks_is_named_and_in_the_end_stops_the_run(train, tmp_path):
    (status, message), output = train([Interview(), Interview(hook="block_the_loop")], tool_timeout=2)
    named = f"The async function block_the_loop blocks ({plugin.__file__}, line"
    assert status == 1 and named in message and output.count(f"Warning: {named}") == 1
    assert "gave up closing the environments" in output and names(tmp_path / "run") == ["checkpoint-1"]


def _sample_with_short_timeouts(config):
    from datetime import timedelta

    from tests.support.training import start_trainer

    trainer = start_trainer(config)
    plugin.play_with(Interview(hook="take_a_while"), trainer)
    trainer.rollouts.sync(0)
    for group in (dist.group.WORLD, trainer.topology.host, trainer.rollouts._supervisor._group):
        dist.barrier()
        group.set_timeout(timedelta(seconds=plugin.A_WHILE / 2))
    return sum(len(group.episodes) for group in trainer.rollouts.next_groups())


@slow
def test_a_rank_that_plays_nothing_outlasts_tools_that_are_slower_than_its_collectives_time_out(scenario):
    assert run_ranks(2, _sample_with_short_timeouts, scenario(None, pp=2).config()) == [8, 8]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_funcs": []}, "needs a reward, and --tools add gives none"),
        ({"reward_weights": [1, 2]}, "--reward_weights has 2 values for 1 rewards"),
    ],
)
@medium
def test_rewards_are_counted_before_weights_load(flags, message, scenario):
    assert_refused_before_weights_load(scenario(None, **flags).config(), ConfigError, message)


def test_a_fault_is_printed_the_first_tenth_and_hundredth_time_as_plain_text(capsys, monkeypatch):
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    faults = [(row, f"KeyError: \x1b[2J{row} (a.py, line 3)") for row in range(150)]
    FaultLog().warn("dropped", [*faults, (7, "KeyError: 1 (a.py, line 4)")])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[3] for line in lines] == ["0:", "9:", "99:", "7:"]
    assert "100 times" in lines[2] and "\x1b" not in lines[0]


@pytest.mark.parametrize(
    ("flags", "saved"),
    [("--rlhf_type grpo --save_steps 2", 2), ("--rlhf_type ppo --num_ppo_epochs 2 --save_steps 3", 3)],
    ids=["grpo between rollouts", "ppo within a reused rollout"],
)
@slow
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(flags, saved, tiny_model, dataset, tmp_path):
    """The real command and the real sampler. The kill comes while the third rollout's environments are at work."""
    words = f"""
        rlhf {flags} --external_plugins {Path(__file__).with_name("guessing.py")} --gym_env guessing --max_turns 3
        --model {tiny_model("llama", **MODEL)} --dataset {dataset("grpo")} --torch_dtype float32 --lr 1e-2
        --global_batch_size 8 --num_generations 4 --max_completion_length 6 --train_iters 6 --logging_steps 1
        --async_save false --report_to none --add_version false --resume_from_checkpoint auto
    """

    def start(folder, **environment):
        command = [sys.executable, "-m", "swift_megatron", *words.split(), "--output_dir", str(tmp_path / folder)]
        return psutil.Popen(
            command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment, stdout=subprocess.DEVNULL
        )

    assert start("unbroken").wait() == 0
    doomed = start("killed", HANG_IN_THIRD_ROLLOUT=str(tmp_path / "hanging"))
    try:
        while not (tmp_path / "hanging").exists():
            assert doomed.poll() is None
            time.sleep(0.1)
    finally:
        for process in [doomed, *doomed.children(recursive=True)] if doomed.poll() is None else ():
            process.send_signal(signal.SIGKILL)
        doomed.wait()
    assert names(tmp_path / "killed") == [f"checkpoint-{saved}"]
    assert start("killed").wait() == 0

    assert_same_checkpoint(tmp_path / "killed" / "checkpoint-6", tmp_path / "unbroken" / "checkpoint-6")
    lines = log(tmp_path / "unbroken")
    assert log(tmp_path / "killed") == lines
    assert all(line["grad_norm"] > 0 and line["num_turns"] > 1 for line in lines)
