"""Finds a model's files, in a folder or on the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from swift_megatron.errors import ModelError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py"]


def find_model(name: str, flag: str, *, weights: bool = True) -> Path:
    """The local folder of `name`, which the user gave as `flag`. A run's folder stands for its newest checkpoint."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _newest_checkpoint(path) or path
    remedy = "Give a folder in Hugging Face format or a hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    if path.exists() or name.startswith((".", "/", "~")):
        raise ModelError(f"{flag} {name} is not a folder. {remedy}")
    patterns = _SMALL_FILES + ["model*.safetensors", "adapter_model.safetensors"] * weights
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except (HfHubHTTPError, HFValidationError, OSError) as error:
        cause = str(error).strip().splitlines()[0]
        raise ModelError(f"{flag} {name} is no folder, and the hub did not serve it ({cause}). {remedy}") from None


def _newest_checkpoint(folder: Path) -> Path | None:
    if (folder / "config.json").exists() or (folder / "adapter_config.json").exists():
        return None
    versions = [path for path in folder.glob("v*-*") if path.name[1:].split("-")[0].isdigit()]
    for run in (folder, *sorted(versions, key=lambda path: -int(path.name[1:].split("-")[0]))):
        steps = [path for path in run.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
        if steps:
            return max(steps, key=lambda path: int(path.name.removeprefix("checkpoint-")))
    return None
