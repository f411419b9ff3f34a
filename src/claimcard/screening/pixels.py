"""Images of any accepted form as `[channels, height, width]` from 0 to 1, and back."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from claimcard.data.images import open_image, to_image, to_tensor
from claimcard.data.rows import Rows

SMALLEST_SIDE = 8


@dataclass(frozen=True)
class Pixels:
    """How one set of inputs holds its pixels. `dtype` is None for image files and PIL images."""

    dtype: torch.dtype | None = None
    layout: str = "channels first"
    black: float = 0.0
    white: float = 1.0

    @classmethod
    def of(cls, inputs: Rows) -> "Pixels | None":
        """None if the inputs are no images."""
        if inputs.kind == "image":
            return cls()
        if inputs.kind != "tensor":
            return None
        sample = [torch.as_tensor(inputs.items[row]) for row in range(min(len(inputs), 256))]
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
        white = max(255.0 if sample[0].dtype == torch.uint8 else 1.0, *(float(item.max()) for item in sample))
        return cls(sample[0].dtype, layout, black, white)

    def read(self, item: Any) -> Tensor:
        if self.dtype is None:
            return to_tensor(open_image(item))
        values = (torch.as_tensor(item).cpu().float() - self.black) / (self.white - self.black)
        return (
            values[None]
            if self.layout == "grey"
            else values.movedim(2, 0)
            if self.layout == "channels last"
            else values
        )

    def write(self, pixels: Tensor, like: Any) -> Any:
        if self.dtype is None:
            return to_image(pixels.clamp(0, 1))
        # Only what was changed is cut to the range, since a rare image may lie outside that of the sample.
        own = self.read(like)
        values = pixels.clamp(own.clamp(max=0), own.clamp(min=1)) * (self.white - self.black) + self.black
        values = (
            values[0] if self.layout == "grey" else values.movedim(0, 2) if self.layout == "channels last" else values
        )
        values = values if self.dtype.is_floating_point else values.round()
        return values.to(torch.as_tensor(like).device, self.dtype)
