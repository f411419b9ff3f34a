"""Which positions of a batch a site covers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.encoding import Encoded


@dataclass(frozen=True, eq=False)
class Selection:
    """A range of positions for each row. `is_text` says whether they are the rows' tokens."""

    start: Indices
    stop: Indices
    is_text: bool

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
        mask = self.mask()
        counted = (
            torch.ones(len(rows), self.window.stop - self.window.start, dtype=torch.bool) if mask is None else mask
        )
        if self.is_text and encoded.tokens and counted.shape[1] > 1:
            ordinary = counted & ~torch.tensor([encoded.tokens[row].special[self.window] for row in rows])
            counted = torch.where(ordinary.any(1, keepdim=True), ordinary, counted)
        return (counted.double() / counted.sum(1, keepdim=True)).unsqueeze(-1)


def select(site: Site, encoded: Encoded, rows: Indices, positions: int, tokens: int | None) -> Selection:
    """Apply a site's position to an activation with so many `positions`, from a pass over so many `tokens`."""
    in_decoder = site.path in encoded.decoder_paths
    is_text = positions == tokens and not in_decoder
    # Tokens of an answer, which follow those of the text or of a decoder's prompt, are never part of a site.
    length = encoded.length(rows[0]) if is_text else min(len(encoded.decoder), positions) if in_decoder else positions
    if site.position in ("diff", "mask"):
        spans = (
            encoded.spans[rows] if site.position == "diff" else np.add.outer(list(map(encoded.mask_at, rows)), [0, 1])
        )
        if not is_text:
            raise InputError(f"{site.path!r} has no state for each token. Leave out '@{site.position}'.")
        return Selection(spans[:, 0], spans[:, 1], is_text)
    start, stop = 0, length
    if site.position not in (None, "all"):
        index = site.position if isinstance(site.position, int) else -int(site.position == "last")
        if not -length <= index < length:
            where = f"the text {text[:50]!r}" if (text := encoded.inputs.describe(rows[0])) else "this site"
            raise InputError(
                f"{str(site)!r} is out of range: {where} has {length} position(s). Choose a smaller index, or 'last'."
            )
        start, stop = index % length, index % length + 1
    return Selection(np.full(len(rows), start), np.full(len(rows), stop), is_text)
