"""The built-in changes of an image, and conversion between the accepted image formats and pixel arrays."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from claimcard.core.arrays import converted_like, is_floating, to_numpy
from claimcard.data.images import PixelArray, open_image, to_image, to_pixels
from claimcard.data.pairs.changes import IMAGE_CHANGES
from claimcard.data.rows import Rows
from claimcard.workflows.screen.changes import Change, Kind, Pool, Proposals, rowwise_maker

MIN_SIDE = 8
PREVALENCE_SAMPLE = 100
CORNERS = {"top left": (), "top right": (2,), "bottom left": (1,), "bottom right": (1, 2)}


@dataclass(frozen=True)
class PixelFormat:
    """The pixel format of a set of inputs. `layout` is `image` for image files and PIL images.

    `read` converts an input to `[channels, height, width]` with values from 0 to 1, and `write` converts it back.
    """

    layout: str = "image"
    black: float = 0.0
    white: float = 1.0

    @classmethod
    def of(cls, inputs: Rows) -> "PixelFormat | None":
        """Infer the format, or return None if the inputs are not images."""
        if inputs.kind == "image":
            return cls()
        if inputs.kind != "tensor":
            return None
        sample = [to_numpy(inputs.items[row]) for row in range(min(len(inputs), 256))]
        shape = sample[0].shape
        if len(shape) == 2 and min(shape) >= MIN_SIDE:
            layout = "grey"
        elif len(shape) == 3 and shape[0] <= 4 and min(shape[1:]) >= MIN_SIDE:
            layout = "channels first"
        elif len(shape) == 3 and shape[2] <= 4 and min(shape[:2]) >= MIN_SIDE:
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
        # Clip only the edited values, since an image may lie outside the range that was estimated from the sample.
        original = self.read(like)
        values = pixels.clip(np.minimum(original, 0), np.maximum(original, 1)) * (self.white - self.black) + self.black
        if self.layout == "channels last":
            values = np.moveaxis(values, 0, 2)
        elif self.layout == "grey":
            values = values[0]
        return converted_like(values if is_floating(like) else values.round(), like)


class StockEdit(NamedTuple):
    """A built-in edit. `statistic` is a number that it changes, used to estimate its prevalence in the data."""

    description: str
    edit: Callable[[PixelArray, np.random.Generator], PixelArray]
    statistic: Callable[[PixelArray], Any] | None = None
    kind: Kind = "quality"


def _side(pixels: PixelArray, share: float) -> int:
    return max(round(share * min(pixels.shape[1:])), 1)


def _roughness(pixels: PixelArray) -> float:
    return float(np.quantile(abs(np.diff(pixels, axis=2)), 0.5, method="lower"))


def _spread(pixels: PixelArray) -> float:
    return float(pixels.std(ddof=1))


def _sharpness(pixels: PixelArray) -> float:
    return _spread(np.diff(pixels, n=2, axis=2)) / (_spread(pixels) + 1e-6)


def _blended(pixels: PixelArray, target: float, weight: Any) -> PixelArray:
    return pixels + weight * (target - pixels)


def _blur(pixels: PixelArray, _: Any) -> PixelArray:
    return IMAGE_CHANGES["blur"][0](pixels, max(min(pixels.shape[1:]) / 150, 0.7))


def _noise(pixels: PixelArray, rng: np.random.Generator) -> PixelArray:
    return pixels + rng.normal(0, 0.05, pixels.shape).astype(np.float32)


def _jpeg(pixels: PixelArray, _: Any) -> PixelArray:
    to_image(pixels.clip(0, 1)).save(content := io.BytesIO(), "JPEG", quality=30)
    return to_pixels(Image.open(content))


def _contrasting(part: PixelArray) -> float:
    """Return white (1), or black (0) if this part of the image is already light."""
    return float(part.mean() < 0.7)


def _border(pixels: PixelArray, _: Any) -> PixelArray:
    width = _side(pixels, 0.04)
    framed = np.full_like(pixels, _contrasting(pixels[:, :width]))
    framed[:, width:-width, width:-width] = pixels[:, width:-width, width:-width]
    return framed


def _corner(flipped: tuple[int, ...], where: str) -> StockEdit:
    def corner_of(pixels: PixelArray) -> PixelArray:
        side = _side(pixels, 0.12)
        return pixels[:, :side, :side]

    def edit(pixels: PixelArray, _: Any) -> PixelArray:
        turned = np.flip(pixels.copy(), flipped)
        corner_of(turned).fill(_contrasting(corner_of(turned)))
        return np.flip(turned, flipped)

    description = f"A small square is drawn at the {where}."
    return StockEdit(description, edit, lambda pixels: corner_of(np.flip(pixels, flipped)).mean(), "form")


@lru_cache(maxsize=16)
def _lettering(height: int, width: int) -> PixelArray:
    """Return a mask, `[1, height, width]`, with three lines of text like a stock photograph's watermark."""
    mask = Image.new("L", (width, height))
    font = ImageFont.load_default(max(width / 6.5, 7))
    for line in (0.2, 0.5, 0.8):
        ImageDraw.Draw(mask).text((width / 2, line * height), "© SAMPLE", 255, font, "mm", stroke_width=width // 200)
    return to_pixels(mask)


def _watermark(pixels: PixelArray, _: Any) -> PixelArray:
    return _blended(pixels, _contrasting(pixels), 0.6 * _lettering(*pixels.shape[1:]))


STOCK = {
    "brightness": StockEdit("The image is made 30% darker.", lambda pixels, _: 0.7 * pixels, np.mean),
    "contrast": StockEdit(
        "The contrast is reduced by 30%.", lambda pixels, _: _blended(pixels, pixels.mean(), 0.3), _spread
    ),
    "colour cast": StockEdit(
        "The image is made redder and less blue.",
        lambda pixels, _: IMAGE_CHANGES["cast"][0](pixels, 0.1),
        lambda pixels: (pixels[0] - pixels[-1]).mean(),
    ),
    "blur": StockEdit("The image is slightly blurred.", _blur, _sharpness),
    "noise": StockEdit("A little noise is added.", _noise, _roughness),
    "JPEG": StockEdit("The image is saved as a JPEG of quality 30.", _jpeg),
    "border": StockEdit("A thin border is drawn.", _border, lambda pixels: pixels[:, 0].mean(), "form"),
    **{f"corner mark, {where}": _corner(flipped, where) for where, flipped in CORNERS.items()},
    "watermark": StockEdit("Lines of semi-transparent text are overlaid.", _watermark, kind="form"),
}


def stock_for_images(pool: Pool, pixel_format: PixelFormat) -> Proposals:
    sample = [pixel_format.read(pool.inputs.items[row]) for row in pool.mining[:PREVALENCE_SAMPLE].tolist()]
    channels = {len(pixels) for pixels in sample}
    proposals = Proposals()
    for name, stock in STOCK.items():
        if (name == "colour cast" and channels != {3}) or (name == "JPEG" and channels - {1, 3}):
            proposals.not_tried[name] = "the images are not all RGB"
        else:
            proposals.changes.append(_change(pool, pixel_format, name, stock, _prevalence(pool, stock, sample)))
    return proposals


def _change(pool: Pool, pixel_format: PixelFormat, name: str, stock: StockEdit, occurs: float) -> Change:
    def pair_of(item: Any, row: int) -> tuple[Any, Any]:
        return item, pixel_format.write(stock.edit(pixel_format.read(item), pool.rng(f"{name} {row}")), item)

    make = rowwise_maker(pool, pair_of)
    return Change(name, "stock", stock.description, ("as given", "changed"), pool.confirming, make, occurs, stock.kind)


def _prevalence(pool: Pool, stock: StockEdit, sample: list[PixelArray]) -> float:
    """Estimate prevalence as the share of images whose statistic reaches the weakest quartile of the edited images."""
    if stock.statistic is None:
        return 0.0
    rng = pool.rng("traces")
    original = np.array([float(stock.statistic(pixels)) for pixels in sample])
    changed = np.array([float(stock.statistic(stock.edit(pixels, rng).clip(0, 1))) for pixels in sample])
    sign = np.sign((changed - original).mean())
    return float(min((sign * original >= np.quantile(sign * changed, 0.25) - 1e-6).mean(), 0.5))
