"""Images of any accepted form as `[channels, height, width]` from 0 to 1, and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from claimcard.core.arrays import converted_like, is_floating, to_numpy
from claimcard.data.images import PixelArray, open_image, to_image, to_pixels
from claimcard.data.rows import Rows

SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Pixels:
    """How one set of inputs holds its pixels. `layout` is `image` for image files and PIL images."""

    layout: str = "image"
    black: float = 0.0
    white: float = 1.0

    @classmethod
    def of(cls, inputs: Rows) -> "Pixels | None":
        """None if the inputs are no images."""
        if inputs.kind == "image":
            return cls()
        if inputs.kind != "tensor":
            return None
        sample = [to_numpy(inputs.items[row]) for row in range(min(len(inputs), 256))]
        shape = sample[0].shape
        if len(shape) == 2 and min(shape) >= SMALLEST_SIDE:
            layout = "grey"
        elif len(shape) == 3 and shape[0] <= 4 and min(shape[1:]) >= SMALLEST_SIDE:
            layout = "channels first"
        elif len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= SMALLEST_SIDE:
            layout = "channels last"
        else:
            return None
        # Normalised images have a range of their own.
        black = min(0.0, *(float(item.min()) for item in sample))
        white = max(255.0 if sample[0].dtype == np.uint8 else 1.0, *(float(item.max()) for item in sample))
        return cls(layout, black, white)

    def read(self, item: Any) -> PixelArray:
        if self.layout == "image":
            return to_pixels(open_image(item))
        values = (to_numpy(item).astype(np.float32) - self.black) / (self.white - self.black)
        if self.layout == "channels last":
            return np.moveaxis(values, 2, 0)
        return values[None] if self.layout == "grey" else values

    def write(self, pixels: PixelArray, like: Any) -> Any:
        if self.layout == "image":
            return to_image(pixels.clip(0, 1))
        # Only what was changed is cut to the range, since a rare image may lie outside that of the sample.
        own = self.read(like)
        values = pixels.clip(np.minimum(own, 0), np.maximum(own, 1)) * (self.white - self.black) + self.black
        if self.layout == "channels last":
            values = np.moveaxis(values, 0, 2)
        elif self.layout == "grey":
            values = values[0]
        return converted_like(values if is_floating(like) else values.round(), like)
