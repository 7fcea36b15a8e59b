import numpy as np

from swift_megatron.models.layers.multimodal_rope import MultimodalRope
from swift_megatron.types import Image, locate_images


def test_an_image_counts_from_its_corner_and_takes_the_room_of_its_longer_side():
    rope = MultimodalRope((2, 1, 1), interleaved=True, merge_size=2)
    images = wide, tall = Image(b"wide", 6, (1, 4, 6)), Image(b"tall", 2, (1, 4, 2))
    tokens = np.concatenate([[7], wide.ids, [7], tall.ids], dtype=np.int32)
    assert rope.positions(len(tokens), locate_images(tokens, images)).tolist() == [
        [0, 1, 1, 1, 1, 1, 1, 4, 5, 5],
        [0, 1, 1, 1, 2, 2, 2, 4, 5, 6],
        [0, 1, 2, 3, 1, 2, 3, 4, 5, 5],
    ]
    assert len(tokens) + rope.offset(tokens, images) == 7
    assert rope.offset(tokens[:1], images) == 0


def test_the_axes_of_the_published_sections():
    assert MultimodalRope((16, 24, 24), False, 2).axes(64) == [0] * 16 + [1] * 24 + [2] * 24
    assert MultimodalRope((24, 20, 20), True, 2).axes(64) == [0, 1, 2] * 20 + [0] * 4
    assert MultimodalRope((11, 11, 10), True, 2).axes(32) == [0, 1, 2] * 10 + [0, 1]
