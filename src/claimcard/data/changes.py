"""Ways to change a concept in an input, and nothing else."""

import operator
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from claimcard.core.arrays import converted_like, is_array, is_floating, to_numpy
from claimcard.core.errors import InputError, listing
from claimcard.data.images import PixelArray, open_image, to_image, to_pixels
from claimcard.data.swaps import WordSwap as WordSwap


def _cast(pixels: PixelArray, amount: float) -> PixelArray:
    if len(pixels) != 3:
        raise InputError("A colour cast needs three channels. Convert the images to RGB first.")
    return pixels + amount * np.array([1, 0, -1], pixels.dtype)[:, None, None]


def _blur(pixels: PixelArray, amount: float) -> PixelArray:
    return gaussian_filter(pixels.astype(float), (0, amount, amount)).astype(pixels.dtype)


def _mark(pixels: PixelArray, amount: float) -> PixelArray:
    side = max(round(amount * min(pixels.shape[1:])), 1)
    marked = pixels.copy()
    marked[:, :side, :side] = 1
    return marked


# Each change, with its usual amount.
IMAGE_CHANGES = {"brightness": (operator.mul, 0.7), "cast": (_cast, 0.1), "blur": (_blur, 1.0), "mark": (_mark, 0.1)}


class ImageChange:
    """Change an image, or a `[channels, height, width]` tensor or array with values from 0 to 1.

    Args:
        kind: `brightness`, `cast`, `blur` or `mark`.
        amount: For `brightness`, a factor (0.7 unless given). For `cast`, what is added to red and taken from blue
            (0.1). For `blur`, the Gaussian's σ in pixels (1). For `mark`, the side of a white square in the top left
            corner, as a share of the image's shorter side (0.1).

    Raises:
        InputError: If the kind is unknown, or the amount is not positive. Only a cast may be negative.

    Examples:
        >>> cc.ImageChange("brightness", 0.5)(torch.ones(3, 8, 8)).max()
        tensor(0.5000)
    """

    def __init__(self, kind: str, amount: float | None = None) -> None:
        if kind not in IMAGE_CHANGES:
            raise InputError(f"Unknown image change {kind!r}. Use one of {listing(IMAGE_CHANGES)}.")
        _, usual_amount = IMAGE_CHANGES[kind]
        self.kind = kind
        self.amount = usual_amount if amount is None else amount
        if not np.isfinite(self.amount) or (self.amount <= 0 and kind != "cast"):
            raise InputError(f"The amount of {kind} is {amount}. Give a positive number.")

    def __call__(self, image: Any) -> Any:
        if isinstance(image, Image.Image):
            return to_image(self(to_pixels(open_image(image))))
        if not (is_array(image) and _are_pixels(pixels := to_numpy(image))):
            raise InputError(
                "An image change takes images, or [channels, height, width] tensors with values from 0 to 1. "
                "Make the pairs before normalising, and normalise with Subject(module, preprocess=function)."
            )
        change, _ = IMAGE_CHANGES[self.kind]
        return converted_like(change(pixels, float(self.amount)).clip(0, 1), image)


def _are_pixels(pixels: PixelArray) -> bool:
    if pixels.ndim != 3 or len(pixels) > 4 or not is_floating(pixels):
        return False
    return not (pixels.min() < 0 or pixels.max() > 1)
