"""How long a rollout takes when each of its episodes calls, once, a tool that sleeps for a second."""

import argparse
import json
import shutil
import tempfile
import time
from importlib import resources
from pathlib import Path
from typing import Any

from benchmarks import sleeping_tools
from benchmarks.measure import measure_ours, print_table
from benchmarks.workloads import random_model, random_rows, task_flags

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 1}


def seconds_in_trl(flags: dict[str, Any], tool: str, folder: Path) -> float:
    import datasets
    import trl

    class Scripted(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any, **__: Any) -> Any:
            tokenizer = self.processing_class
            texts = [sleeping_tools.script(tokenizer.decode(ids)) + tokenizer.eos_token for ids in prompt_ids]
            return [tokenizer.encode(text) for text in texts], None, None

        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = super()._generate(*args, **kwargs)
            self.seconds = time.perf_counter() - start
            return result

    config = trl.GRPOConfig(
        **{name: flags[name] for name in ("num_generations", "max_completion_length")},
        **{"output_dir": str(folder), "save_strategy": "no", "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": flags["global_batch_size"], "max_steps": 1, "use_cpu": True, "bf16": False},
    )
    rows = datasets.Dataset.from_list(list(map(json.loads, Path(flags["dataset"][0]).read_text().splitlines())))
    trainer = Scripted(flags["model"], sleeping_tools.slept, config, rows, tools=[getattr(sleeping_tools, tool)])
    trainer.train()
    assert trainer.state.log_history[-1]["reward"] == 1, "every episode must have slept"
    return trainer.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=8, help="of 8 episodes each")
    parser.add_argument("--tools", nargs="+", default=["sync", "async"], choices=["sync", "async"])
    parser.add_argument("--no-trl", action="store_true", help="leave TRL out")
    arguments = parser.parse_args()
    table: list[list[object]] = []
    with tempfile.TemporaryDirectory() as name:
        model = random_model(Path(name, "model"), vocab_size=512, **_SHAPE)
        # TRL parses the calls of only those templates that it knows.
        shutil.copy(str(resources.files("trl") / "chat_templates/qwen2_5.jinja"), Path(model, "chat_template.jinja"))
        flags = task_flags("grpo", random_rows("grpo", arguments.groups, 8, 0), arguments.groups, Path(name), 256)
        flags |= {"model": model, "torch_dtype": "float32", "beta": 0.0}
        flags |= {"external_plugins": [sleeping_tools.__file__], "reward_funcs": ["slept"]}
        for kind in arguments.tools:
            [line] = measure_ours("grpo", flags | {"tools": [f"wait_{kind}"]}).lines
            assert line["reward"] == 1, "every episode must have slept"
            table.append([kind, line["episodes/wait_time"], line["time/sampling"]])
            if not arguments.no_trl:
                theirs = seconds_in_trl(flags, f"wait_{kind}", Path(name, "trl"))
                table[-1] += [theirs, theirs / line["time/sampling"]]
    header = [f"Tool of {8 * arguments.groups} episodes", "An episode's wait, s", "Rollout, s", "TRL, s", "Speed-up"]
    print_table(header[: len(table[0])], table)


if __name__ == "__main__":
    main()
