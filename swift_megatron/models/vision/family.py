"""What differs between vision-language models. Nothing here imports torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from numpy.typing import NDArray

from swift_megatron.types import Image

if TYPE_CHECKING:
    from torch import Tensor

    from swift_megatron.models.layers.multimodal_rope import MultimodalRope

# The images of a sequence in order, each with the places of its ids.
Located = Sequence[tuple[Image, NDArray[Any]]]


class VisionFamily(ABC):
    """`model` is always transformers' base model, such as `Idefics3Model`, with nothing left but `vit` and `aligner`.

    Attributes:
        config: That of the whole vision-language model.
        vit, aligner: The modules of those parts, named within `model`. The aligner may lie inside the tower.
        aligns_apart: Whether `encode` leaves all of the aligner to `align`, so that a frozen tower's output can be
            kept while the aligner trains.
        on_host: The processor's tensors that `encode` wants on the CPU, to read them without waiting for a device.
    """

    vit: ClassVar[tuple[str, ...]]
    aligner: ClassVar[tuple[str, ...]]
    aligns_apart: ClassVar[bool] = False
    on_host: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Any) -> None:
        self.config = config

    @abstractmethod
    def encode(self, model: Any, pixels: Mapping[str, Tensor]) -> Tensor:
        """What `align` takes, from the processor's tensors for one image. Those are on the device, in its dtype."""

    def align(self, model: Any, encoded: Tensor) -> Tensor:
        """[image.length, hidden * (1 + deepstack)]: the embeddings, and beside them what each later layer adds."""
        return encoded

    @abstractmethod
    def patches(self, image: Image) -> list[int]:
        """The length of each sequence that the tower's layers read for it."""

    @property
    def deepstack(self) -> int:
        """After how many of the first layers further features are added to an image's tokens."""
        return 0

    @property
    def stand_in_id(self) -> int:
        """The id that embeddings look up for an image's tokens. The features replace the main embedding's row."""
        return 0

    @property
    def mrope(self) -> MultimodalRope | None:
        """None if the rope's positions just count a sequence's tokens."""
        return None

    def text_model(self, architecture: Any) -> Any:
        """The text model's `ModelSpec` as it is beside images, if its rope or its attention then differs."""
        return architecture
