"""Which positions of a batch a site covers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.inputs.encoding import Encoded


@dataclass(frozen=True, eq=False)
class Selection:
    """A range of the activation's positions for each row.

    Attributes:
        is_text: Whether the positions are the rows' tokens.
        virtual: How many of the activation's positions come before the text's first token.
    """

    start: Indices
    stop: Indices
    is_text: bool
    virtual: int = 0

    @property
    def window(self) -> slice:
        """The range that takes in every row's."""
        return slice(int(self.start.min()), int(self.stop.max()))

    def mask(self) -> Tensor | None:
        """`[rows, window]`, true at each row's own positions. None if all rows fill the window."""
        index = np.arange(self.window.start, self.window.stop)
        inside = (index >= self.start[:, None]) & (index < self.stop[:, None])
        return None if inside.all() else torch.from_numpy(inside)

    def weights(self, encoded: Encoded, rows: Indices) -> Tensor:
        """`[rows, window, 1]`, for a mean over each row's positions. Special tokens count only if they are alone."""
        counted = self.mask()
        if counted is None:
            counted = torch.ones(len(rows), self.window.stop - self.window.start, dtype=torch.bool)
        if self.is_text and encoded.tokens and counted.shape[1] > 1:
            special = torch.tensor([self._special(encoded, row)[self.window] for row in rows])
            ordinary = counted & ~special
            counted = torch.where(ordinary.any(1, keepdim=True), ordinary, counted)
        return (counted.double() / counted.sum(1, keepdim=True)).unsqueeze(-1)

    def _special(self, encoded: Encoded, row: int) -> list[bool]:
        """For each of a row's positions, whether its token is virtual or special."""
        assert encoded.tokens is not None
        return [True] * self.virtual + [token in encoded.special_ids for token in encoded.tokens[row].ids]


def virtual_positions(site: Site, encoded: Encoded, positions: int, tokens: int | None) -> int:
    """How many of an activation's positions are an adapter's virtual tokens, which come before the text."""
    beside_text = site.path in encoded.decoder_paths or site.path in encoded.non_text_paths
    if tokens is not None and not beside_text and positions == tokens + encoded.virtual:
        return encoded.virtual
    return 0


def select(site: Site, encoded: Encoded, rows: Indices, positions: int, tokens: int | None) -> Selection:
    """Apply a site's position to an activation with so many `positions`, from a pass over so many `tokens`.

    Positions count the text's own tokens. Only a site without a position covers virtual tokens too.
    """
    in_decoder = site.path in encoded.decoder_paths
    virtual = virtual_positions(site, encoded, positions, tokens)
    is_text = positions - virtual == tokens and not in_decoder and site.path not in encoded.non_text_paths
    if site.position in ("diff", "mask"):
        spans = _spans(site, encoded, rows)
        if not is_text:
            raise InputError(f"{site.path!r} has no state for each token. Leave out '@{site.position}'.")
        return Selection(virtual + spans[:, 0], virtual + spans[:, 1], is_text, virtual)

    # Tokens of an answer, which follow those of the text or of a decoder's prompt, are never part of a site.
    if is_text:
        length = encoded.length(rows[0])
    elif in_decoder:
        length = min(len(encoded.decoder), positions)
    else:
        length = positions

    stop = virtual + length
    if site.position is None:
        start = 0
    elif site.position == "all":
        start = virtual
    else:
        start = virtual + _index(site, length, encoded, rows[0])
        stop = start + 1
    return Selection(np.full(len(rows), start), np.full(len(rows), stop), is_text, virtual)


def _spans(site: Site, encoded: Encoded, rows: Indices) -> Indices:
    """`[rows, 2]`: the start and stop of a position that differs from row to row."""
    if site.position == "diff":
        return encoded.spans[rows]
    masks = list(map(encoded.mask_at, rows))
    return np.add.outer(masks, [0, 1])


def _index(site: Site, length: int, encoded: Encoded, row: int) -> int:
    """A site's one position, counted from the start."""
    index = 0
    if isinstance(site.position, int):
        index = site.position
    elif site.position == "last":
        index = -1
    if not -length <= index < length:
        text = encoded.inputs.describe(row)
        where = f"the text {text[:50]!r}" if text else "this site"
        raise InputError(
            f"{str(site)!r} is out of range: {where} has {length} position(s). Choose a smaller index, or 'last'."
        )
    return index % length
