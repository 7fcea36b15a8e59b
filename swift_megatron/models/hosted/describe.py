"""Describes a model that has no family, or refuses it with the cause."""

import dataclasses
from typing import Any

import torch

from swift_megatron.errors import ModelError
from swift_megatron.models.hosted.meta_model import CannotHost, MetaModel, pattern
from swift_megatron.models.hosted.spec import MODES, HostedSpec, Hosting
from swift_megatron.models.hosted.tensor_maps import hosted_spec
from swift_megatron.models.options import rope_settings
from swift_megatron.models.shrunken import CannotShrink
from swift_megatron.utils.quiet import quiet_transformers

# For each config's text, since a run reads one config for its policy and again for its reference.
_DECIDED: dict[str, Hosting] = {}


def describe(config: Any, because: str | None = None) -> HostedSpec:
    """`because` says why the model's own family cannot run it."""
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), quiet_transformers():
            meta, key = MetaModel(config), config.to_json_string(use_diff=False)
            if key not in _DECIDED:
                _DECIDED[key] = _decide(config, meta)
            return hosted_spec(config, meta, dataclasses.replace(_DECIDED[key], because=because))
    except (CannotHost, CannotShrink) as error:
        cause = str(error)
    except Exception as error:  # transformers' code for a type can fail in any way.
        cause = f"transformers fails on it with {type(error).__name__}: {error}"
    cause = " ".join(cause.split()).rstrip(".")
    raise ModelError(
        f"model_type {config.model_type!r} cannot be trained: {f'{because}, and ' if because else ''}{cause}. "
        "Use a type that `megatron models` lists as trained."
    )


def _decide(config: Any, meta: MetaModel) -> Hosting:
    from swift_megatron.models.hosted.comparison import Comparison
    from swift_megatron.models.hosted.observation import logit_function, table_length
    from swift_megatron.models.hosted.stage import NO_LAYERS, Stage

    comparison = Comparison(config)
    if unseen := sorted(set(map(pattern, meta.tensors)) - comparison.patterns):
        raise CannotHost(f"a shrunken copy has no {unseen[0]}, so the comparison with transformers would miss it")
    text = meta.text_config
    keys, rope_length = text.to_dict(), _rope_length(text)
    # Such a rope takes its frequencies from the longest position in the input, which in a pack is another row's.
    hosting = comparison.decide(["rows"] if rope_length else list(MODES))
    drops_layers = any("layerdrop" in key and value for key, value in keys.items() if not key.startswith("encoder"))
    # The factor on the logits may follow from a size, so it is measured again on the real model without its weights.
    in_rows = hosted_spec(config, meta, dataclasses.replace(hosting, mode="rows"))
    hollow = Stage(in_rows, NO_LAYERS, torch.float32, torch.device("cpu")).eval()
    hollow.bind_aliases()
    scale, softcap = logit_function(hollow.hf_model, hollow.meta.head, comparison.tokens[:2])
    # The layers that the copy keeps may share nothing, though others do.
    shares = any(meta.layer_of(alias) != meta.layer_of(name) for alias, name in meta.aliases.items())
    return dataclasses.replace(
        hosting,
        cuts=hosting.cuts and not (drops_layers or shares),
        logit_scale=scale,
        logit_softcap=softcap,
        table_length=table_length(comparison.plain, comparison.meta.text_config, text, comparison.tokens[0]),
        rope_length=rope_length,
    )


def _rope_length(config: Any) -> int | None:
    lengths = [
        (kind == "longrope" and rope.get("original_max_position_embeddings")) or config.max_position_embeddings
        for rope in rope_settings(config)
        if (kind := rope.get("rope_type")) in ("dynamic", "longrope")
    ]
    return min(lengths, default=None)
