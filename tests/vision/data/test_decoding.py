"""A file decodes to what a viewer shows, or is refused with the cause."""

import io
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile

from swift_megatron import types
from swift_megatron.data.formats.turns import BadRow
from swift_megatron.data.images.ahead import PixelsAhead
from swift_megatron.data.images.decoding import as_png, decode, inspect

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def palette(colour):
    picture = Image.new("P", (4, 4), 1)
    picture.putpalette([0, 0, 0, *colour])
    return picture


@pytest.mark.parametrize(
    ("picture", "kind", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", {}, WHITE),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 127)), "WEBP", {"lossless": True}, (255, 128, 128)),
        (Image.new("LA", (4, 4), (0, 127)), "PNG", {}, GREY),
        (Image.new("RGB", (4, 4), RED), "PNG", {"transparency": RED}, WHITE),
        (Image.new("L", (4, 4), 128), "JPEG", {}, GREY),
        (Image.new("1", (4, 4), 1), "BMP", {}, WHITE),
        (Image.new("I;16", (4, 4), 128 * 257), "PNG", {}, GREY),
        (Image.new("I;16", (4, 4), 128 * 257), "PPM", {}, GREY),
        (Image.new("I;16B", (4, 4), 257), "TIFF", {}, (1, 1, 1)),
        (Image.new("I;16", (4, 4), 300), "PNG", {"transparency": 300}, WHITE),
        (Image.new("F", (4, 4), 0.5), "TIFF", {}, GREY),
        (palette(RED), "GIF", {}, RED),
        (palette(RED), "PNG", {"transparency": 1}, WHITE),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", {}, RED),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF", {"icc_profile": b"broken"}, RED),
    ],
)
def test_colours(picture, kind, options, colour):
    content = saved(picture, kind, **options)
    for shown in (decode(content, "name"), decode(as_png(Image.open(io.BytesIO(content))), "name")):
        assert shown.mode == "RGB"
        assert np.abs(np.asarray(shown, int) - colour).max() <= 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_rotation(kind, orientation, turns):
    stored = np.zeros((32, 64, 3), np.uint8)
    stored[:16, :32] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    content, expected = saved(Image.fromarray(stored), kind, exif=exif), np.rot90(stored, turns)
    assert inspect(content, "name")[:2] == expected.shape[:2]
    for each in (content, as_png(Image.open(io.BytesIO(content)))):
        assert np.array_equal(np.asarray(decode(each, "name")) > 127, expected > 127)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_file_that_is_cut_short_is_found(kind):
    content = saved(Image.fromarray(np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8)), kind)
    with pytest.raises(BadRow, match="broken or cut short"):
        inspect(content[: len(content) * 3 // 4], "name")


@pytest.mark.parametrize("content", [b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n"])
def test_other_files_are_refused(content):
    with pytest.raises(BadRow, match="is not JPEG, PNG"):
        inspect(content, "name")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 11000, 60000])
def test_a_huge_image_is_refused_without_being_decoded(side, monkeypatch):
    content = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    with pytest.raises(BadRow, match="limit of 80,000,000 pixels"):
        inspect(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:], "name")


def test_only_a_few_images_are_decoded_ahead_each_once_and_on_other_threads():
    images, decoded = [types.Image(bytes([index]), 1) for index in range(20)], []

    def pixels(image):
        decoded.append(image)
        return {"image": image, "thread": threading.current_thread()}

    ahead = PixelsAhead(pixels, window=3)
    ahead.expect(images[:-1])
    for served, image in enumerate(images[:-1], 1):
        result = ahead.pixels(image)
        assert result["image"] == image and result["thread"] is not threading.current_thread()
        assert len(decoded) <= served + 3
    assert ahead.pixels(images[-1])["image"] == images[-1]
    assert len(decoded) == len(images)
