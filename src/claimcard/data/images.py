"""Open images as a viewer would display them, convert them to and from arrays, and make thumbnails.

16-bit images need care, because many cameras and scanners store 12-bit values in a 16-bit file.
"""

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
from claimcard.core.constants import MAX_PIXELS
from claimcard.core.errors import InputError, first_line

PixelArray: TypeAlias = NDArray[np.floating[Any]]  # [channels, height, width], from 0 to 1.

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".jfif", ".ppm", ".pgm")
THUMBNAIL_SIZE = 128
MAX_16_BIT = 2**16 - 1
DARK_LIMIT = 2**14  # Values of 14 bits or fewer are below this.
BITS_PER_SAMPLE_TAG = 258  # A TIFF tag.


def is_16_bit_grey(image: Image.Image) -> bool:
    """Whether an image is 16-bit greyscale. Pillow opens 16-bit PGM in 32-bit mode, scaled by its declared maximum."""
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def _white_level(image: Image.Image) -> int:
    """Return the white level of a 16-bit greyscale image. Scaling by its brightest pixel would erase a concept."""
    bits = getattr(image, "tag_v2", {}).get(BITS_PER_SAMPLE_TAG, (16,))
    return 2 ** bits[0] - 1


def may_use_fewer_bits(image: Image.Image) -> bool:
    """Whether the image has 16 bits per channel and does not declare that it uses fewer."""
    tiles = getattr(image, "tile", [])
    if image.format == "PPM" and tiles and tiles[0][0] != "raw":
        return tiles[0][3][-1] == MAX_16_BIT
    if is_16_bit_grey(image):
        return _white_level(image) == MAX_16_BIT
    # Pillow keeps only the upper 8 bits of a colour image. The true depth shows in the raw mode, such as RGB;16B.
    return bool(tiles and re.search(r";16[BLN]", str(tiles[0][3])))


@contextmanager
def _open_lazily(source: Image.Image | PathLike[str]) -> Iterator[Image.Image]:
    """Open an image without decoding its pixels, and check its size and number of frames."""
    name = "An image" if isinstance(source, Image.Image) else f"The image {str(source)!r}"
    too_large = f"{name} has over {MAX_PIXELS:,} pixels, which is the limit. Scale it down, or cut it into tiles."
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            nullcontext(source) if isinstance(source, Image.Image) else Image.open(Path(source)) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise InputError(too_large)
            # The extra frames of a camera's MPO file are only previews.
            if image is not source and image.format != "MPO" and getattr(image, "is_animated", False):
                raise InputError(f"{name} has several frames or pages. Save the one that you need as a separate file.")
            yield image
    except Image.DecompressionBombError as error:
        raise InputError(too_large) from error
    except (OSError, SyntaxError) as error:
        raise InputError(
            f"{name} cannot be opened ({first_line(error)}). Check the path, or save it again as PNG or JPEG."
        ) from error


def check_image(source: Image.Image | PathLike[str]) -> None:
    """Raise any error of `open_image` that can be detected from the file's header."""
    with _open_lazily(source):
        pass


def check_depth(sources: Iterable[Image.Image | PathLike[str]]) -> list[str]:
    """Raise an error if all 16-bit images would be nearly black. Return a note for the card if only some would."""
    peaks = [peak for peak in map(_peak_value, sources) if peak]
    dark = [peak for peak in peaks if peak < DARK_LIMIT]
    if not dark:
        return []
    if len(dark) < len(peaks):
        return [
            f"{len(dark)} of {len(peaks)} 16-bit images stay below {DARK_LIMIT:,} of {MAX_16_BIT:,}, and were read as "
            "dark. If they hold 12-bit or 14-bit values, scale them to the range of the others."
        ]
    bits = max(dark).bit_length()
    bits += bits % 2  # Sensors have 10, 12 or 14 bits.
    raise InputError(
        f"The 16-bit images would be nearly black: their brightest pixel is {max(dark):,} of {MAX_16_BIT:,}. They may "
        f"hold {bits}-bit values, which their files do not declare. Multiply all of them by one factor "
        f"({2 ** (16 - bits)} for {bits} bits) and save them again, or scale them yourself and pass a tensor."
    )


def _peak_value(source: Image.Image | PathLike[str]) -> int | None:
    """Return the maximum value of an image that may use fewer than its 16 bits. Other images are not decoded."""
    with _open_lazily(source) as image:
        if not may_use_fewer_bits(image):
            return None
        if is_16_bit_grey(image):
            return int(np.asarray(image).max())
        # Only the upper 8 bits are known.
        return int(np.asarray(image.convert("RGB")).max()) * 256 + 255


def open_image(source: Image.Image | PathLike[str]) -> Image.Image:
    """Open an image upright, as 8-bit greyscale or RGB, with any transparency composited on white."""
    with _open_lazily(source) as file:
        image = ImageOps.exif_transpose(file)
        if is_16_bit_grey(file):
            grey = np.asarray(image).astype(np.int32) * 255 // _white_level(file)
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
    """Return small base64 PNGs, or none if the items are not images. Arrays share one scale, so they are comparable."""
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
        image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        image.save(content := io.BytesIO(), "PNG")
        encoded.append(base64.b64encode(content.getvalue()).decode())
    return encoded
