"""The small files beside a model's weights. They are read once, so that saving needs nothing from their folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift_megatron.errors import ModelError

GENERATION_CONFIG = "generation_config.json"
# Beside a classifier's adapter.
LABELS_FILE = "classifier_labels.json"
VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "*.tiktoken")
# What a vision-language model's processor is loaded from.
PROCESSOR_FILES = ("*processor_config.json", "*processing_*.py")
# A processor prefers the first to the second, which it otherwise shares with the tokenizer.
PROCESSOR_TEMPLATE, TOKENIZER_TEMPLATE = "chat_template.json", "chat_template.jinja"
_FILES = (
    *(*PROCESSOR_FILES, PROCESSOR_TEMPLATE, TOKENIZER_TEMPLATE),
    *("config.json", "adapter_config.json", GENERATION_CONFIG, LABELS_FILE),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", *VOCABULARY_FILES),
)
# `*.model` is also a name that weights are given.
_LARGEST_BYTES = 1 << 28


@dataclass(frozen=True, eq=False)
class Description:
    folder: Path = Path()
    files: dict[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Description":
        description = cls(folder, _read_files(folder, *_FILES))
        if "auto_map" in description.json("config.json"):
            # The modules that it names may import any of their siblings.
            description.files.update(_read_files(folder, "*.py"))
        # Otherwise the first save would be the first to find one of these broken.
        for name in (GENERATION_CONFIG, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"):
            description.json(name)
        return description

    @property
    def has_tokenizer(self) -> bool:
        vocabulary = any(
            Path(name).match(each) for name in self.files for each in ("tokenizer.json", *VOCABULARY_FILES)
        )
        return vocabulary and "tokenizer_config.json" in self.files

    def json(self, name: str) -> dict[str, Any]:
        """A fresh copy of a file's object; empty if there is no such file."""
        try:
            return dict(json.loads(self.files.get(name, "{}")))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.folder / name} cannot be read: {error}. Restore it or remove it.") from None

    def with_json(self, name: str, content: dict[str, Any]) -> "Description":
        return Description(self.folder, self.files | {name: json.dumps(content, indent=2).encode()})

    def copy_to(self, folder: Path, *patterns: str) -> None:
        for name, content in self.files.items():
            if any(Path(name).match(pattern) for pattern in patterns):
                (folder / name).write_bytes(content)


def _read_files(folder: Path, *patterns: str) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    try:
        return {path.name: path.read_bytes() for path in paths if path.stat().st_size <= _LARGEST_BYTES}
    except OSError as error:
        raise ModelError(f"{error.filename} cannot be read: {error.strerror}. Check its permissions.") from None


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
