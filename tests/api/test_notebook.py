"""The example notebook, and what else a user does in one, in a real Jupyter kernel."""

import asyncio
import os
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.checkpoint.support import SMALL, assert_same_checkpoint, log, names

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "examples/python/notebook.ipynb"
WAITING = "Waiting to be interrupted"
slow = pytest.mark.slow

FURTHER_CELLS = {
    "async rewards": """
import asyncio, gc, signal, threading, time

kernel_loop, handler = asyncio.get_running_loop(), signal.getsignal(signal.SIGINT)

async def lengths(completions, **kwargs):
    await asyncio.sleep(0)
    return [len(turns[0]["content"]) for turns in completions]

def with_its_own_loop(completions, **kwargs):
    return asyncio.run(lengths(completions))

config = config.replace(add_version=False, report_to=[])
train(config.replace(output_dir="whole"), prompts, reward_funcs=[lengths, with_its_own_loop])
""",
    "interrupt": f"""
from swift_megatron.parallel.stop_requests import pending_signal

class Waits(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            print("{WAITING}", flush=True)
            while not pending_signal():
                time.sleep(0.05)

config = config.replace(output_dir="broken", resume_from_checkpoint="auto")
train(config, prompts, reward_funcs=[lengths, with_its_own_loop], callbacks=[Waits])
""",
    "after the interrupt": """
from swift_megatron.engine.learner import Learner

assert not [each for each in gc.get_objects() if type(each) is Learner], "The weights are still held."
assert signal.getsignal(signal.SIGINT) is handler and asyncio.get_running_loop() is kernel_loop
""",
    "resume on a thread": """
await asyncio.to_thread(train, config, prompts, reward_funcs=[lengths, with_its_own_loop])
""",
    "tools": '''
from unittest.mock import patch
from swift_megatron.trainers.rollouts import MegatronRolloutTrainer
from tests.support.scripted_sampler import call_text, follow_script

calls, resets = [], []

def add(a: int, b: int) -> int:
    """Add two integers.

    Args:
        a: The first.
        b: The second.
    """
    calls.append((a, b))
    return a + b

def load_with_a_script(trainer, *args, load=MegatronRolloutTrainer.load):
    load(trainer, *args)
    follow_script(lambda prompt, rng: "Done." if "4242" in prompt else call_text("add", a=4200, b=42), trainer)

class Environment:
    def reset(self, **row):
        resets.append(row["answer"])

await asyncio.sleep(0)
with patch.object(MegatronRolloutTrainer, "load", load_with_a_script):
    flags = {"output_dir": "tools", "train_iters": 1, "max_completion_length": 256, "save_strategy": "no"}
    train(config.replace(**flags), prompts, reward_funcs=[correct], tools=[add], environment_factory=Environment)
assert calls == [(4200, 42)] * 8 and len(resets) == 8, (calls, resets)
''',
}


class InterruptingClient(NotebookClient):
    """Presses the stop button when a cell asks for it."""

    def process_message(self, msg, cell, cell_index):
        if WAITING in msg["content"].get("text", ""):
            self.interrupting = asyncio.ensure_future(self.km.interrupt_kernel())
        return super().process_message(msg, cell, cell_index)


def test_the_example_stores_no_outputs():
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@slow
def test_a_kernel_trains_shows_progress_and_outlives_an_interrupt(tiny_model, tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    setup, sft, grpo = (cell for cell in notebook.cells if cell.cell_type == "code")
    model = tiny_model("llama", max_position_embeddings=2048, **SMALL)
    setup.source, replaced = re.subn(r'MODEL = ".*"', f'MODEL = "{model}"', setup.source)
    assert replaced == 1
    further = {name: nbformat.v4.new_code_cell(source) for name, source in FURTHER_CELLS.items()}
    further["interrupt"].metadata.tags = ["raises-exception"]
    notebook.cells += further.values()
    environment = {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    environment["IPYTHONDIR"] = str(tmp_path / "ipython")
    InterruptingClient(notebook, timeout=None, startup_timeout=300).execute(cwd=tmp_path, env=os.environ | environment)

    for cell, steps in ((sft, 6), (grpo, 3)):
        (bar,) = (output.data for output in cell.outputs if output.output_type == "display_data")
        assert f'<progress value="{steps}" max="{steps}"' in bar["text/html"]
        assert re.fullmatch(rf"{steps}/{steps}  loss \S+.*  took .*s", bar["text/plain"])
        text = "".join(output.text for output in cell.outputs if output.output_type == "stream")
        assert re.findall(rf"^step (\d)/{steps}  loss ", text, re.MULTILINE) == list("123456"[:steps])
        assert "\x1b" not in text and "Warning" not in text, text
    (error,) = (output for output in further["interrupt"].outputs if output.output_type == "error")
    assert len(error.traceback) == 1 and "Stopped by SIGINT after step 2 of 3. That step is saved" in error.evalue
    assert names(tmp_path / "broken") == ["checkpoint-2", "checkpoint-3"]
    assert_same_checkpoint(tmp_path / "broken/checkpoint-3", tmp_path / "whole/checkpoint-3")
    assert all(
        line["rewards/lengths/mean"] == line["rewards/with_its_own_loop/mean"] > 0 for line in log(tmp_path / "whole")
    )
