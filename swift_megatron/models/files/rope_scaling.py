"""`--rope_scaling`, as an edit of config.json. Every reader of the config then sees the same rope."""

import copy
import json
import math
from dataclasses import dataclass
from typing import Any

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError
from swift_megatron.models.files.model_config import Keys, reread, text_keys

_ORIGINAL = "original_max_position_embeddings"
# These describe the rope itself, and stay under any scaling.
_UNSCALED = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved", "llama_4_scaling_beta")
# The types whose formula reads the original length.
_READ_ORIGINAL = ("yarn", "llama3", "longrope")
_FULL = "full_attention"


@dataclass(frozen=True)
class RopeScaling:
    """`given` is the flag's text: a rope type, or a JSON object of rope parameters."""

    given: str
    max_model_len: int | None = None

    @classmethod
    def of(cls, config: TrainConfig, flag: str = "--model") -> "RopeScaling | None":
        """For the model that `flag` names. A reward model is not trained, and so keeps the rope that it has."""
        if config.max_model_len and not config.rope_scaling:
            raise ConfigError("--max_model_len only chooses the factor of a --rope_scaling. Give both, or neither.")
        return (
            cls(config.rope_scaling, config.max_model_len) if config.rope_scaling and flag != "--reward_model" else None
        )

    def applied(self, keys: Keys, config: Any) -> tuple[Keys, Any]:
        """The keys of a config.json, in its own dialect, and what transformers makes of them: before and after."""
        from huggingface_hub.errors import StrictDataclassError

        text, keys = config.get_text_config(), copy.deepcopy(keys)
        if not (current := scaled_rope(text)):
            raise ConfigError(f"--rope_scaling needs a rotary embedding, and {config.model_type} has none. Remove it.")
        rope, positions = self._scaled(current, text.max_position_embeddings)
        edited = text_keys(keys)
        edited["max_position_embeddings"] = positions
        if edited.get("rope_parameters"):
            edited.pop("rope_scaling", None)
            edited["rope_parameters"] = text.rope_parameters | {_FULL: rope} if _FULL in text.rope_parameters else rope
        else:
            edited |= {key: rope.pop(key) for key in _UNSCALED[:2] if key in rope}
            # Code that ships with a model, as Kimi K2's does, reads only the older key.
            older = {"type": rope["rope_type"]} if "type" in (edited.get("rope_scaling") or ()) else {}
            edited["rope_scaling"] = rope | older
        try:
            scaled = reread(config, keys)
            if not rope.items() <= scaled_rope(scaled.get_text_config()).items():
                raise ValueError("transformers reads it as another rope")
        except (ValueError, TypeError, KeyError, StrictDataclassError) as error:
            cause = " ".join(str(error).split()).rstrip(".")
            raise ConfigError(
                f"--rope_scaling {self.given} does not fit a {config.model_type} config: {cause}. Change or remove it."
            ) from None
        return keys, scaled

    def _scaled(self, current: Keys, positions: int) -> tuple[Keys, int]:
        given = json.loads(self.given) if self.given.startswith("{") else {"rope_type": self.given}
        was = current.get("rope_type", "default")
        kind = given.setdefault("rope_type", given.pop("type", was))
        rope = {key: value for key, value in current.items() if key in _UNSCALED or (kind == was and key != "type")}
        rope |= given
        if kind == "default":
            if "factor" in given or self.max_model_len:
                raise ConfigError(f'--rope_scaling {self.given} names no scaling. Add "rope_type", such as "yarn".')
            return rope, positions
        stretched = current.get("factor", 1) if was == "linear" else 1
        original: Any = given.get(_ORIGINAL) or current.get(_ORIGINAL) or int(positions / stretched)
        if self.max_model_len and "factor" not in given:
            rope["factor"] = float(max(1, math.ceil(self.max_model_len / original)))
        elif kind == was and "factor" not in given:
            return rope, positions
        if "factor" not in rope:
            raise ConfigError(f'--rope_scaling {self.given} needs a factor. Give --max_model_len, or a "factor" in it.')
        longest = int(original * rope["factor"])
        if (self.max_model_len or 0) > longest:
            raise ConfigError(
                f"--max_model_len {self.max_model_len} is above the {longest} tokens that a factor of "
                f"{rope['factor']:g} makes of the model's {original}. Lower it, or leave the factor out."
            )
        if kind in _READ_ORIGINAL:
            rope[_ORIGINAL] = original
        # Dynamic scaling starts where max_position_embeddings ends.
        return rope, original if kind == "dynamic" else longest


def scaled_rope(text_config: Any) -> Keys:
    """The parameters that a scaling changes. Layers with a window see no further than they did."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    by_layer = any(isinstance(each, dict) for each in parameters.values())
    return (parameters.get(_FULL) or {}) if by_layer else parameters
