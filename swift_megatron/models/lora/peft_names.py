"""The names of an adapter's tensors in PEFT's file."""

import re
from collections.abc import Collection

from swift_megatron.models.lora.adapter import MAGNITUDE, PEFT_PREFIX, Adapter
from swift_megatron.models.spec import ModelSpec
from swift_megatron.models.weights.mapping import end_names

# What vision-language models put before the names of their text model, now and in older releases of transformers.
_WRAPPED = re.compile(
    r"(?<=^base_model\.model\.)(language_model\.)|(?<=^base_model\.model\.model\.)(language|text)_model\."
)


def live_name(name: str, architecture: ModelSpec) -> str:
    """A checkpoint's name once transformers has loaded it: every mixture is an `mlp`, with its experts stacked."""
    return re.sub(r"\.experts\.\d+\.", ".experts.", name.replace(f".{_moe_name(architecture)}.", ".mlp."))


def _moe_name(architecture: ModelSpec) -> str:
    return architecture.experts.name if architecture.experts else "mlp"


def file_name(tensor: str, adapted: Collection[str], architecture: ModelSpec) -> str:
    """The name of one of our tensors in an adapter's file."""
    if tensor.startswith(PEFT_PREFIX):
        return tensor
    module, _, leaf = tensor.rpartition(".")
    # PEFT translates a checkpoint's names for the factors alone.
    return f"{PEFT_PREFIX}{live_name(module, architecture)}{'.base_layer' * (module in adapted)}.{leaf}"


def stored_names(adapter: Adapter, architecture: ModelSpec) -> dict[str, str]:
    """Our name for each tensor to read from an adapter's file -> its name there."""
    names, text_only = {}, not _WRAPPED.search(PEFT_PREFIX + end_names(architecture)[0])
    for stored in adapter.files.shapes:
        # PEFT also stores the frozen weight of an adapted head, and a scalar head replaces a language model's.
        if stored.endswith(".base_layer.weight") or (architecture.head == "scalar" and ".lm_head." in stored):
            continue
        name = _WRAPPED.sub("", stored) if text_only else stored
        name = name.replace(".base_layer.", ".").replace(".mlp.gate.", f".{_moe_name(architecture)}.gate.")
        name = name.replace(f"{MAGNITUDE}.weight", MAGNITUDE)
        names[name if ".lora_" in name else name.removeprefix(PEFT_PREFIX)] = stored
    return names
