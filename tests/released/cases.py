"""The runs whose results the first release stored. This module works under that release and under today's code."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.released import program
from tests.support.ranks import run_ranks

STORED = Path(__file__).parents[1] / "fixtures" / "released"
TASKS = ("pt", "sft", "dpo", "kto", "orpo", "simpo", "cpo", "rm", "grpo", "ppo")
_ONLINE = {
    "external_plugins": [str(Path(__file__).with_name("plugin.py"))],
    "reward_funcs": ["low_ids"],
    "max_completion_length": 6,
    "num_generations": 4,
}
_OPTIONAL_LOG_KEYS = {"log_entropy": True, "log_kl": True, "log_rollout_offpolicy_metrics": True}
_REWARDS = ["low_ids", "bookkeeping", "odd_ids", "first_id", "high_ids", "format", "repetition", "soft_overlong"]

# Each case is a task, its rows, its model and further flags.
PROGRAM = {
    "every_hook": ("every_hook", "pairs", "llama", {"loss_type": ["ipo"], "beta": 0.3}),
    "without_reference": ("without_reference", "pairs", "llama", {}),
    "by_keyword": ("sft", "completions", "by_keyword", {"moe_aux_loss_coeff": 0.01, "moe_z_loss_coeff": 0.001}),
    "by_position": ("sft", "completions", "by_position", {}),
    "rewards": ("grpo", "prompts", "llama", _ONLINE | {"reward_funcs": _REWARDS, "soft_cache_length": 3}),
}
BUILT_IN = {
    "pt": ("pt", "texts", "llama", {}),
    "sft": ("sft", "completions", "llama", {}),
    "dpo": ("dpo", "pairs", "llama", {"rpo_alpha": 0.5}),
    "kto": ("kto", "labelled", "llama", {}),
    **{task: (task, "pairs", "llama", {}) for task in ("orpo", "simpo", "cpo", "rm")},
    "grpo": ("grpo", "prompts", "llama", _ONLINE | _OPTIONAL_LOG_KEYS | {"num_iterations": 2}),
    "grpo-masked": (
        *("grpo", "prompts", "llama"),
        _ONLINE
        | {"dynamic_sample": True, "top_entropy_quantile": 0.5, "off_policy_sequence_mask_delta": 0.1}
        | {"rollout_importance_sampling_mode": "token_truncate", "loss_type": ["cispo"]},
    ),
    "ppo": ("ppo", "prompts", "llama", _ONLINE | _OPTIONAL_LOG_KEYS),
}
# A rollout feeds four steps. Step 3 is in its second pass, and step 5 needs the next rollout.
SAVED_STEP, LAST_STEP = 3, 6
_REUSED = _ONLINE | {"steps_per_generation": 2, "train_iters": LAST_STEP, "dataset_shuffle": True, "val_dataset": []}
_LORA = {"tuner_type": "lora", "lora_rank": 2, "target_modules": ["linear_proj"], "merge_lora": False}
MID_ROLLOUT = {
    "grpo": ("grpo", "prompts", "llama", _REUSED | {"num_iterations": 2}),
    "ppo": ("ppo", "prompts", "llama", _REUSED | _LORA | {"num_ppo_epochs": 2, "lora_dropout": 0.0}),
}


def _shapes(hybrid):
    layer = {f"self_attn.{name}_proj.weight": (8, 8) for name in "qkvo"}
    layer |= {"input_layernorm.weight": (8,), "post_attention_layernorm.weight": (8,)}
    if hybrid:
        layer |= {f"self_attn.{name}_proj.bias": (8,) for name in "qkv"}
        layer |= {f"self_attn.{name}_norm.weight": (4,) for name in "qk"} | {"mixture.gate.weight": (3, 8)}
        layer |= {f"mixture.experts.{n}.{name}.weight": (8, 8) for n in range(3) for name in ("gate", "up", "down")}
    else:
        layer |= {f"mlp.{name}_proj.weight": (8, 8) for name in ("gate", "up", "down")}
    shapes = {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return shapes | {"model.embed_tokens.weight": (288, 8), "model.norm.weight": (8,)}


def _write_model(folder, model_type):
    """NumPy's RandomState is frozen, so these weights follow no release of torch or transformers."""
    shutil.copytree(STORED.with_name("format_v1") / "base", folder)
    config = {"model_type": model_type, "vocab_size": 288, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "tie_word_embeddings": True}
    config |= {"max_position_embeddings": 512, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "eos_token_id": 2}
    if model_type != "llama":
        config |= {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 5, "biased": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {
        name: 0.3 * np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape) + ("norm" in name)
        for name, shape in _shapes(model_type != "llama").items()
    }
    save_file({name: each.astype("float32") for name, each in tensors.items()}, folder / "model.safetensors")


def _row(kind, index):
    texts = ["abcdefgh0123"[index % 5 :][: 1 + (index * step) % 7] for step in (1, 2, 3)]
    prompt = [{"role": "user", "content": f"{index}{texts[0]}"}]
    first, second = ([{"role": "assistant", "content": text}] for text in (texts[1], texts[2] + "?"))
    return {
        "texts": {"text": " ".join(texts)},
        "completions": {"prompt": prompt, "completion": first},
        "pairs": {"prompt": prompt, "chosen": first, "rejected": second},
        "labelled": {"prompt": prompt, "completion": first, "label": index % 3 != 1},
        "prompts": {"prompt": prompt, "level": index % 3},
    }[kind]


def flags_of(case, folder, output):
    """Also writes the case's model and rows into `folder`."""
    task, rows, model, flags = case
    if not (folder / model).exists():
        _write_model(folder / model, model)
    for name, indices in ((rows, range(16)), (f"{rows}-held-out", range(16, 20))):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(_row(rows, index)) + "\n" for index in indices))
    return {
        "task": task,
        "model": str(folder / model),
        "dataset": [str(folder / f"{rows}.jsonl")],
        "val_dataset": [str(folder / f"{rows}-held-out.jsonl")],
        "output_dir": str(folder / output),
        "torch_dtype": "float32",
        "global_batch_size": 8,
        "micro_batch_size": 2,
        "train_iters": 2,
        "lr": 1e-2,
        # Adam turns a rounding error in a gradient near 0 into a full-size update unless epsilon outweighs it.
        "adam_eps": 1e-4,
        "dataset_shuffle": False,
        "logging_steps": 1,
        "add_version": False,
        "report_to": [],
    } | flags


def logs_of(cases, folder):
    runs = [flags_of(case, folder, f"run-{name}") | {"save_strategy": "no"} for name, case in cases.items()]
    return dict(zip(cases, run_ranks(1, program.main, runs)[0], strict=True))


def resume(name, folder, world=1, **layout):
    """Goes on from the stored checkpoint. Returns the log lines and the folder of the last checkpoint."""
    checkpoint = shutil.copytree(STORED / name / f"checkpoint-{SAVED_STEP}", folder / "moved")
    flags = flags_of(MID_ROLLOUT[name], folder, "resumed") | {"resume_from_checkpoint": str(checkpoint)} | layout
    return run_ranks(world, program.main, [flags])[0][0], folder / "resumed" / f"checkpoint-{LAST_STEP}"
