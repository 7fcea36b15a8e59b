"""Trains with TRL from our flags, and logs step time and peak memory under our keys."""

import json
import math
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset, Image, List
from transformers import AutoProcessor, AutoTokenizer, TrainerCallback

from benchmarks.rewards import digit_share


class StepLog(TrainerCallback):
    def __init__(self, folder: Path) -> None:
        self.file = (folder / "logging.jsonl").open("w", buffering=1)
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds, self.start = time.perf_counter() - self.start, time.perf_counter()

    def on_log(self, *args: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else peak
            print(json.dumps(logs | {"step_time": self.seconds, "memory(GiB)": peak / 2**30}), file=self.file)


def trainer_for(task: str) -> tuple[Any, Any]:
    if task == "orpo":
        from trl.experimental.orpo import ORPOConfig, ORPOTrainer

        return ORPOTrainer, ORPOConfig
    if task in ("cpo", "simpo"):
        from trl.experimental.cpo import CPOConfig, CPOTrainer

        return CPOTrainer, CPOConfig
    if task == "gkd":
        from trl.experimental.gkd import GKDConfig, GKDTrainer

        return GKDTrainer, GKDConfig
    name = {"rm": "Reward", "distillation": "Distillation"}.get(task, task.upper())
    return getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")


def before_shuffle(rows: list[Any], seed: int) -> list[Any]:
    """TRL's KTO shuffles its rows, which would move the short ones of the warm-up into timed steps."""
    order = Dataset.from_dict({"index": range(len(rows))}).shuffle(seed=seed)["index"]
    return [rows[place] for _, place in sorted((index, place) for place, index in enumerate(order))]


def main(task: str, folder: Path, flags: dict[str, Any]) -> None:
    trainer_class, config_class = trainer_for(task)
    rows = [json.loads(line) for line in Path(flags["dataset"][0]).read_text().splitlines()]
    options: dict[str, Any] = {"max_length": 2048}
    extras: dict[str, Any] = {}
    if task == "grpo":
        options = {name: flags[name] for name in ("num_generations", "max_completion_length", "beta", "temperature")}
        options |= {"loss_type": "grpo", "shuffle_dataset": False}
        extras["reward_funcs"] = digit_share
    if task in ("gkd", "distillation"):
        options = {name: flags[name] for name in ("beta", "temperature")}
        options["teacher_model_init_kwargs"] = {"dtype": flags["torch_dtype"]}
        extras["teacher_model"] = flags["teacher_model"]
    if task == "gkd":
        options |= {"lmbda": flags["lmbda"], "max_new_tokens": flags["max_completion_length"], "max_length": 2048}
        rows = [{"messages": row["prompt"] + row["completion"]} for row in rows]
    if task == "distillation":
        options |= {"max_completion_length": flags["max_completion_length"], "shuffle_dataset": False}
        rows = [{"prompt": row["prompt"]} for row in rows]
    if task == "simpo":
        options["loss_type"] = "simpo"
    if "max_pixels" in flags:
        processor = AutoProcessor.from_pretrained(
            flags["model"], size={"longest_edge": math.isqrt(flags["max_pixels"])}
        )
        # A sampled placeholder would stop TRL's run. Our sampler never draws one either.
        banned = {"suppress_tokens": [processor.image_token_id]}
        options |= {"generation_kwargs": banned} if task == "grpo" else {"max_length": None}
    else:
        processor = AutoTokenizer.from_pretrained(flags["model"])
    if "gradient_checkpointing" in flags:
        options["gradient_checkpointing"] = flags["gradient_checkpointing"]
    config = config_class(
        output_dir=str(folder),
        model_init_kwargs={"dtype": flags["torch_dtype"]},
        bf16=flags["torch_dtype"] == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=flags["micro_batch_size"],
        gradient_accumulation_steps=flags["global_batch_size"] // flags["micro_batch_size"],
        max_steps=flags["train_iters"],
        learning_rate=flags["lr"],
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    if task == "kto":
        rows = before_shuffle(rows, config.seed)
    dataset = Dataset.from_list(rows)
    trainer = trainer_class(
        model=flags["model"],
        args=config,
        train_dataset=dataset.cast_column("images", List(Image())) if "images" in rows[0] else dataset,
        processing_class=processor,
        callbacks=[StepLog(folder)],
        **extras,
    )
    for flag, module in (("freeze_vit", "model.vision_model"), ("freeze_aligner", "model.connector")):
        if flags.get(flag):
            trainer.model.get_submodule(module).requires_grad_(False)
    trainer.train()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]))
