"""Opening images as a person would see them."""

from os import PathLike
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from claimcard.core.errors import InputError, first_line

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
