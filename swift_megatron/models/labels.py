"""What a classifier's outputs mean: from the flags, from an adapter, or from the model's config."""

from pathlib import Path
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError, ModelError
from swift_megatron.models.files.description import LABELS_FILE, write_json
from swift_megatron.models.lora.adapter import PEFT_PREFIX, Adapter
from swift_megatron.models.source import ModelSource
from swift_megatron.models.spec import SCORE
from swift_megatron.types import Labels, ProblemType

FORMAT_VERSION = 1


def choose_labels(config: TrainConfig, source: ModelSource, adapter: Adapter | None) -> Labels:
    """A flag that is left out follows the head that training starts from."""
    labels = stored_labels(source, adapter)
    if labels is None:
        if config.num_labels is None:
            raise ConfigError(
                f"--task_type seq_cls needs --num_labels, since {source.name} is a language model. Give the number "
                "of classes, or 1 for a regression."
            )
        labels = _from_config(source.config, config.num_labels)
    count = len(labels.names)
    if config.num_labels not in (None, count):
        raise ConfigError(
            f"--num_labels {config.num_labels} does not fit the head that training starts from, which has {count} "
            "label(s). Leave the flag out, or start from a language model."
        )
    usual: ProblemType = "regression" if count == 1 else "single_label_classification"
    problem_type = config.problem_type or labels.problem_type or usual
    if count == 1 and problem_type == "single_label_classification":
        raise ConfigError(
            "--problem_type single_label_classification has nothing to choose with one label. Use --num_labels 2 "
            "for two classes, or --problem_type regression."
        )
    return Labels(labels.names, problem_type)


def stored_labels(source: ModelSource, adapter: Adapter | None) -> Labels | None:
    """Those of the adapter's head, or else of the model's. None if neither has such a head."""
    if adapter and LABELS_FILE in adapter.description.files:
        return _from_file(adapter)
    if adapter and (shape := adapter.files.shapes.get(PEFT_PREFIX + SCORE)):
        return _from_config(source.config, shape[0])
    if source.architecture.head == "scalar":
        return _from_config(source.config, source.architecture.num_labels)
    return None


def config_keys(labels: Labels) -> dict[str, Any]:
    """As transformers keeps them in config.json."""
    keys = {"id2label": {str(index): name for index, name in enumerate(labels.names)}, "label2id": labels.indices}
    return keys | ({"problem_type": labels.problem_type} if labels.problem_type else {})


def write_labels(labels: Labels, folder: Path) -> None:
    """Beside an adapter, since PEFT's config has no place for them."""
    content = {"version": FORMAT_VERSION, "names": labels.names, "problem_type": labels.problem_type}
    write_json(folder / LABELS_FILE, content)


def _from_file(adapter: Adapter) -> Labels:
    stored, path = adapter.description.json(LABELS_FILE), adapter.description.folder / LABELS_FILE
    if stored.get("version") != FORMAT_VERSION:
        raise ModelError(f"{path} is not of format version {FORMAT_VERSION}. Upgrade swift_megatron, or remove it.")
    try:
        return TypeAdapter(Labels).validate_python(stored)
    except ValidationError as error:
        raise ModelError(f"{path} cannot be read: {error.errors()[0]['msg']}. Restore it or remove it.") from None


def _from_config(config: Any, count: int) -> Labels:
    """Every config names some labels, by default two. They count only if they are as many as the head has."""
    if len(config.id2label) != count:
        return Labels(tuple(f"LABEL_{index}" for index in range(count)))
    problem_type = getattr(config, "problem_type", None)
    names = tuple(str(name) for _, name in sorted(config.id2label.items()))
    return Labels(names, problem_type if problem_type in get_args(ProblemType) else None)
