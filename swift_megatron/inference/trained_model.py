"""What a model, an adapter, a checkpoint or a run's folder says about how it is to be run. Imports no torch."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift_megatron.checkpoint.adapter_origin import AdapterOrigin
from swift_megatron.checkpoint.saved_run import STATE_FILE
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files.locate import find_adapter, find_model
from swift_megatron.models.files.manifest import Manifest
from swift_megatron.models.lora.adapter import Adapter
from swift_megatron.utils.run_names import MERGED, newest_checkpoints

_ADAPTER_CONFIG = "adapter_config.json"
# What shaped a run's prompts beside its saved template. Never a flag that runs code: only a command may give those.
_PROMPT_FLAGS = ("system", "use_chat_template", "enable_thinking", "preserve_thinking", "response_prefix", "stop_words")
# A whole model has these in its own files.
_ADAPTER_FLAGS = ("lora_dtype", "mtp_num_layers", "mtp_shared_weights")


@dataclass(frozen=True)
class TrainedModel:
    """Attributes:
    model, adapter: The values of `--model` and `--adapters`, with a run's folder resolved to one checkpoint.
    flags: Those of its training that still hold, unless the command gives others.
    task: What it was trained with, if that is known.
    scorer: "rm" or "seq_cls" if it gives scores in place of text.
    step: The checkpoint's, or 0.
    """

    model: str
    adapter: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)
    task: str | None = None
    scorer: str | None = None
    step: int = 0

    @classmethod
    def find(cls, model: str | None, adapter: str | None) -> "TrainedModel":
        """`model` may name an adapter, whose base model is then found too."""
        model = model and _newest(model)
        if model and not adapter and _holds_only_adapter(Path(model)):
            model, adapter = None, model
        if adapter:
            return cls._of_adapter(model, find_adapter(adapter, "--adapters"))
        if not model:
            raise ConfigError("--model is missing. Give a model, an adapter, a checkpoint or a run's folder.")
        folder = find_model(model, "--model", weights=False)
        state = _run_state(folder.with_name(folder.name.removesuffix(MERGED)) if folder.name else folder)
        return cls._of_run(state, model, None, {}, _scorer(_json(folder / "config.json")))

    @classmethod
    def _of_adapter(cls, model: str | None, folder: Path) -> "TrainedModel":
        Adapter.read(folder, "--adapters")
        peft, origin, state = _json(folder / _ADAPTER_CONFIG), AdapterOrigin.read(folder), _run_state(folder)
        model = model or _base_of(folder, origin.model if origin else peft.get("base_model_name_or_path"))
        flags = {name: state.get("flags", {}).get(name) for name in _ADAPTER_FLAGS}
        if origin:
            flags |= {"torch_dtype": origin.dtype, "rope_scaling": origin.rope_scaling}
            flags["max_model_len"] = origin.max_model_len
        return cls._of_run(state, model, str(folder), flags, "rm" if peft.get("task_type") == "SEQ_CLS" else None)

    @classmethod
    def _of_run(
        cls, state: dict[str, Any], model: str, adapter: str | None, flags: dict[str, Any], scorer: str | None
    ) -> "TrainedModel":
        trained = state.get("flags", {})
        flags = flags | {name: trained.get(name) for name in _PROMPT_FLAGS}
        if scorer and trained:
            scorer = "seq_cls" if trained.get("task_type") == "seq_cls" else "rm"
        step = state.get("trainer", {}).get("step", 0)
        flags = {name: value for name, value in flags.items() if value not in (None, [])}
        return cls(model, adapter, flags, trained.get("task"), scorer, step)

    @property
    def name(self) -> str:
        return self.adapter or self.model


def _newest(name: str) -> str:
    """Settled once, since the run may save again while the ranks start."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return name
    is_model = (path / "config.json").exists() or (path / _ADAPTER_CONFIG).exists()
    if not is_model and (checkpoints := newest_checkpoints(path)):
        return str(checkpoints[0])
    return str(path)


def _holds_only_adapter(folder: Path) -> bool:
    return (folder / _ADAPTER_CONFIG).exists() and not (folder / "config.json").exists()


def _base_of(adapter: Path, name: Any) -> str:
    remedy = f"Give it as --model, beside --adapters {adapter}."
    if not name or not isinstance(name, str):
        raise ModelError(f"{adapter} does not name its base model. {remedy}")
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise ModelError(f"{adapter} was trained on the model in {name}, which is not there. {remedy}")
    return name


def _run_state(folder: Path) -> dict[str, Any]:
    """Empty unless a run saved the folder. Its optimizer's files may have been deleted since."""
    manifest = Manifest.find(folder)
    if not (manifest and STATE_FILE in manifest.files and (folder / STATE_FILE).exists()):
        return {}
    manifest.check_contents([STATE_FILE])
    return _json(folder / STATE_FILE)


def _scorer(config: dict[str, Any]) -> str | None:
    if "ForSequenceClassification" not in str(config.get("architectures")):
        return None
    has_one_label = len(config.get("id2label") or ()) == 1 or config.get("num_labels") == 1
    return "rm" if has_one_label else "seq_cls"


def _json(path: Path) -> dict[str, Any]:
    """Whatever loads the model says what is wrong with its files."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}
