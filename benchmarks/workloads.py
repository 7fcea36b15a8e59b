"""The rows, models and flags that the benchmarks train on."""

import json
import random
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ONLINE = ("grpo", "ppo")
Row = dict[str, Any]

# Qwen2.5-1.5B's shape.
SHAPE_1_5B = {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
}
_DENSE = {"hidden_size": 768, "num_hidden_layers": 8, "tie_word_embeddings": True}
# Models of 100M to 200M parameters, in the proportions of their published relatives. The last two are hosted.
SMALL_SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _DENSE
    | {"intermediate_size": 2688, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 256}
    | {"linear_num_key_heads": 12, "linear_num_value_heads": 12},
    "deepseek_v3": {"hidden_size": 640, "num_hidden_layers": 8, "intermediate_size": 1664, "first_k_dense_replace": 1}
    | {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 192, "kv_lora_rank": 64}
    | {"n_routed_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 192, "n_group": 4, "topk_group": 2},
    "olmo2": _DENSE | {"intermediate_size": 3072, "num_attention_heads": 6},
    "bloom": _DENSE | {"num_hidden_layers": 10, "num_attention_heads": 12},
}


def _row(task: str, question: str, answer: str, wrong: str = "", label: bool = True) -> Row:
    prompt = [{"role": "user", "content": question}]
    right, rejected = ([{"role": "assistant", "content": text}] for text in (answer, wrong))
    if task in ONLINE:
        return {"prompt": prompt}
    if task in ("sft", "kto"):
        return {"prompt": prompt, "completion": right} | ({"label": label} if task == "kto" else {})
    return {"prompt": prompt, "chosen": right, "rejected": rejected}


def gsm8k_rows(task: str, folder: Path, count: int) -> list[Row]:
    name = "gsm8k" if task in ("sft", *ONLINE) else "gsm8k_labelled" if task == "kto" else "gsm8k_pairs"
    rows = [json.loads(line) for line in (folder / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()[:count]]
    return [_row(task, row["question"], row["answer"]) for row in rows] if name == "gsm8k" else rows


def random_rows(task: str, count: int, prompt_tokens: int, answer_tokens: int) -> list[Row]:
    """Text of digits, each of which is one token."""
    rng = random.Random(0)

    def text(length: int) -> str:
        return "".join(rng.choices("0123456789", k=length))

    return [
        _row(task, text(prompt_tokens), text(answer_tokens), text(answer_tokens), index % 2 == 0)
        for index in range(count)
    ]


def task_flags(
    task: str,
    rows: list[Row],
    rows_per_step: int,
    folder: Path,
    completion_tokens: int = 64,
    warm_up: list[Row] | None = None,
) -> dict[str, Any]:
    """Flags for one pass over `rows`, after a step of short rows or `warm_up` that allocates the optimizer's state."""
    path = folder / f"{task}.jsonl"
    warm_up = warm_up or random_rows(task, rows_per_step, 2, 4)
    path.write_text("".join(json.dumps(row) + "\n" for row in warm_up + rows))
    flags = {"dataset": [str(path)], "lr": 1e-6, "global_batch_size": rows_per_step}
    flags["train_iters"] = 1 + len(rows) // rows_per_step
    if task in ONLINE:
        flags |= {"num_generations": 8, "global_batch_size": 8 * rows_per_step, "temperature": 1.0}
        flags |= {"external_plugins": [str(Path(__file__).with_name("rewards.py"))], "reward_funcs": ["digit_share"]}
        flags |= {"max_completion_length": completion_tokens}
        flags |= {"beta": 0.04} if task == "grpo" else {"num_ppo_epochs": 1}
    return flags


def random_model(folder: Path, **shape: int) -> str:
    """A Llama with random weights and a tokenizer of single bytes, so that nothing is downloaded."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.support.tokenizer import tiny_tokenizer

    # vLLM and our sampler never draw an id that the tokenizer lacks, and TRL's would.
    tokenizer = tiny_tokenizer(size=shape["vocab_size"])
    config = LlamaConfig(
        **shape, tie_word_embeddings=True, max_position_embeddings=32768, eos_token_id=tokenizer.eos_token_id
    )
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    tokenizer.save_pretrained(folder)
    return str(folder)


def small_model(folder: Path, model_type: str) -> str:
    """Random weights in one of `SMALL_SHAPES`, with SmolLM2's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **ids, **SMALL_SHAPES[model_type])
    model = AutoModelForCausalLM.from_config(config)
    print(f"{model_type}: {model.num_parameters() / 1e6:.0f}M parameters", flush=True)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
