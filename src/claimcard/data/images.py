"""Opening images as a person would see them."""

import base64
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from claimcard.core.arrays import to_numpy
from claimcard.core.constants import MOST_PIXELS
from claimcard.core.errors import InputError, first_line

# MERGED: Images with more than 8 bits to a pixel. Many cameras and scanners store 12 bits in a 16-bit file.


FULL = 2**16 - 1
BITS_PER_SAMPLE = 258  # A TIFF tag.


def is_16_bit_grey(image: Image.Image) -> bool:
    """Pillow gives a 16-bit PGM file the mode of 32 bits, and stretches it from the maximum that it declares."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def white_of(image: Image.Image) -> int:
    """The value that stands for white in a 16-bit grey image. Never its own brightest pixel, which is a concept."""
    bits = getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE, (16,))
    return 2 ** bits[0] - 1


def may_be_underfilled(image: Image.Image) -> bool:
    """Whether the image has 16 bits to a channel, and does not declare that it uses fewer."""
    tiles = getattr(image, "tile", [])
    if image.format == "PPM" and tiles and tiles[0][0] != "raw":
        return tiles[0][3][-1] == FULL
    if is_16_bit_grey(image):
        return white_of(image) == FULL
    # Pillow keeps the upper 8 bits of a colour image. Only the layout in the file, such as RGB;16B, shows the rest.
    return bool(tiles and re.search(r";16[BLN]", str(tiles[0][3])))


PixelArray: TypeAlias = NDArray[np.floating[Any]]  # [channels, height, width], from 0 to 1.

THUMBNAIL = 128
DIM = 2**14  # Values of 14 bits or fewer lie below this.
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jfif", ".ppm", ".pgm")


@contextmanager
def _opened(source: Image.Image | PathLike[str]) -> Iterator[Image.Image]:
    """An image whose pixels are not yet decoded, and are within the limit."""
    name = "An image" if isinstance(source, Image.Image) else f"The image {str(source)!r}"
    too_large = f"{name} has over {MOST_PIXELS:,} pixels, which is the limit. Scale it down, or cut it into tiles."
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            nullcontext(source) if isinstance(source, Image.Image) else Image.open(Path(source)) as image,
        ):
            if image.width * image.height > MOST_PIXELS:
                raise InputError(too_large)
            # A camera's MPO file holds previews after the picture.
            if image is not source and image.format != "MPO" and getattr(image, "is_animated", False):
                raise InputError(
                    f"{name} has several frames or pages. Save the one that you mean in a file of its own."
                )
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, SyntaxError) as error:
        raise InputError(
            f"{name} cannot be opened ({first_line(error)}). Check the path, or save it again as PNG or JPEG."
        ) from error


def check_image(source: Image.Image | PathLike[str]) -> None:
    """Refuse what `open_image` would, as far as a file's header tells."""
    with _opened(source):
        pass


def check_depth(sources: Iterable[Image.Image | PathLike[str]]) -> list[str]:
    """Refuse 16-bit images that would all be nearly black. Gives a note for the card if only some would."""
    peaks = [peak for peak in map(_peak, sources) if peak]
    dim = [peak for peak in peaks if peak < DIM]
    if not dim:
        return []
    if len(dim) < len(peaks):
        return [
            f"{len(dim)} of {len(peaks)} 16-bit images stay below {DIM:,} of {FULL:,}, and were read as dark. "
            "If they hold 12-bit or 14-bit values, scale them to the range of the others."
        ]
    bits = max(dim).bit_length()
    bits += bits % 2  # Sensors have 10, 12 or 14 bits.
    raise InputError(
        f"The 16-bit images would be nearly black: their brightest pixel is {max(dim):,} of {FULL:,}. They may hold "
        f"{bits}-bit values, and their files do not say. Multiply all of them by one factor ({2 ** (16 - bits)} for "
        f"{bits} bits) and save them again, or scale them yourself and pass a tensor."
    )


def _peak(source: Image.Image | PathLike[str]) -> int | None:
    """The brightest value of an image that may not fill its 16 bits. Any other image is not decoded."""
    with _opened(source) as image:
        if not may_be_underfilled(image):
            return None
        if is_16_bit_grey(image):
            return int(np.asarray(image).max())
        # Only the upper 8 bits are known.
        return int(np.asarray(image.convert("RGB")).max()) * 256 + 255


def open_image(source: Image.Image | PathLike[str]) -> Image.Image:
    """The image, upright, as 8-bit grey or colour, with any transparency laid over white."""
    with _opened(source) as file:
        image = ImageOps.exif_transpose(file)
        if is_16_bit_grey(file):
            grey = np.asarray(image).astype(np.int32) * 255 // white_of(file)
            return Image.fromarray(grey.clip(0, 255).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError("An image has 32-bit pixels, whose range is unknown. Scale it yourself and pass a tensor.")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def to_pixels(image: Image.Image) -> PixelArray:
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1).astype(np.float32) / 255


def to_image(pixels: PixelArray) -> Image.Image:
    values = (pixels * 255).round().astype(np.uint8)
    return Image.fromarray(values[0] if len(values) == 1 else values.transpose(1, 2, 0))


def thumbnails(items: Sequence[Any]) -> list[str]:
    """Small PNGs in base64, or none if the items are not pictures. Arrays share one scale, so that they compare."""
    if isinstance(items[0], Image.Image | PathLike):
        images = [open_image(item) for item in items]
    elif items[0].ndim == 3 and len(items[0]) in (1, 3):
        arrays = [to_numpy(item).astype(np.float32) for item in items]
        low = min(0, *(float(array.min()) for array in arrays))
        high = max(1, *(float(array.max()) for array in arrays))
        images = [to_image((array - low) / (high - low)) for array in arrays]
    else:
        return []
    encoded = []
    for image in images:
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(content := io.BytesIO(), "PNG")
        encoded.append(base64.b64encode(content.getvalue()).decode())
    return encoded
