"""Writes a model as transformers reads it, or its adapter as PEFT does. Both are collective."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from swift_megatron.models.model import ShardedModel
from swift_megatron.models.whole_tensors import MergedWeights, WholeTensors


def save_model(model: ShardedModel, tokenizer: Any, folder: Path, *, weights: bool = True) -> None:
    """Any adapter is merged in. Without `weights`, only what describes the model is written."""
    if weights:
        MergedWeights(model).save(folder)
    if model.topology.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        save_description(model, tokenizer, folder)


def save_description(model: ShardedModel, tokenizer: Any, folder: Path) -> None:
    """Everything but the weights: config, generation config and tokenizer."""
    architecture = model.architecture
    config = copy.deepcopy(architecture.hf_config)
    config.dtype, config.tie_word_embeddings, config.vocab_size = (
        model.dtype,
        architecture.tied,
        architecture.vocab_size,
    )
    generation = model.recipe.folder / "generation_config.json"
    if architecture.head == "scalar":
        config.architectures = [type(config).__name__.removesuffix("Config") + "ForSequenceClassification"]
        config.num_labels = 1
        tokenizer = _with_distinct_padding(tokenizer)
        config.pad_token_id = tokenizer.pad_token_id
    elif generation.exists():
        shutil.copyfile(generation, folder / generation.name)
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_adapter(model: ShardedModel, tokenizer: Any, folder: Path, *, weights: bool = True) -> None:
    tensors = WholeTensors(model.trainable_pieces, model.topology, model.peft_name)
    if weights:
        tensors.save(folder, "adapter_model")
    if model.topology.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "adapter_config.json").write_text(json.dumps(model.recipe.peft_config(), indent=2))
        scalar = model.architecture.head == "scalar"
        (_with_distinct_padding(tokenizer) if scalar else tokenizer).save_pretrained(folder)


def _with_distinct_padding(tokenizer: Any) -> Any:
    """transformers scores the last token that is not padding, so padding must differ from the end of an answer."""
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        return tokenizer
    spare = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content != tokenizer.eos_token]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = spare[0] if spare else None
    return tokenizer
