"""What a frozen tower made of recent images."""

from collections import OrderedDict

from torch import Tensor

from swift_megatron.types import Image

# On each rank, in host memory.
CACHE_BYTES = 1 << 30


class FeatureCache:
    """Drops the image that was used longest ago.

    Attributes:
        aligned: Whether it holds what the aligner gives, and not what it takes.
    """

    def __init__(self, *, aligned: bool, limit: int = CACHE_BYTES) -> None:
        self.aligned, self._limit, self._bytes = aligned, limit, 0
        # By digest, since an `Image` may hold its file's bytes.
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def __contains__(self, image: Image) -> bool:
        return image.digest in self._features

    def __getitem__(self, image: Image) -> Tensor:
        self._features.move_to_end(image.digest)
        return self._features[image.digest]

    def add(self, image: Image, features: Tensor) -> None:
        self._features[image.digest] = features.cpu()
        self._bytes += features.nbytes
        while self._bytes > self._limit:
            self._bytes -= self._features.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._features.clear()
        self._bytes = 0
