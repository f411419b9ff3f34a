"""Ways to change a concept in an input, and nothing else."""

import operator
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from claimcard.core.arrays import converted_like, is_array, is_floating, to_numpy
from claimcard.core.errors import InputError, listing
from claimcard.data.images import PixelArray, open_image, to_image, to_pixels
from claimcard.data.words import bare, in_case_of, is_turkish, is_unspaced, pieces, same_word, tidy

# MERGED: Changing a concept in a text by swapping words.


class _Entry(NamedTuple):
    """A listed word. Its `side` is 0 or 1, or None if it is to stay as it is."""

    word: str
    counterpart: str
    side: int | None
    length: int  # In pieces.


class WordSwap:
    """Swap whole words or phrases, keeping their letter case.

    Calling it exchanges both ways. A word that stands for several on the other side becomes the one listed first.

    In a script without spaces, a word also matches inside a longer one. To keep the longer word as it is, pair it
    with itself: `WordSwap({"他": "她", "其他": "其他"})`.

    Args:
        words: Pairs of words, or a mapping. The first of each spells the first concept value, and the other the second.

    Raises:
        InputError: If a side is empty, or a word stands on both sides.

    Examples:
        >>> cc.WordSwap({"he": "she", "him": "her"})("He thanked her.")
        'She thanked him.'
    """

    def __init__(self, words: Mapping[str, str] | Iterable[tuple[str, str]]) -> None:
        given = words.items() if isinstance(words, Mapping) else words
        pairs = [(first.strip(), second.strip()) for first, second in given]
        if not pairs or not all(first and second for first, second in pairs):
            raise InputError("A swap needs a word on each side, such as he=she.")
        self._turkish = any(is_turkish(f"{first} {second}") for first, second in pairs)
        # A word that is paired with itself shields a shorter word inside it from the swap.
        kept = [first for first, second in pairs if first == second and _holds_another(first, pairs)]
        self.words = [(first, second) for first, second in pairs if first != second or first not in kept]

        entries = [_Entry(word, word, None, len(pieces(word))) for word in kept]
        for first, second in dict.fromkeys(self.words):
            entries.append(_Entry(first, second, 0, len(pieces(first))))
            entries.append(_Entry(second, first, 1, len(pieces(second))))
        # By their first piece, and the longest first.
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: -entry.length):
            self._entries[bare(pieces(entry.word)[0])].append(entry)
        if both := sorted({entry.word for entry in entries if self._is_on_both_sides(entry)}):
            raise InputError(f"{listing(both)} stands on both sides. List each swap once: it works in both directions.")

    def __call__(self, text: str) -> str:
        return self._replace(text, sides=(0, 1))

    def versions(self, text: str) -> tuple[str, str]:
        """The text under each of the concept's two values.

        Args:
            text: A text, which may have words of both sides.

        Returns:
            The text with every listed word on the first side, and with every one on the second.

        Raises:
            InputError: If `text` is no text.

        Examples:
            >>> cc.WordSwap({"he": "she", "him": "her"}).versions("He thanked her.")
            ('He thanked him.', 'She thanked her.')
        """
        return self._replace(text, sides=(1,)), self._replace(text, sides=(0,))

    def ambiguous(self, text: str) -> bool:
        """Whether a swap of this text should be read by a person.

        Args:
            text: The text before the swap.

        Returns:
            True if it has a word that stands for several.

        Examples:
            >>> cc.WordSwap({"him": "her", "his": "her"}).ambiguous("I saw her")
            True
        """
        return any(len(entries) > 1 for _, entries in self._parts(text, self._is_turkish(text)))

    def _matches_unspaced(self, text: str) -> bool:
        """Whether the text has a listed word that could be a part of a longer one."""
        return any(entries and is_unspaced(part) for part, entries in self._parts(text, self._is_turkish(text)))

    def _is_turkish(self, text: str) -> bool:
        return self._turkish or is_turkish(text)

    def _is_on_both_sides(self, entry: _Entry) -> bool:
        matching = self._longest_match(pieces(entry.word), 0, self._turkish)
        return any(other.side != entry.side for other in matching)

    def _longest_match(self, cut: list[str], start: int, turkish: bool) -> list[_Entry]:
        """The entries of the longest listed word that begins at this piece, in the order of the list."""
        matching = []
        for entry in self._entries.get(bare(cut[start]), ()):
            if same_word("".join(cut[start : start + entry.length]), entry.word, turkish):
                matching.append(entry)
        return [entry for entry in matching if entry.length == matching[0].length]

    def _parts(self, text: str, turkish: bool) -> Iterator[tuple[str, list[_Entry]]]:
        """The whole text in parts, each with its entries if it is a listed word."""
        cut = pieces(text)
        done = 0
        for start, piece in enumerate(cut):
            if start < done or bare(piece) not in self._entries:
                continue
            if entries := self._longest_match(cut, start, turkish):
                yield "".join(cut[done:start]), []
                done = start + entries[0].length
                yield "".join(cut[start:done]), entries
        yield "".join(cut[done:]), []

    def _replace(self, text: str, sides: tuple[int, ...]) -> str:
        """The text, with each listed word of these sides turned into its counterpart."""
        if not isinstance(text, str):
            raise InputError(
                f"A word swap takes texts, and got a {type(text).__name__}. Use an image change or a function, or "
                "for conversations write both versions and give them a pair id."
            )
        turkish = self._is_turkish(text)
        # A tokenizer tells é from e with an accent, so new words are stored as the text around them is.
        decomposed = unicodedata.is_normalized("NFD", text) and not unicodedata.is_normalized("NFC", text)
        result = []
        for part, entries in self._parts(text, turkish):
            if not entries or entries[0].side not in sides:
                result.append(part)
                continue
            entry = entries[0]
            as_listed = tidy(part) == tidy(entry.word)
            new = entry.counterpart if as_listed else in_case_of(part, entry.counterpart, turkish)
            result.append(unicodedata.normalize("NFD" if decomposed else "NFC", new))
        return "".join(result)


def _holds_another(word: str, pairs: list[tuple[str, str]]) -> bool:
    """Whether a word that is swapped is a part of this one."""
    return any(bare(first) in bare(word) or bare(second) in bare(word) for first, second in pairs if first != second)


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
