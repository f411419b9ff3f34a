"""Ways to change a concept in an input, and nothing else."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor

from claimcard.core.errors import InputError, listing
from claimcard.data.images import open_image, to_image, to_tensor


class WordSwap:
    """Swap whole words or phrases, keeping their letter case: `WordSwap({"he": "she", "him": "her"})`.

    The keys spell the first concept value, and the values the second. Calling it exchanges both ways. A word that
    stands for several on the other side becomes the one listed first.
    """

    def __init__(self, words: Mapping[str, str] | Iterable[tuple[str, str]]) -> None:
        self.words = [(a.strip(), b.strip()) for a, b in (words.items() if isinstance(words, Mapping) else words)]
        sides = [{pair[side].lower() for pair in self.words} for side in (0, 1)]
        if not self.words or "" in sides[0] | sides[1]:
            raise InputError("A swap needs a word on each side, such as he=she.")
        if both := sorted(sides[0] & sides[1]):
            raise InputError(f"{listing(both)} stands on both sides. List each swap once: it works in both directions.")
        # Each word, with its side, its spelling and its counterpart.
        self._known = {
            pair[side].lower(): (side, pair[side], pair[1 - side]) for pair in reversed(self.words) for side in (0, 1)
        }
        choices = "|".join(map(re.escape, sorted(self._known, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        return self._replace(text, (0, 1))

    def versions(self, text: str) -> tuple[str, str]:
        """The text with every listed word on the first side, and on the second."""
        return self._replace(text, (1,)), self._replace(text, (0,))

    def ambiguous(self, text: str) -> bool:
        """Whether the text has a word that stands for several."""
        listed = [word.lower() for pair in set(self.words) for word in pair]
        return any(listed.count(word.lower()) > 1 for word in self._pattern.findall(text))

    def _replace(self, text: str, sides: tuple[int, ...]) -> str:
        if not isinstance(text, str):
            raise InputError(
                f"A word swap takes texts, and got a {type(text).__name__}. Use an image change or a function."
            )

        def other(match: re.Match[str]) -> str:
            found = match[0]
            side, spelled, counterpart = self._known.get(found.lower(), (-1, "", ""))
            if side not in sides or found == spelled:
                return counterpart if side in sides else found
            if found.isupper() and len(found) > 1:
                return counterpart.upper()
            if found.istitle() and " " in found:
                return counterpart.title()
            return counterpart[0].upper() + counterpart[1:] if found[0].isupper() else counterpart.lower()

        return self._pattern.sub(other, text)


def _cast(pixels: Tensor, amount: float) -> Tensor:
    if len(pixels) != 3:
        raise InputError("A colour cast needs three channels. Convert the images to RGB first.")
    return pixels + amount * pixels.new_tensor([1, 0, -1])[:, None, None]


def _blur(pixels: Tensor, amount: float) -> Tensor:
    return torch.from_numpy(gaussian_filter(pixels.cpu().double().numpy(), (0, amount, amount))).to(pixels)


def _mark(pixels: Tensor, amount: float) -> Tensor:
    side, marked = max(round(amount * min(pixels.shape[1:])), 1), pixels.clone()
    marked[:, :side, :side] = 1
    return marked


# Each change, with its usual amount.
IMAGE_CHANGES = {"brightness": (torch.mul, 0.7), "cast": (_cast, 0.1), "blur": (_blur, 1.0), "mark": (_mark, 0.1)}


class ImageChange:
    """Change an image, or a `[channels, height, width]` tensor or array with values from 0 to 1.

    Args:
        kind: `brightness` (multiply by `amount`, 0.7), `cast` (add it to red and take it from blue, 0.1), `blur`
            (Gaussian, in pixels, 1) or `mark` (a white square in the top left corner, as a share of the side, 0.1).
    """

    def __init__(self, kind: str, amount: float | None = None) -> None:
        if kind not in IMAGE_CHANGES:
            raise InputError(f"Unknown image change {kind!r}. Use one of {listing(IMAGE_CHANGES)}.")
        self.kind, self.amount = kind, IMAGE_CHANGES[kind][1] if amount is None else amount
        if not np.isfinite(self.amount) or (self.amount <= 0 and kind != "cast"):
            raise InputError(f"The amount of {kind} is {amount}. Give a positive number.")

    def __call__(self, image: Any) -> Any:
        if isinstance(image, Image.Image):
            return to_image(self(to_tensor(open_image(image))))
        pixels = torch.as_tensor(image) if isinstance(image, Tensor | np.ndarray) else torch.empty(0)
        if (
            pixels.ndim != 3
            or len(pixels) > 4
            or not pixels.is_floating_point()
            or pixels.min() < 0
            or pixels.max() > 1
        ):
            raise InputError(
                "An image change takes images, or [channels, height, width] tensors with values from 0 to 1. "
                "Make the pairs before normalising, and normalise with Subject(module, preprocess=function)."
            )
        return IMAGE_CHANGES[self.kind][0](pixels, self.amount).clamp(0, 1)  # type: ignore[operator]
