"""Resolving a site's position to a range of positions in each row of a batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Flags, Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site, is_span
from claimcard.network.inputs.encoding import Encoded


@dataclass(frozen=True, eq=False)
class Selection:
    """A range of the activation's positions for each row.

    Attributes:
        is_text: Whether the positions are the rows' tokens.
        virtual: The number of virtual tokens that an adapter puts before the text's first token.
        front: Each row's amount of left padding.
    """

    start: Indices
    stop: Indices
    is_text: bool
    virtual: int = 0
    front: Indices | None = None

    @property
    def window(self) -> slice:
        """The smallest range that contains every row's range."""
        return slice(int(self.start.min()), int(self.stop.max()))

    @property
    def origin(self) -> Indices:
        """Each row's first position after its left padding."""
        return np.zeros_like(self.start) if self.front is None else self.front

    def places(self) -> Indices:
        """Return each position's offset within its row's range, `[rows, window]`, clipped to that range."""
        places = np.arange(self.window.start, self.window.stop) - self.start[:, None]
        return np.clip(places, 0, (self.stop - self.start - 1)[:, None])

    def mask(self) -> Tensor | None:
        """Return `[rows, window]`, true within each row's range, or None if all rows fill the window."""
        index = np.arange(self.window.start, self.window.stop)
        inside = (index >= self.start[:, None]) & (index < self.stop[:, None])
        return None if inside.all() else torch.from_numpy(inside)

    def weights(self, encoded: Encoded, rows: Indices) -> Tensor:
        """Return mean-pooling weights, `[rows, window, 1]`. Special tokens count only if a row has no other tokens."""
        counted = self.mask()
        if counted is None:
            counted = torch.ones(len(rows), self.window.stop - self.window.start, dtype=torch.bool)
        if self.is_text and encoded.tokens and counted.shape[1] > 1:
            special = torch.from_numpy(self._special_mask(encoded, rows)[:, self.window])
            ordinary = counted & ~special
            counted = torch.where(ordinary.any(1, keepdim=True), ordinary, counted)
        return (counted.double() / counted.sum(1, keepdim=True)).unsqueeze(-1)

    def _special_mask(self, encoded: Encoded, rows: Indices) -> Flags:
        """Return `[rows, positions]`, true at padding, virtual tokens and special tokens."""
        assert encoded.tokens is not None
        special = np.ones((len(rows), self.virtual + encoded.lengths[rows].max()), dtype=bool)
        for item, first in enumerate(self.virtual + self.origin):
            ids = encoded.tokens[rows[item]].ids
            special[item, first : first + len(ids)] = [token in encoded.special_ids for token in ids]
        return special


def virtual_positions(site: Site, encoded: Encoded, positions: int, tokens: int | None) -> int:
    """Return how many of an activation's positions are an adapter's virtual tokens, which precede the text."""
    is_non_text = site.path in encoded.decoder_paths or site.path in encoded.non_text_paths
    if tokens is not None and not is_non_text and positions == tokens + encoded.virtual:
        return encoded.virtual
    return 0


def select(site: Site, encoded: Encoded, rows: Indices, positions: int, tokens: int | None) -> Selection:
    """Resolve a site's position in an activation with `positions` positions, from a pass over `tokens` tokens.

    Positions index the text's own tokens. Only a site without a position also covers virtual tokens.
    """
    in_decoder = site.path in encoded.decoder_paths
    virtual = virtual_positions(site, encoded, positions, tokens)
    is_text = positions - virtual == tokens and not in_decoder and site.path not in encoded.non_text_paths
    front = encoded.front(rows) * is_text
    first = front + virtual
    if is_span(site) or site.position == "mask":
        spans = encoded.span(site, rows)
        if not is_text:
            raise InputError(f"{site.path!r} does not have one activation per token. Leave out '@{site.position}'.")
        return Selection(first + spans[:, 0], first + spans[:, 1], is_text, virtual, front)

    # Answer tokens, which follow the text or the decoder prompt, are never part of a site.
    if is_text:
        lengths = encoded.lengths[rows]
    else:
        lengths = np.full(len(rows), min(len(encoded.decoder), positions) if in_decoder else positions)

    if site.position is None:
        return Selection(front, first + lengths, is_text, virtual, front)
    if site.position == "all":
        return Selection(first, first + lengths, is_text, virtual, front)
    start = first + _position_index(site, lengths, encoded, rows)
    return Selection(start, start + 1, is_text, virtual, front)


def select_in_text(site: Site, encoded: Encoded, row: int) -> range:
    """Return the range of one text's tokens that a site's position covers."""
    length = encoded.length(row)
    selection = select(site, encoded, np.array([row]), length, length)
    return range(selection.start[0], selection.stop[0])


def _position_index(site: Site, lengths: Indices, encoded: Encoded, rows: Indices) -> Indices:
    """Return a site's single position in each row, counted from the start."""
    index = 0
    if isinstance(site.position, int):
        index = site.position
    elif site.position == "last":
        index = -1
    shortest = lengths.min()
    if not -shortest <= index < shortest:
        text = encoded.inputs.describe(rows[lengths.argmin()])
        where = f"the text {text[:50]!r}" if text else "this site"
        raise InputError(
            f"{str(site)!r} is out of range: {where} has {shortest} position(s). Choose a smaller index, or 'last'."
        )
    return index % lengths
