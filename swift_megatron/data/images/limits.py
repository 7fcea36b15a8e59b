"""How large the tower may see an image: `--max_pixels`, and the environment variables of ms-swift."""

import os
from dataclasses import dataclass

from swift_megatron.config import TrainConfig
from swift_megatron.errors import ConfigError

QWEN_VARIABLES = ("MAX_PIXELS", "MIN_PIXELS", "IMAGE_MAX_TOKEN_NUM", "IMAGE_MIN_TOKEN_NUM")
VIDEO_VARIABLES = (
    *("VIDEO_MAX_PIXELS", "VIDEO_MIN_PIXELS", "VIDEO_TOTAL_PIXELS", "VIDEO_MAX_TOKEN_NUM", "VIDEO_MIN_TOKEN_NUM"),
    *(
        "FPS",
        "FPS_MAX_FRAMES",
        "FPS_MIN_FRAMES",
        "NFRAMES",
        "FRAME_FACTOR",
        "ENABLE_AUDIO_OUTPUT",
        "USE_AUDIO_IN_VIDEO",
    ),
)
# They would overrule what the model's own processor says.
FIXED_VARIABLES = ("IMAGE_FACTOR", "SPATIAL_MERGE_SIZE", "MAX_RATIO")


@dataclass(frozen=True)
class Limits:
    max_pixels: int | None
    variables: dict[str, str]

    @classmethod
    def of(cls, config: TrainConfig) -> "Limits":
        names = (*QWEN_VARIABLES, *VIDEO_VARIABLES, *FIXED_VARIABLES)
        given = {name.upper(): str(value) for name, value in config.model_kwargs.items()}
        if unknown := [name for name in config.model_kwargs if name.upper() not in names]:
            known = ", ".join(QWEN_VARIABLES).lower()
            raise ConfigError(f"--model_kwargs has {unknown[0][:60]!r}, which nothing reads. It takes {known}.")
        return cls(config.max_pixels, {name: os.environ[name] for name in names if os.environ.get(name)} | given)

    def pixels(self, side: str, pixels_per_token: int) -> int | None:
        """What the variables give for `side`, MAX or MIN. As in ms-swift, a count of tokens comes first."""
        for name, unit in ((f"IMAGE_{side}_TOKEN_NUM", pixels_per_token), (f"{side}_PIXELS", 1)):
            if (value := self.variables.get(name)) is not None:
                if not value.strip().isdecimal() or not 0 < int(value.strip()[:20]) < 2**31:
                    raise ConfigError(f"{name}={value[:40]} is not a positive whole number. Change or unset it.")
                return int(value) * unit
        return None
