"""Opening images as a person would see them."""

import base64
import io
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from claimcard.core.errors import InputError, first_line

THUMBNAIL = 128
SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")


def open_image(source: Image.Image | PathLike[str]) -> Image.Image:
    """The image, upright, as 8-bit grey or colour, with any transparency laid over white."""
    if isinstance(source, Image.Image):
        image = ImageOps.exif_transpose(source)
    else:
        try:
            with Image.open(Path(source)) as file:
                image = ImageOps.exif_transpose(file)
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(
                f"Cannot open the image {str(source)!r} ({first_line(error)}). Save it again as PNG or JPEG."
            ) from error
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
