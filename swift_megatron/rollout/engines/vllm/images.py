"""Prompts with images in vLLM's terms. It takes one token and a picture for each, and writes the rest itself."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from swift_megatron.data.images.families import Gemma3, Qwen
from swift_megatron.data.images.processor import ImageProcessor
from swift_megatron.errors import RunError
from swift_megatron.rollout.engines.vllm.client import Client, NotFound
from swift_megatron.types import Image, Tokens, common_prefix_length, locate_images, with_placeholders

if TYPE_CHECKING:
    from swift_megatron.tasks.setup import Setup

# The one route that takes token ids together with images, and the option of `vllm serve` that opens it.
GENERATE, SERVE_OPTION = "/inference/v1/generate", "--enable-scale-out"
_ORIENTATION = 0x0112


@dataclass(frozen=True)
class VllmImages:
    """Attributes:
    in_rows: Whether the run is sure to have images. Otherwise only an episode may bring one.
    most: In one prompt, if the run knows of a limit.
    """

    processor: ImageProcessor
    tokenizer: Any
    in_rows: bool = True
    most: int | None = None

    @classmethod
    def of(cls, setup: "Setup") -> "VllmImages | None":
        config, vision = setup.config, setup.source.architecture.vision
        if not (vision and vision.processor):
            return None
        most = (config.vllm_limit_mm_per_prompt or {}).get("image") if config.vllm_mode == "colocate" else None
        return cls(vision.processor, setup.tokenizer, setup.data.has_images, most)

    def are_too_many(self, tokens: Tokens, images: Sequence[Image]) -> bool:
        return self.most is not None and sum(1 for _ in locate_images(tokens, images)) > self.most

    def for_engine(self, tokens: Tokens, images: Sequence[Image]) -> dict[str, Any]:
        ids, shown = self._collapsed(tokens, images)
        return {
            "prompt_token_ids": ids,
            "multi_modal_data": {"image": list(map(self.processor.picture, shown))},
            "multi_modal_uuids": {"image": [each.digest.hex() for each in shown]},
        }

    def for_server(self, tokens: Tokens, images: Sequence[Image], options: dict[str, Any]) -> dict[str, Any]:
        """The body of a request to `GENERATE`. The server needs no access to the files."""
        ids, shown = self._collapsed(tokens, images)
        return {
            "token_ids": ids,
            "content_parts": [{"type": "image_url", "url": self._data_url(each)} for each in shown],
            "sampling_params": options | {"detokenize": False},
            "return_token_ids": True,
        }

    def require_same(self, tokens: Tokens, theirs: Sequence[int] | None) -> None:
        """`theirs` is the prompt that vLLM has read."""
        ours = with_placeholders(tokens, self.processor.placeholder_id)
        if (theirs := list(theirs or ())) != ours.tolist():
            raise RunError(
                f"vLLM gives a prompt with images other tokens than training does: {len(theirs)} for {len(ours)}, "
                f"which differ from token {common_prefix_length(ours, np.array(theirs))} on. It must have the run's "
                f"image processor, with {self.processor.changed_settings or 'no'} mm_processor_kwargs."
            )

    def serve_options(self) -> list[str]:
        changed = self.processor.changed_settings
        return [SERVE_OPTION, *(["--mm-processor-kwargs", json.dumps(changed)] if changed else [])]

    def _collapsed(self, tokens: Tokens, images: Sequence[Image]) -> tuple[list[int], list[Image]]:
        """The ids with one token in the place of all that vLLM writes for an image, and the images in order."""
        family, placeholder = self.processor.family, self.processor.placeholder_id
        marker = self.processor.frame_ids[0] if isinstance(family, Gemma3) else placeholder
        ids: list[int] = []
        shown, start, padding = [], 0, ""
        for image, places in locate_images(tokens, images):
            written = family.placeholder if isinstance(family, Qwen) else self.processor.text(image)
            own = self._encode(written.strip())
            before = self._without(padding, tokens[start : places[0] - own.index(placeholder)].tolist(), at_end=False)
            padding = written[: len(written) - len(written.lstrip())]
            ids += [*self._without(padding, before, at_end=True), marker]
            start = places[-1] + 1 + own[::-1].index(placeholder)
            shown.append(image)
        return ids + self._without(padding, tokens[start:].tolist(), at_end=False), shown

    def _without(self, padding: str, ids: list[int], *, at_end: bool) -> list[int]:
        """The line breaks round Gemma 3's images may share a token with those of the text."""
        text = ""
        while ids and len(text) < len(padding):
            text = self.tokenizer.decode([ids.pop()]) + text if at_end else text + self.tokenizer.decode([ids.pop(0)])
        if not text:
            return ids
        return (
            ids + self._encode(text.removesuffix(padding)) if at_end else self._encode(text.removeprefix(padding)) + ids
        )

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids

    def _data_url(self, image: Image) -> str:
        """A plain RGB file goes as it is. vLLM need not show any other as a viewer does."""
        import PIL.Image

        from swift_megatron.data.images.decoding import as_png

        content = self.processor.content(image)
        with PIL.Image.open(io.BytesIO(content)) as file:
            kind = str(file.format).lower()
            is_plain = file.mode == "RGB" and not file.has_transparency_data and _ORIENTATION not in file.getexif()
        if not (is_plain and kind in ("jpeg", "png")):
            kind, content = "png", as_png(self.processor.picture(image))
        return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def has_generate_route(client: Client) -> bool:
    """A GET is refused either way, but as not found only where the route is closed."""
    try:
        client.get(GENERATE)
    except NotFound:
        return False
    except RunError:
        pass
    return True
