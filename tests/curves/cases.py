"""Whole runs of every objective, on a dense model and a mixture of experts. Running this module stores their logs.

Store them again only for a change that is meant to alter numbers: `python -m tests.curves.cases`.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import swift_megatron
from tests.checkpoint.support import log
from tests.support.models import make_rows, save_tiny_model, write_rows
from tests.support.ranks import run_ranks
from tests.support.training import make_config

STORED = Path(__file__).parents[1] / "fixtures" / "curves"
MODELS = {"dense": "qwen3", "moe": "qwen2_moe"}
_REUSED = {"steps_per_generation": 2, "num_iterations": 2}
# A case's name starts with its task.
CASES = {
    "pt": {},
    "sft": {},
    "sft-lora-packed": {"tuner_type": "lora", "packing": True, "max_length": 64, "global_batch_size": 2},
    "dpo": {},
    "dpo-inline-mixed": {
        "reference_pass": "inline",
        "loss_type": ["ipo", "robust"],
        "label_smoothing": 0.1,
        "rpo_alpha": 0.5,
    },
    "dpo-lora-precomputed": {"tuner_type": "lora", "precompute_ref_log_probs": True},
    "kto": {},
    "orpo": {},
    "simpo": {},
    "cpo": {},
    "rm": {},
    "grpo": {"log_entropy": True},
    "grpo-bnpo-reused": {"loss_type": ["bnpo"], "delta": 1.1, "top_entropy_quantile": 0.5} | _REUSED,
    "grpo-dapo-filtered": {"loss_type": ["dapo"], "beta": 0.0, "dynamic_sample": True} | _REUSED,
    "grpo-dr_grpo-rloo": {"loss_type": ["dr_grpo"], "advantage_estimator": "rloo", "kl_in_reward": True},
    "grpo-cispo-corrected": {"loss_type": ["cispo"], "rollout_importance_sampling_mode": "token_truncate"} | _REUSED,
    "grpo-sapo": {"loss_type": ["sapo"], "entropy_coef": 0.01} | _REUSED,
    "grpo-gspo-lora": {"importance_sampling_level": "sequence", "tuner_type": "lora"} | _REUSED,
    "ppo": {"num_ppo_epochs": 2},
}


def _save_model(folder, family):
    """NumPy's RandomState is frozen, so these weights follow no release of torch or transformers."""
    path = save_tiny_model(folder, family, num_hidden_layers=2) / "model.safetensors"
    tensors = {}
    for name, tensor in load_file(path).items():
        noise = 0.1 * np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tensor.shape)
        tensors[name] = torch.tensor(noise + ("norm" in name), dtype=torch.float32)
    save_file(tensors, path, {"format": "pt"})
    return folder


def _rows(task, count, seed):
    if task == "pt":
        return [
            {"text": "".join(turn["content"] for turn in row["prompt"] + row["completion"])}
            for row in make_rows("sft", count, seed)
        ]
    return make_rows(task, count, seed)


def _train_each(configs):
    return [log(swift_megatron.train(config)) for config in configs]


def curves(kind, cases, folder):
    """The log lines of six steps and an evaluation, for each case."""
    model, configs = _save_model(folder / "model", MODELS[kind]), []
    for case in cases:
        task = case.split("-")[0]
        rows = write_rows(folder / f"{case}.jsonl", _rows(task, 24, 0))
        held_out = write_rows(folder / f"{case}-held-out.jsonl", _rows(task, 3, 1))
        flags = {"train_iters": 6, "val_dataset": [str(held_out)], "output_dir": str(folder / case)}
        if kind == "moe":
            flags["moe_aux_loss_coeff"] = 0.01
        configs.append(make_config(task, model, rows, **flags | CASES[case]))
    return dict(zip(cases, run_ranks(1, _train_each, configs)[0], strict=True))


def stored_curves(kind):
    lines = [json.loads(line) for line in (STORED / f"{kind}.jsonl").read_text().splitlines()]
    return {case: [line["log"] for line in lines if line["case"] == case] for case in CASES}


def _store():
    STORED.mkdir(exist_ok=True)
    for kind in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            runs = curves(kind, list(CASES), Path(folder))
        lines = [json.dumps({"case": case, "log": line}) + "\n" for case, run in runs.items() for line in run]
        (STORED / f"{kind}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    _store()
