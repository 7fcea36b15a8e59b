"""Finds a model's files: in a folder, in a run's output or on the Hugging Face hub."""

import fnmatch
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from swift_megatron.errors import ModelError
from swift_megatron.models.files.tensor_files import listed_files
from swift_megatron.utils.run_names import MERGED, newest_checkpoints

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]
# The second is downloaded only in place of the first.
_MODEL_FILES = ["model*.safetensors", "pytorch_model*.bin"]
_WEIGHT_FILES = ["*.safetensors", "*model*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "megatron/*.distcp"]


class _LateBar(tqdm):
    """Shows a real download, and nothing for files that are already here."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})


def find_model(name: str, flag: str, *, weights: bool = True, revision: str | None = None) -> Path:
    """The local folder of `name`, which the user gave as `flag`. A run's folder stands for its newest checkpoint."""
    folder = _find(name, flag, _SMALL_FILES, revision)
    if weights and not Path(name).expanduser().is_dir():
        # An index may list files of any name, such as mtp.safetensors.
        listed = [path.name for path in listed_files(folder, "model.safetensors")]
        folder = _find(name, flag, [*_SMALL_FILES, _MODEL_FILES[0], *listed], revision)
        if not any(folder.glob("*.safetensors")):
            folder = _find(name, flag, _SMALL_FILES + _MODEL_FILES, revision)
    if (folder / "config.json").exists() or not (folder / "adapter_config.json").exists():
        return folder
    if (merged := folder.with_name(folder.name + MERGED)).is_dir():
        return merged
    raise ModelError(
        f"{flag} {name} holds a LoRA adapter, not a model. Give it as --adapters beside its base model, "
        f"or merge the two with `megatron export --adapters {name} --merge_lora true`."
    )


def find_adapter(name: str, flag: str) -> Path:
    folder = _find(name, flag, [*_SMALL_FILES, "adapter_model.safetensors"])
    found = (folder / "adapter_model.safetensors").exists()
    return folder if found else _find(name, flag, [*_SMALL_FILES, "adapter_model.bin"])


def holds_weights(folder: Path) -> bool:
    """In any format, readable or not."""
    return any(any(folder.glob(pattern)) for pattern in _WEIGHT_FILES)


def refuse_hub_model_without_weights(name: str, flag: str, downloaded: Path) -> None:
    """Asks for the names of the files only. A hub that does not answer refuses nothing."""
    if any(any(downloaded.glob(f"{pattern}*")) for pattern in _MODEL_FILES):
        return
    try:
        files = list_repo_files(name)
    except Exception:  # Each HTTP client that the library may use has errors of its own.
        return
    if not any(fnmatch.filter(files, pattern) for pattern in _MODEL_FILES):
        raise ModelError(
            f"{flag} {name} has no model.safetensors on the hub, and no pytorch_model.bin. Load the model in "
            "transformers and call save_pretrained."
        )


def lasting_name(name: str, folder: Path) -> str:
    """A name that finds `folder` from any directory, and after its run has saved more."""
    return str(folder.resolve()) if Path(name).expanduser().is_dir() else name


def refuse_foreign_checkpoint(folder: Path, flag: str) -> None:
    if (folder / "latest_checkpointed_iteration.txt").exists() or (folder / ".metadata").exists():
        raise ModelError(
            f"{flag} {folder} is a Megatron checkpoint of another program, which can only be read by running the "
            "code in it. Convert it with that program (in ms-swift: `megatron export --to_hf true`) and give the "
            "result as --model or --adapters."
        )


def _find(name: str, flag: str, patterns: list[str], revision: str | None = None) -> Path:
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise ModelError(f"{flag} {name} is a folder, which has no revisions. Remove {flag}_revision.")
        if not any(path.glob("*.safetensors")):
            refuse_foreign_checkpoint(path, flag)
        if (path / "config.json").exists() or (path / "adapter_config.json").exists():
            return path
        return next(iter(newest_checkpoints(path)), path)
    remedy = "Give a folder in Hugging Face format or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if path.exists() or name.startswith((".", "/", "~")):
        raise ModelError(f"{flag} {name} is not a folder. {remedy}")
    try:
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_LateBar
            )
        )
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ModelError(f"{flag} {name} is no folder, and the hub did not serve it ({cause}). {remedy}") from None
