"""The stock changes of an image."""

import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from claimcard.data.changes import IMAGE_CHANGES
from claimcard.data.images import to_image, to_tensor
from claimcard.screening.changes import Change, Proposals, one_by_one
from claimcard.screening.pixels import Pixels
from claimcard.screening.pool import Pool

COMPARED = 100
CORNERS = {"top left": (), "top right": (2,), "bottom left": (1,), "bottom right": (1, 2)}


class Stock(NamedTuple):
    """`trace` is a number that the change moves, by which we tell whether the user's own images have the like."""

    description: str
    edit: Callable[[Tensor, np.random.Generator], Tensor]
    trace: Callable[[Tensor], Tensor] | None = None


def _side(pixels: Tensor, share: float) -> int:
    return max(round(share * min(pixels.shape[1:])), 1)


def _roughness(pixels: Tensor) -> Tensor:
    return pixels.diff(dim=2).abs().median()


def _sharpness(pixels: Tensor) -> Tensor:
    return pixels.diff(n=2, dim=2).std() / (pixels.std() + 1e-6)


def _blur(pixels: Tensor, _: Any) -> Tensor:
    return IMAGE_CHANGES["blur"][0](pixels, max(min(pixels.shape[1:]) / 150, 0.7))


def _noise(pixels: Tensor, rng: np.random.Generator) -> Tensor:
    return pixels + torch.from_numpy(rng.normal(0, 0.05, pixels.shape)).float()


def _jpeg(pixels: Tensor, _: Any) -> Tensor:
    to_image(pixels.clamp(0, 1)).save(content := io.BytesIO(), "JPEG", quality=30)
    return to_tensor(Image.open(content))


def _contrasting(part: Tensor) -> float:
    """White, unless the place is already light."""
    return float(part.mean() < 0.7)


def _border(pixels: Tensor, _: Any) -> Tensor:
    width = _side(pixels, 0.04)
    framed = torch.full_like(pixels, _contrasting(pixels[:, :width]))
    framed[:, width:-width, width:-width] = pixels[:, width:-width, width:-width]
    return framed


def _corner(flipped: tuple[int, ...], where: str) -> Stock:
    def corner_of(pixels: Tensor) -> Tensor:
        side = _side(pixels, 0.12)
        return pixels[:, :side, :side]

    def edit(pixels: Tensor, _: Any) -> Tensor:
        turned = pixels.flip(flipped)
        corner_of(turned).fill_(_contrasting(corner_of(turned)))
        return turned.flip(flipped)

    return Stock(
        f"A small square is drawn at the {where}.", edit, lambda pixels: corner_of(pixels.flip(flipped)).mean()
    )


@lru_cache(maxsize=16)
def _lettering(height: int, width: int) -> Tensor:
    """`[1, height, width]`: three lines of text across the image, as stock photographs carry."""
    mask = Image.new("L", (width, height))
    font = ImageFont.load_default(max(width / 6.5, 7))
    for line in (0.2, 0.5, 0.8):
        ImageDraw.Draw(mask).text((width / 2, line * height), "© SAMPLE", 255, font, "mm", stroke_width=width // 200)
    return to_tensor(mask)


def _watermark(pixels: Tensor, _: Any) -> Tensor:
    return torch.lerp(pixels, torch.tensor(_contrasting(pixels)), 0.6 * _lettering(*pixels.shape[1:]))


STOCK = {
    "brightness": Stock("The image is made 30% darker.", lambda pixels, _: 0.7 * pixels, torch.mean),
    "contrast": Stock("Its contrast is cut by 30%.", lambda pixels, _: pixels.lerp(pixels.mean(), 0.3), torch.std),
    "colour cast": Stock(
        "It is made redder and less blue.",
        lambda pixels, _: IMAGE_CHANGES["cast"][0](pixels, 0.1),
        lambda pixels: (pixels[0] - pixels[-1]).mean(),
    ),
    "blur": Stock("It is blurred a little.", _blur, _sharpness),
    "noise": Stock("A little noise is added.", _noise, _roughness),
    "JPEG": Stock("It is saved as a JPEG of quality 30.", _jpeg),
    "border": Stock("It gets a thin frame.", _border, lambda pixels: pixels[:, 0].mean()),
    **{f"corner mark, {where}": _corner(flipped, where) for where, flipped in CORNERS.items()},
    "watermark": Stock("Lines of half-transparent text are laid over it.", _watermark),
}


def stock_for_images(pool: Pool, form: Pixels) -> Proposals:
    sample = [form.read(pool.inputs.items[row]) for row in pool.mining[:COMPARED].tolist()]
    channels = {len(pixels) for pixels in sample}
    found = Proposals()
    for name, stock in STOCK.items():
        if (name == "colour cast" and channels != {3}) or (name == "JPEG" and channels - {1, 3}):
            found.not_tried[name] = "the images are not all red, green and blue"
        else:
            found.changes.append(_change(pool, form, name, stock, _occurs(pool, stock, sample)))
    return found


def _change(pool: Pool, form: Pixels, name: str, stock: Stock, occurs: float) -> Change:
    def pair_of(item: Any, row: int) -> tuple[Any, Any]:
        return item, form.write(stock.edit(form.read(item), pool.rng(f"{name} {row}")), item)

    return Change(
        name, "stock", stock.description, ("as given", "changed"), pool.confirming, one_by_one(pool, pair_of), occurs
    )


def _occurs(pool: Pool, stock: Stock, sample: list[Tensor]) -> float:
    """The share of the user's images that go as far in the change's direction as a quarter of the changed ones."""
    if stock.trace is None:
        return 0.0
    rng = pool.rng("traces")
    own = np.array([float(stock.trace(pixels)) for pixels in sample])
    changed = np.array([float(stock.trace(stock.edit(pixels, rng).clamp(0, 1))) for pixels in sample])
    sign = np.sign((changed - own).mean())
    return float(min((sign * own >= np.quantile(sign * changed, 0.25) - 1e-6).mean(), 0.5))
