"""Small random models of each family, and seeded rows of uneven length."""

import copy
import json
import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokenizer import tiny_tokenizer

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILY_OPTIONS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 7},
    "qwen2": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {**_EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [1]},
    "gemma3_text": {
        "head_dim": 16,
        "query_pre_attn_scalar": 7,
        "final_logit_softcapping": 1.5,
        "sliding_window": 7,
        "sliding_window_pattern": 2,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0},
        },
    },
}
# A file is named after a `model_type`, with "-variant" where one config cannot hold every option.
FAMILY_FILES = {
    path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).with_name("families").glob("*.json"))
}


def text_sizes(tokenizer):
    """The vocabulary is odd, so TP pads it, and larger than the tokenizer's."""
    return {
        "vocab_size": len(tokenizer) + 3 + len(tokenizer) % 2,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    }


def save_tiny_model(folder, family="llama", seed=0, **options):
    tokenizer = tiny_tokenizer()
    sizes = text_sizes(tokenizer) | {"initializer_range": 0.1}
    torch.manual_seed(seed)
    keys = copy.deepcopy(sizes | (FAMILY_OPTIONS | FAMILY_FILES).get(family, {}) | options)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family.partition("-")[0], **keys))
    with torch.no_grad():
        # Norms of all ones and biases of all zeros would hide a mixed-up tensor.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        if family not in FAMILY_OPTIONS:
            _move_off_neutral(model)
    if model.config.model_type == "gpt_oss":
        # transformers 5.17 clamps at 7 whatever the config says.
        model.config.swiglu_limit = model.model.layers[0].mlp.experts.limit
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _move_off_neutral(model):
    buffers = dict(model.named_buffers())
    for name, tensor in model.state_dict().items():
        if name.endswith(("A_log", "dt_bias")):
            # A slow decay, so that state which leaks between sequences shows.
            tensor.uniform_(-2.0, 0.0)
        elif tensor.is_floating_point() and (name in buffers or (tensor.dim() > 1 and tensor.std() == 0)):
            tensor.add_(0.1 * torch.randn_like(tensor))


def make_rows(task, count=24, seed=0):
    """TRL's conversational rows for `task`, with answers of about 1, 3, 9 and 27 tokens."""
    rng = random.Random(seed)

    def turn(role, length):
        return [{"role": role, "content": "".join(rng.choices("abcdefgh0123", k=length))}]

    def row(index):
        prompt, answer = turn("user", rng.randint(2, 9)), turn("assistant", 3 ** (index % 4))
        if task in ("grpo", "ppo"):
            return {"prompt": prompt}
        if task in ("sft", "gkd"):
            return {"prompt": prompt, "completion": answer}
        if task == "kto":
            return {"prompt": prompt, "completion": answer, "label": index % 3 != 1}
        return {"prompt": prompt, "chosen": answer, "rejected": turn("assistant", rng.randint(4, 8))}

    return [row(index) for index in range(count)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
