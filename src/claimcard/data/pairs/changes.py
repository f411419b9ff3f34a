"""Changes that alter only the concept in an input: word swaps for texts, and pixel changes for images."""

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
from claimcard.data.words import (
    is_turkish,
    is_unspaced,
    match_case,
    normalise_text,
    same_word,
    split_segments,
    strip_case_and_accents,
)


class _Entry(NamedTuple):
    """A word in the swap list. `side` is 0 or 1, or None for a protected word, which is never replaced."""

    word: str
    counterpart: str
    side: int | None
    length: int  # The number of segments.


class WordSwap:
    """Swap whole words or phrases, preserving their letter case.

    Calling it swaps in both directions. A word with several counterparts is replaced by the one listed first.

    In a script without spaces, a word also matches inside a longer word. To protect the longer word, pair it with
    itself: `WordSwap({"他": "她", "其他": "其他"})`.

    Args:
        words: Pairs of words, or a mapping. Each pair has a word for the first concept value, then one for the second.

    Raises:
        InputError: If a side is empty, or a word appears on both sides.

    Examples:
        >>> cc.WordSwap({"he": "she", "him": "her"})("He thanked her.")
        'She thanked him.'
    """

    def __init__(self, words: Mapping[str, str] | Iterable[tuple[str, str]]) -> None:
        listed = words.items() if isinstance(words, Mapping) else words
        pairs = [(first.strip(), second.strip()) for first, second in listed]
        if not pairs or not all(first and second for first, second in pairs):
            raise InputError("A swap needs a word on each side, such as he=she.")
        self._turkish = any(is_turkish(f"{first} {second}") for first, second in pairs)
        # A word that is paired with itself protects a shorter word inside it from the swap.
        protected = [first for first, second in pairs if first == second and _contains_swapped_word(first, pairs)]
        self.words = [(first, second) for first, second in pairs if first != second or first not in protected]

        entries = [_Entry(word, word, None, len(split_segments(word))) for word in protected]
        for first, second in dict.fromkeys(self.words):
            entries.append(_Entry(first, second, 0, len(split_segments(first))))
            entries.append(_Entry(second, first, 1, len(split_segments(second))))
        # Indexed by first segment, longest entry first.
        self._entries: dict[str, list[_Entry]] = defaultdict(list)
        for entry in sorted(entries, key=lambda entry: -entry.length):
            self._entries[strip_case_and_accents(split_segments(entry.word)[0])].append(entry)
        if both := sorted({entry.word for entry in entries if self._is_on_both_sides(entry)}):
            raise InputError(f"{listing(both)} is on both sides. List each swap once: it works in both directions.")

    def __call__(self, text: str) -> str:
        return self._swap(text, sides=(0, 1))

    def versions(self, text: str) -> tuple[str, str]:
        """Return the version of a text for each of the two concept values.

        Args:
            text: A text, which may contain words from both sides.

        Returns:
            The text using only words from the first side, and the text using only words from the second.

        Raises:
            InputError: If `text` is not a string.

        Examples:
            >>> cc.WordSwap({"he": "she", "him": "her"}).versions("He thanked her.")
            ('He thanked him.', 'She thanked her.')
        """
        return self._swap(text, sides=(1,)), self._swap(text, sides=(0,))

    def ambiguous(self, text: str) -> bool:
        """Whether the swap of a text is ambiguous, and should be checked by a person.

        Args:
            text: The text before the swap.

        Returns:
            True if it contains a word with several counterparts.

        Examples:
            >>> cc.WordSwap({"him": "her", "his": "her"}).ambiguous("I saw her")
            True
        """
        return any(len(entries) > 1 for _, entries in self._split(text, self._is_turkish(text)))

    def _matches_unspaced(self, text: str) -> bool:
        """Whether a listed word matches in a script without spaces, where it could be part of a longer word."""
        return any(entries and is_unspaced(part) for part, entries in self._split(text, self._is_turkish(text)))

    def _is_turkish(self, text: str) -> bool:
        return self._turkish or is_turkish(text)

    def _is_on_both_sides(self, entry: _Entry) -> bool:
        matching = self._longest_match(split_segments(entry.word), 0, self._turkish)
        return any(other.side != entry.side for other in matching)

    def _longest_match(self, segments: list[str], start: int, turkish: bool) -> list[_Entry]:
        """Return the entries of the longest listed word that begins at segment `start`, in list order."""
        matching = []
        for entry in self._entries.get(strip_case_and_accents(segments[start]), ()):
            if same_word("".join(segments[start : start + entry.length]), entry.word, turkish):
                matching.append(entry)
        return [entry for entry in matching if entry.length == matching[0].length]

    def _split(self, text: str, turkish: bool) -> Iterator[tuple[str, list[_Entry]]]:
        """Split the text into parts, and yield each with its entries, which are empty unless it is a listed word."""
        segments = split_segments(text)
        end = 0
        for start, piece in enumerate(segments):
            if start < end or strip_case_and_accents(piece) not in self._entries:
                continue
            if entries := self._longest_match(segments, start, turkish):
                yield "".join(segments[end:start]), []
                end = start + entries[0].length
                yield "".join(segments[start:end]), entries
        yield "".join(segments[end:]), []

    def _swap(self, text: str, sides: tuple[int, ...]) -> str:
        """Replace each listed word from these sides by its counterpart."""
        if not isinstance(text, str):
            raise InputError(
                f"A word swap accepts only texts, but got a {type(text).__name__}. Use an image change or a function, "
                "or for conversations write both versions and give them a pair id."
            )
        turkish = self._is_turkish(text)
        # Tokenizers distinguish composed from decomposed accents, so new words follow the text's Unicode form.
        decomposed = unicodedata.is_normalized("NFD", text) and not unicodedata.is_normalized("NFC", text)
        result = []
        for part, entries in self._split(text, turkish):
            if not entries or entries[0].side not in sides:
                result.append(part)
                continue
            entry = entries[0]
            as_listed = normalise_text(part) == normalise_text(entry.word)
            new = entry.counterpart if as_listed else match_case(part, entry.counterpart, turkish)
            result.append(unicodedata.normalize("NFD" if decomposed else "NFC", new))
        return "".join(result)


def _contains_swapped_word(word: str, pairs: list[tuple[str, str]]) -> bool:
    """Whether this word contains a word that is swapped."""
    return any(
        strip_case_and_accents(first) in strip_case_and_accents(word)
        or strip_case_and_accents(second) in strip_case_and_accents(word)
        for first, second in pairs
        if first != second
    )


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


# Each change's function and default amount.
IMAGE_CHANGES = {"brightness": (operator.mul, 0.7), "cast": (_cast, 0.1), "blur": (_blur, 1.0), "mark": (_mark, 0.1)}


class ImageChange:
    """Change an image, or a `[channels, height, width]` tensor or array with values from 0 to 1.

    Args:
        kind: `brightness`, `cast`, `blur` or `mark`.
        amount: For `brightness`, a factor (default 0.7). For `cast`, the amount added to red and subtracted from blue
            (0.1). For `blur`, the Gaussian's σ in pixels (1). For `mark`, the side of a white square in the top left
            corner, as a fraction of the image's shorter side (0.1).

    Raises:
        InputError: If the kind is unknown, or the amount is not positive. Only a cast may be negative.

    Examples:
        >>> cc.ImageChange("brightness", 0.5)(torch.ones(3, 8, 8)).max()
        tensor(0.5000)
    """

    def __init__(self, kind: str, amount: float | None = None) -> None:
        if kind not in IMAGE_CHANGES:
            raise InputError(f"Unknown image change {kind!r}. Use one of {listing(IMAGE_CHANGES)}.")
        _, default_amount = IMAGE_CHANGES[kind]
        self.kind = kind
        self.amount = default_amount if amount is None else amount
        if not np.isfinite(self.amount) or (self.amount <= 0 and kind != "cast"):
            raise InputError(f"The amount of {kind} is {amount}. Give a positive number.")

    def __call__(self, image: Any) -> Any:
        if isinstance(image, Image.Image):
            return to_image(self(to_pixels(open_image(image))))
        if not (is_array(image) and _are_pixels(pixels := to_numpy(image))):
            raise InputError(
                "An image change accepts images, or [channels, height, width] tensors with values from 0 to 1. Make "
                "the pairs before normalising, and normalise with Subject(module, preprocess=function)."
            )
        change, _ = IMAGE_CHANGES[self.kind]
        return converted_like(change(pixels, float(self.amount)).clip(0, 1), image)


def _are_pixels(pixels: PixelArray) -> bool:
    if pixels.ndim != 3 or len(pixels) > 4 or not is_floating(pixels):
        return False
    return not (pixels.min() < 0 or pixels.max() > 1)
