"""Saves a model or a tokenizer that is in memory, so that a run reads it like any other.

The copy lies in `--output_dir` and stays: adapters name it as their base, and a resumed run reads it again. It is named
after its contents, so equal objects share one.
"""

import contextlib
import copy
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files.description import (
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    TOKENIZER_TEMPLATE,
    VOCABULARY_FILES,
)
from swift_megatron.models.files.locate import find_model
from swift_megatron.parallel.collectives import require_equal
from swift_megatron.reporting.startup import waiting_for
from swift_megatron.utils.system import DISK_REMEDY, os_errors_as, sync

_COPY_PREFIX = "initial-model-"
_LINKS_PREFIX = "linked-model-"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "tokenization_*.py"),
    *(TOKENIZER_TEMPLATE, PROCESSOR_TEMPLATE, *VOCABULARY_FILES),
)
# They say where a config came from, or are filled in by saving it.
_INCIDENTAL_KEYS = ("_name_or_path", "architectures", "dtype", "_from_model_config")
# Files by their paths within a model's folder.
Files = dict[str, bytes]


def require_plain(model: Any, flag: str) -> None:
    """Only the config and the tensors are taken over, so nothing else may shape what the model computes."""
    if getattr(model, "peft_config", None):
        raise ModelError(
            f"{flag} is a PEFT model, or get_peft_model has changed it. Give the base model, with tuner_type='lora' "
            "for a new adapter or adapters=<folder> for a saved one; or give model.merge_and_unload()."
        )
    kind = type(model)
    if not isinstance(model, transformers.PreTrainedModel):
        raise ModelError(
            f"{flag} is a {kind.__name__}. Give a transformers model without a wrapper, a folder or an id."
        )
    if getattr(model, "is_quantized", False):
        raise ModelError(f"{flag} is quantised in memory. Load it without quantisation, or give its folder or hub id.")
    if missing := next((name for name, each in model.named_parameters() if each.is_meta), None):
        raise ModelError(f"{flag} has no values for {missing}, which is on the meta device. Load all of its weights.")
    remedy = "Only a model's config and weights are taken over, so that code would not run."
    if not kind.__module__.startswith("transformers"):
        raise ModelError(
            f"{flag} is a {kind.__name__}, which is no class of transformers. {remedy} Give its base class."
        )
    if model.base_model is model:
        raise ModelError(f"{flag} is a {kind.__name__}, which has no head. Load it with AutoModelForCausalLM.")
    with torch.device("meta"):
        built = dict(kind(copy.deepcopy(model.config)).named_modules(remove_duplicate=False))
    own = dict(model.named_modules(remove_duplicate=False))
    for name in (name for name in own | built if type(own.get(name)) is not type(built.get(name))):
        found, wanted = (type(each[name]).__name__ if name in each else "nothing" for each in (own, built))
        raise ModelError(
            f"{flag} has {found} as {name}, where its config describes {wanted}. {remedy} Make the two agree."
        )


def added_code(model: Any) -> list[str]:
    """The modules and parameters that the user has given a hook or another `forward`, which a run does not call."""
    added = {name: [*(each._backward_hooks or {}).values()] for name, each in model.named_parameters()}
    for name, each in model.named_modules():
        hooks = (each._forward_pre_hooks, each._forward_hooks, each._backward_pre_hooks, each._backward_hooks)
        added[name or "the model itself"] = [hook for kind in hooks for hook in kind.values()]
        # accelerate wraps `forward` to move its inputs between devices.
        if "forward" in vars(each) and not hasattr(each, "_hf_hook"):
            added[name or "the model itself"].append(each.forward)
    return [name for name, functions in added.items() if not all(map(_is_of_transformers, functions))]


def _is_of_transformers(function: Any) -> bool:
    """It adds hooks of its own, to collect outputs and for gradient checkpointing."""
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def frozen_prefixes(model: Any) -> list[str]:
    """The text model's parameters that need no gradient, as values of `--freeze_parameters`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if getattr(model.config, "vision_config", None) is not None:
        # The tower and the aligner have flags of their own.
        text = {*map(id, model.get_decoder().parameters()), id(getattr(model.get_output_embeddings(), "weight", None))}
        frozen = [name for name, each in parameters.items() if not each.requires_grad and id(each) in text]
    else:
        frozen = [name for name, each in parameters.items() if not each.requires_grad]

    def prefixes(name: str) -> list[str]:
        return [name[: at + 1] for at, letter in enumerate(name) if letter == "."] + [name]

    # Whole modules, as the names within them may differ in the files, as those of experts do.
    trained = {prefix for name in parameters.keys() - set(frozen) for prefix in prefixes(name)}
    return list(dict.fromkeys(next(each for each in prefixes(name) if each not in trained) for name in frozen))


def files_of(processing_class: Any) -> Files:
    if not isinstance(processing_class, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin):
        raise ModelError(f"processing_class is a {type(processing_class).__name__}. Give a tokenizer or a processor.")
    with tempfile.TemporaryDirectory() as name:
        processing_class.save_pretrained(name)
        paths = filter(Path.is_file, Path(name).rglob("*"))
        files = {str(path.relative_to(name)): path.read_bytes() for path in paths}
    if "tokenizer.json" in files:
        # The last call of a tokenizer leaves its padding and truncation behind.
        pipeline = json.loads(files["tokenizer.json"]) | {"padding": None, "truncation": None}
        files["tokenizer.json"] = json.dumps(pipeline, ensure_ascii=False).encode()
    return files


def files_beside(model: Any, given: Files) -> Files:
    """`given`, and what it lacks of the tokenizer and the processor in the folder that the model was loaded from."""
    wanted = [*(() if given else _TOKENIZER_FILES)]
    if getattr(model.config, "vision_config", None) is not None and not _matching(given, PROCESSOR_FILES):
        wanted += PROCESSOR_FILES
    if not (wanted and model.name_or_path):
        return given
    local = Path(model.name_or_path).expanduser().is_dir()
    try:
        revision = None if local else getattr(model.config, "_commit_hash", None)
        folder = find_model(model.name_or_path, "model", weights=False, revision=revision)
    except ModelError:
        return given
    return {path.name: path.read_bytes() for each in wanted for path in folder.glob(each)} | given


def store_model(model: Any, files: Files, output: Path, flag: str) -> Path:
    """The folder that holds the model and `files`."""
    waiting_for(f"Taking the fingerprint of the loaded {flag}")
    digest = hashlib.sha256(type(model).__name__.encode())
    for config in filter(None, (model.config, getattr(model, "generation_config", None))):
        digest.update(json.dumps(_essential(config.to_dict()), sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    def write(folder: Path) -> None:
        waiting_for(f"Saving the loaded {flag} in {output}")
        try:
            with no_progress_bars():
                model.save_pretrained(folder)
        except Exception as error:  # transformers and safetensors raise many types.
            raise ModelError(f"{flag} cannot be saved in {output}: {str(error).strip()}") from error

    return _store(output / f"{_COPY_PREFIX}{_digest(files, digest.digest())}", files, write)


def link_model(source: Path, files: Files, output: Path) -> Path:
    """A folder with `files` in place of the tokenizer in `source`, and links to the rest."""
    source = source.resolve()
    names = [path.name for path in source.iterdir()]
    replaced = _TOKENIZER_FILES + (PROCESSOR_FILES if _matching(files, PROCESSOR_FILES) else ())
    kept = sorted(set(names) - {*_matching(names, replaced), *(Path(name).parts[0] for name in files)})

    def write(folder: Path) -> None:
        for name in kept:
            (folder / name).symlink_to(source / name)

    return _store(output / f"{_LINKS_PREFIX}{_digest(files, ascii([source, kept]).encode())}", files, write)


@contextlib.contextmanager
def no_progress_bars() -> Iterator[None]:
    logging = transformers.utils.logging
    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()


def _store(folder: Path, files: Files, write: Callable[[Path], None]) -> Path:
    folder = folder.absolute()
    # Once there is a process group, transformers saves on rank 0 alone.
    if not dist.is_initialized() or dist.get_rank() == 0:
        with os_errors_as(ConfigError, f"--output_dir {folder.parent} cannot be used", DISK_REMEDY):
            _write_once(folder, files, write)
    if dist.is_initialized() and dist.get_world_size() > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        require_equal({"weights, config or tokenizer": folder.name})
    return folder


def _write_once(folder: Path, files: Files, write: Callable[[Path], None]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = folder.with_name(f".{folder.name}.{uuid.uuid4().hex}.partial")
    with (folder.parent / ".model.lock").open("ab") as lock:
        # Without locks, several ranks write and the first to finish counts.
        with contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        if folder.exists():
            return
        try:
            partial.mkdir()
            write(partial)
            for name, content in files.items():
                (partial / name).parent.mkdir(exist_ok=True)
                (partial / name).write_bytes(content)
            for path in (path for path in partial.rglob("*") if not path.is_symlink()):
                sync(path)
            partial.rename(folder)
        except OSError:
            if not folder.exists():
                raise
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _digest(files: Files, start: bytes) -> str:
    parts = [(name, hashlib.sha256(files[name]).hexdigest()) for name in sorted(files)]
    return hashlib.sha256(start + ascii(parts).encode()).hexdigest()[:16]


def _essential(keys: Any) -> Any:
    if not isinstance(keys, dict):
        return keys
    return {str(key): _essential(value) for key, value in keys.items() if key not in _INCIDENTAL_KEYS}


def _matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    return [name for name in names if any(Path(name).match(each) for each in patterns)]
