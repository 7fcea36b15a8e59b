"""Decodes an image's file to the RGB picture that a viewer shows."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageCms, ImageOps

from swift_megatron.data.formats.turns import BadRow

MAX_PIXELS = 80_000_000
# Pillow knows more, but reads some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM", "JPEG2000")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)
_TOO_LARGE = f"an image has more than the limit of {MAX_PIXELS:,} pixels; scale it down"

# The limit above is lower than the one that Pillow warns at.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def inspect(content: bytes, name: str) -> tuple[int, int, str]:
    """The height and width as shown, and the format. All of the file is decoded, to find one that is cut short."""
    with _opened(content, name) as picture:
        kind = str(picture.format).lower()
        if kind not in ("jpeg", "mpo"):
            return *_as_shown(picture).size[::-1], kind
        width, height = picture.size
        # At an eighth of the size, which is several times faster.
        picture.draft(None, (1, 1))
        _as_shown(picture)
        return (width, height, kind) if picture.getexif().get(_ORIENTATION) in _SIDEWAYS else (height, width, kind)


def decode(content: bytes, name: str) -> Image.Image:
    with _opened(content, name) as picture:
        return _as_shown(picture)


def as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    with _faults_as_bad_rows("a Pillow image"):
        _require_within_limit(picture, "a Pillow image")
        _as_shown(picture).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


@contextmanager
def _opened(content: bytes, name: str) -> Iterator[Image.Image]:
    with _faults_as_bad_rows(name), Image.open(io.BytesIO(content), formats=_FORMATS) as picture:
        _require_within_limit(picture, name)
        yield picture


@contextmanager
def _faults_as_bad_rows(name: str) -> Iterator[None]:
    try:
        yield
    except BadRow:
        raise
    except Image.DecompressionBombError:
        raise BadRow(_TOO_LARGE, name) from None
    except Image.UnidentifiedImageError:
        raise BadRow("an image is not JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, PPM or JPEG 2000", name) from None
    except Exception as error:  # Pillow's decoders raise many types, SyntaxError among them.
        raise BadRow("an image is broken or cut short", f"{name}, {str(error)[:100]}") from None


def _require_within_limit(picture: Image.Image, name: str) -> None:
    if picture.width * picture.height > MAX_PIXELS:
        raise BadRow(_TOO_LARGE, f"{name}, {picture.width} x {picture.height}")


def _as_shown(picture: Image.Image) -> Image.Image:
    picture = ImageOps.exif_transpose(picture)
    if picture.mode.startswith("I") or picture.mode == "F":
        picture = _in_eight_bits(picture)
    if picture.mode in ("CMYK", "LAB"):
        picture = _in_srgb(picture)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _in_eight_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion cuts values off at 255, which turns most of a 16-bit picture white."""
    values = np.nan_to_num(np.asarray(picture, np.float32))
    white = 65535 if picture.mode.startswith("I;16") else next((top for top in (1, 255) if values.max() <= top), 65535)
    grey = np.rint(np.clip(values / white, 0, 1) * 255).astype(np.uint8)
    if (clear := picture.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey)


def _in_srgb(picture: Image.Image) -> Image.Image:
    """Inks mean little without the profile of their press."""
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        try:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, io.BytesIO(profile), srgb, outputMode="RGB") or picture
        except ImageCms.PyCMSError:  # A viewer too ignores a profile that it cannot read.
            pass
    return picture.convert("RGB")
