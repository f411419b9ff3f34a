"""Images with more than 8 bits to a pixel. Many cameras and scanners store 12 bits in a 16-bit file."""

import re

from PIL import Image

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
