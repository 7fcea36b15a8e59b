"""The model that vLLM must build, where a run trains another one than its source's config.json describes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.models.files.description import write_json
from swift_megatron.models.files.model_config import quantization_config, without_quantisation
from swift_megatron.models.source import ModelSource
from swift_megatron.rollout.engines.vllm.images import VllmImages
from swift_megatron.rollout.engines.vllm.together import on_first_rank


@dataclass(frozen=True)
class ConfigChanges:
    """Attributes:
    dequantised: Whether the source is quantised, which the weights that a run sends are not.
    hf_overrides: What `--rope_scaling` changes, as vLLM's option of this name takes it.
    images: How it is given them, if the run may have any.
    """

    dequantised: bool = False
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    images: VllmImages | None = field(default=None, compare=False)

    @classmethod
    def of(cls, config: TrainConfig, source: ModelSource, images: VllmImages | None = None) -> "ConfigChanges":
        overrides: dict[str, Any] = {}
        if config.rope_scaling:
            text = source.config.get_text_config()
            overrides = {
                "rope_parameters": text.rope_parameters,
                "max_position_embeddings": text.max_position_embeddings,
            }
            overrides = overrides if text is source.config else {"text_config": overrides}
        return cls(bool(quantization_config(source.description.json("config.json"))), overrides, images)


def served_folder(config: TrainConfig, source: ModelSource, work_dir: Path) -> Path:
    """The source's, or one with the run's own config and no weights. Collective."""
    if ConfigChanges.of(config, source) == ConfigChanges() or config.vllm_mode == "server":
        return source.folder
    folder = work_dir / "vllm-model"

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        source.description.copy_to(folder, "*")
        write_json(folder / "config.json", without_quantisation(source.description.json("config.json")))

    on_first_rank("Writing vLLM's config", write)
    return folder
