"""Turns the models and the tokenizer that `train` is given as objects into flags."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from swift_megatron.checkpoint.saved_run import SavedRun
from swift_megatron.config import TrainConfig
from swift_megatron.data.tokenize.tokenizer import load_tokenizer
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files import loaded_model
from swift_megatron.models.files.loaded_model import Files
from swift_megatron.models.files.locate import find_model

# For each model, the copies that its runs started from. A run changes the model, and can still be resumed with it.
_starts: weakref.WeakKeyDictionary[Any, set[tuple[str, int]]] = weakref.WeakKeyDictionary()


def with_stored_models(
    config: TrainConfig, processing_class: Any, saved: SavedRun | None
) -> tuple[TrainConfig, list[str]]:
    """A config that names only folders, and notes for the user. `saved` is what the run resumes."""
    models: Mapping[str, Any] = config.loaded_models
    for flag, model in models.items():
        loaded_model.require_plain(model, flag)
    given = {} if processing_class is None else loaded_model.files_of(processing_class)
    if config.mcore_model and (given or "model" in models):
        raise ConfigError(
            "--mcore_model has its own weights and tokenizer. Drop it, or the loaded model and processing_class. "
            "To resume a run, use resume_from_checkpoint."
        )
    output = Path(config.output_dir).expanduser()
    flags: dict[str, Any] = {"output_dir": config.output_dir}
    notes = [
        f"The loaded {flag} has a hook or a patched forward on {places[0]}, which this run does not call."
        for flag, model in models.items()
        if (places := loaded_model.added_code(model))
    ]
    if given and (config.adapters or config.mcore_adapter):
        notes.append("processing_class: no effect if the adapter's folder has a tokenizer, which comes first.")
    if (policy := models.get("model")) is not None:
        given = _required(loaded_model.files_beside(policy, given), "model")
        flags["model"] = _store_policy(config, policy, given, saved)
        if config.tuner_type == "full" and (frozen := loaded_model.frozen_prefixes(policy)):
            flags["freeze_parameters"] = [*config.freeze_parameters, *frozen]
            notes.append("The model's parameters with requires_grad=False are added to --freeze_parameters.")
    elif given and not _is_own_tokenizer(config, processing_class):
        flags["model"] = loaded_model.link_model(find_model(config.model, "--model"), given, output)
    for flag, model in models.items():
        if flag != "model":
            # A teacher may have more tokens than the student.
            files = loaded_model.files_beside(model, given if flag == "ref_model" else {})
            files = files if "tokenizer_config.json" in files else loaded_model.files_beside(model, given)
            flags[flag] = loaded_model.store_model(model, _required(files, flag), output, flag)
    return config.replace(**flags), notes


def _store_policy(config: TrainConfig, model: Any, files: Files, saved: SavedRun | None) -> str:
    if config.rope_scaling:
        raise ConfigError("--rope_scaling would not reach the loaded model. Load it with that rope in its config.")
    starts, tokenizer = _starts.setdefault(model, set()), hash(frozenset(files.items()))
    if saved and (origin := saved.state["origin"]["model"], tokenizer) in starts:
        return str(origin)
    folder = str(loaded_model.store_model(model, files, Path(config.output_dir).expanduser(), "model").resolve())
    starts.add((folder, tokenizer))
    return folder


def _required(files: Files, flag: str) -> Files:
    if "tokenizer_config.json" not in files:
        raise ModelError(f"{flag} was not loaded from a folder with a tokenizer. Give train() a processing_class.")
    return files


def _is_own_tokenizer(config: TrainConfig, tokenizer: Any) -> bool:
    """Then the run, and any adapter that it saves, can name the model as the user did."""
    if not getattr(tokenizer, "is_fast", False):
        return False
    folder = find_model(config.model, "--model", weights=False)
    try:
        own = load_tokenizer(config.replace(new_special_tokens=[]), folder)
    except ModelError:
        return False
    described = [
        (each.is_fast and each.backend_tokenizer.to_str(), each.chat_template, each.special_tokens_map)
        for each in (own, tokenizer)
    ]
    return described[0] == described[1]
