"""Opening images as a person would see them."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from claimcard.core.errors import InputError, first_line
from claimcard.data.limits import MOST_PIXELS

THUMBNAIL = 128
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


def open_image(source: Image.Image | PathLike[str]) -> Image.Image:
    """The image, upright, as 8-bit grey or colour, with any transparency laid over white."""
    with _opened(source) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise InputError("An image has 32-bit pixels, whose range is unknown. Scale it yourself and pass a tensor.")
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def to_tensor(image: Image.Image) -> torch.Tensor:
    """`[channels, height, width]`, from 0 to 1."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).float() / 255


def to_image(pixels: torch.Tensor) -> Image.Image:
    return Image.fromarray(pixels.mul(255).round().byte().permute(1, 2, 0).squeeze(2).numpy())


def thumbnails(items: Sequence[Any]) -> list[str]:
    """Small PNGs in base64, or none if the items are not pictures. Tensors share one scale, so that they compare."""
    if isinstance(items[0], Image.Image | PathLike):
        images = [open_image(item) for item in items]
    elif items[0].ndim == 3 and len(items[0]) in (1, 3):
        tensors = [torch.as_tensor(item).cpu().float() for item in items]
        low, high = min(0, *(float(t.min()) for t in tensors)), max(1, *(float(t.max()) for t in tensors))
        images = [to_image((tensor - low) / (high - low)) for tensor in tensors]
    else:
        return []
    encoded = []
    for image in images:
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(content := io.BytesIO(), "PNG")
        encoded.append(base64.b64encode(content.getvalue()).decode())
    return encoded
