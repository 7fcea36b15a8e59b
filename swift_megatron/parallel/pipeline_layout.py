"""`--pipeline_model_parallel_layout`, read by Megatron's own parser."""

import re

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.utils.quiet import ignore_megatron_warnings

_SYNTAX = "Write E for the embedding, t for a layer, L for the loss and | between stages, as in 'Et*3|(t*4|)*2,tL'."


def listed_layers(config: TrainConfig) -> tuple[int, ...] | None:
    """The layers of each model chunk, in the order that a token meets them. None without the flag."""
    text = config.pipeline_model_parallel_layout
    if text is None:
        return None
    flag = f"--pipeline_model_parallel_layout {text!r}"
    chunks = _parsed(text, flag)
    parts = [part for chunk in chunks for part in chunk]
    ends = [part for part in parts if part in ("embedding", "loss")]
    if ends != ["embedding", "loss"] or chunks[0][:1] != ["embedding"] or chunks[-1][-1:] != ["loss"]:
        raise ConfigError(f"{flag} must begin with its only E and end with its only L. {_SYNTAX}")
    if "decoder" not in parts:
        raise ConfigError(f"{flag} has no layers. {_SYNTAX}")
    if depths := parts.count("mtp"):
        if depths != (wanted := config.mtp_num_layers or 0):
            raise ConfigError(f"{flag} has {depths} m, but --mtp_num_layers is {wanted}. Make them agree.")
        if chunks[-1][-depths - 1 : -1] != ["mtp"] * depths:
            raise ConfigError(
                f"{flag} parts m from L, but multi-token prediction runs on the stage of the loss, whose head it "
                "shares. Put m just before L, as in 'Et*4|t*4|mL'."
            )
    _check_sizes(config, len(chunks), flag)
    return tuple(chunk.count("decoder") for chunk in chunks)


def _parsed(text: str, flag: str) -> list[list[str]]:
    # The parser unrolls each repeat in memory.
    if re.search(r"\d{4}", text.replace(",", "")):
        raise ConfigError(f"{flag} repeats something over 999 times. Give one t for each of the model's layers.")
    ignore_megatron_warnings()
    # Imported late, so that the other layouts are planned without torch.
    from megatron.core.transformer.pipeline_parallel_layer_layout import PipelineParallelLayerLayout

    try:
        return [[part.name for part in chunk] for chunk in PipelineParallelLayerLayout.parse_str_to_list(text)]
    except AssertionError:
        raise ConfigError(f"{flag} cannot be read. {_SYNTAX}") from None


def _check_sizes(config: TrainConfig, chunks: int, flag: str) -> None:
    pp, vpp = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size
    if chunks % pp or (pp == 1 and chunks > 1):
        raise ConfigError(
            f"{flag} has {chunks} stage(s), which --pipeline_model_parallel_size {pp} cannot run. Use a size of "
            f"{chunks}, or list {pp} stage(s){', or a multiple of that for virtual stages' * (pp > 1)}."
        )
    if vpp and vpp * pp != chunks:
        raise ConfigError(
            f"{flag} gives each rank {chunks // pp} virtual stage(s), not --virtual_pipeline_model_parallel_size "
            f"{vpp}. Remove that flag: the layout decides."
        )
