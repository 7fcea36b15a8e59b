"""Writes a model as transformers reads it, or its adapter as PEFT does. Both are collective."""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from swift_megatron.models.files.description import GENERATION_CONFIG, PROCESSOR_FILES, PROCESSOR_TEMPLATE, write_json
from swift_megatron.models.files.model_config import classifier_name, text_keys, without_quantisation
from swift_megatron.models.files.tokenizer_files import keeps_template, save_tokenizer
from swift_megatron.models.labels import config_keys, write_labels
from swift_megatron.models.model import ShardedModel
from swift_megatron.models.weights.full_tensors import ConvertedGather, MergedWeights

_DTYPE_KEYS = ("dtype", "torch_dtype")
_TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def save_model(model: ShardedModel, tokenizer: Any, folder: Path, *, weights: bool = True) -> None:
    """Any adapter is merged in. Without `weights`, only what describes the model is written."""
    if weights:
        MergedWeights(model).save_with_untrained(folder)
    elif model.source.form:
        MergedWeights(model, only=model.source.form.mtp | model.source.form.tower).save_beside_shards(folder)
    if model.topology.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        save_description(model, tokenizer, folder)


def save_description(model: ShardedModel, tokenizer: Any, folder: Path) -> None:
    """Everything but the weights. The config keeps its source's keys, so that the source's readers read it alike."""
    architecture, description = model.architecture, model.source.description
    config = without_quantisation(description.json("config.json"))
    text, dtype = text_keys(config), str(model.dtype).removeprefix("torch.")
    config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS, dtype)
    text |= {key: dtype for key in _DTYPE_KEYS if key in text}
    # Where the key ties more than the two ends, it stays. transformers still parts two stored matrices that differ.
    if not (model.source.form and model.source.form.skeleton.ties_inner_weights):
        config["tie_word_embeddings"] = text["tie_word_embeddings"] = architecture.tied
    vocab_key = architecture.hf_config.attribute_map.get("vocab_size", "vocab_size")
    declared = architecture.hf_config.get_text_config().vocab_size
    # A hosted type's head may have fewer rows than its embedding, and then a key of its own.
    if added := architecture.vocab_size - getattr(architecture, "built_vocab_size", declared):
        text[vocab_key] = declared + added
        config |= {vocab_key: declared + added} if vocab_key in config else {}
        text |= {key: text[key] + added for key in ("unpadded_vocab_size", "output_vocab_size") if text.get(key)}
    if architecture.head == "scalar":
        source_config = model.source.config
        name = classifier_name(source_config)
        name = name or type(source_config).__name__.removesuffix("Config") + "ForSequenceClassification"
        if config.get("architectures") != [name]:
            config.pop("num_labels", None)
            config |= {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        if model.source.labels:
            config |= config_keys(model.source.labels)
        config["pad_token_id"] = text["pad_token_id"] = _with_distinct_padding(tokenizer).pad_token_id
    if mtp := architecture.trained_mtp:
        # transformers also knows the count by the second name.
        for key in (mtp.count_key, *text.keys() & {"num_mtp_layers"}):
            text[key] = max(text.get(key) or 0, len(mtp.layers))
    write_json(folder / "config.json", config)
    _save_processor(model, folder)
    # It would hide a template that the run trained with from the processor, and so from vLLM.
    if PROCESSOR_TEMPLATE in description.files and keeps_template(tokenizer, description):
        description.copy_to(folder, PROCESSOR_TEMPLATE)
    if "auto_map" in config:
        description.copy_to(folder, "*.py")
    _save_text_settings(model, tokenizer, folder)


def save_adapter(model: ShardedModel, tokenizer: Any, folder: Path, *, weights: bool = True) -> None:
    tensors = ConvertedGather(
        model.trainable_shards, model.topology, model.source.adapter_conversions(), model.peft_name
    )
    if weights:
        tensors.save(folder, "adapter_model")
    if model.topology.is_main:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "adapter_config.json", model.source.peft_config())
        if (labels := model.source.labels) and labels.problem_type:
            write_labels(labels, folder)
        if model.architecture.vision:
            _save_processor(model, folder)
        _save_text_settings(model, tokenizer, folder)


def _save_processor(model: ShardedModel, folder: Path) -> None:
    """With the pixel limits of this run, or else of the run that made the adapter."""
    source, vision = model.source, model.architecture.vision
    source.description.copy_to(folder, *PROCESSOR_FILES)
    if vision and vision.processor:
        vision.processor.save_limits(folder)
    elif source.adapter:
        source.adapter.description.copy_to(folder, *PROCESSOR_FILES)


def _save_text_settings(model: ShardedModel, tokenizer: Any, folder: Path) -> None:
    source, scalar = model.source, model.architecture.head == "scalar"
    description = source.tokenizer_source(source.adapter)
    save_tokenizer(_with_distinct_padding(tokenizer) if scalar else tokenizer, description, folder)
    if not scalar:
        _save_generation_config(model, tokenizer, folder)


def _save_generation_config(model: ShardedModel, tokenizer: Any, folder: Path) -> None:
    """`generate` must stop at the end tokens that this run taught, and at those that its starting adapter did."""
    source, description = model.source, model.source.description
    description.copy_to(folder, GENERATION_CONFIG)
    # Without the file, transformers takes these from the model's config.
    implied = {key: getattr(model.architecture.hf_config, key, None) for key in _TOKEN_KEYS}
    generation = description.json(GENERATION_CONFIG) if GENERATION_CONFIG in description.files else implied
    declared = _ids(generation.get("eos_token_id"))
    inherited = source.adapter and source.adapter.description.json(GENERATION_CONFIG).get("eos_token_id")
    taught = _ids(inherited) + _ids(list(getattr(tokenizer, "trained_end_token_ids", [])))
    if taught and (GENERATION_CONFIG not in description.files or not set(taught) <= set(declared)):
        # With this mark, transformers may rebuild the settings from the model's config.
        generation.pop("_from_model_config", None)
        generation["eos_token_id"] = list(dict.fromkeys(declared + taught))
        write_json(folder / GENERATION_CONFIG, {key: value for key, value in generation.items() if value is not None})


def _ids(value: Any) -> list[int]:
    return [] if value is None else np.atleast_1d(value).astype(int).tolist()


def _with_distinct_padding(tokenizer: Any) -> Any:
    """transformers scores the last token that is not padding, so padding must differ from a completion's end."""
    if tokenizer.pad_token_id not in (None, tokenizer.eos_token_id):
        return tokenizer
    spare = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content != tokenizer.eos_token]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = spare[0] if spare else None
    return tokenizer
