"""A model together with inputs that are ready for it: what captures and edits run on."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.edits import Run
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.capturing import States, collect
from claimcard.models.care import fingerprint
from claimcard.models.encoding import Encoded
from claimcard.models.plain import run_plain
from claimcard.models.steps import Binding, check_edit
from claimcard.models.survey import Survey
from claimcard.models.taps import Tap, find_tap

DONOR_BYTES = 256 * 2**20


class Session:
    """Made by `opened`, and valid only inside that block, during which the model must not change."""

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.survey = Survey(encoded)
        self._taps: dict[Site, Tap] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.survey.module)

    def tap(self, site: Site) -> Tap:
        if site not in self._taps:
            self._taps[site] = find_tap(self.survey, site)
        return self._taps[site]

    def capture(self, sites: Sequence[Site], rows: Indices | None = None, pool: bool = True) -> dict[Site, Tensor]:
        """Each site's states: `[rows, d]`, or `[rows, positions, d]` without pooling."""
        rows = self._rows(rows)
        stores = collect(self.survey, [self.tap(site) for site in sites], rows, pool, report=True)
        states = {store.tap.site: store.stacked(rows).cpu() for store in stores}
        return {site: value[:, 0] for site, value in states.items()} if pool else states

    def run(self, runs: Sequence[Run], rows: Indices | None = None) -> Tensor:
        """`[runs, rows, outputs]`. Rows may repeat, and an edit's per-row values follow their order."""
        rows = self._rows(rows)
        if not runs:
            return self.run([()], rows)[:0]
        taps = {edit.site: self.tap(edit.site) for run in runs for edit in run}
        self.check(runs, len(rows))
        scores, done = None, 0
        for block, donors in self._blocks(runs, rows, taps):
            for batch in self.encoded.batches(rows[block], self.survey.tokens_per_batch()):
                binding = Binding(self.encoded, batch, block[batch.items], donors)
                for index, run in enumerate(runs):
                    result = run_plain(binding, run, taps)
                    if scores is None:
                        scores = result.new_empty(len(runs), len(rows), result.shape[1])
                    scores[index, binding.items] = result
                    done += len(batch.rows)
                    progress.advance(done / (len(runs) * len(rows)))
        assert scores is not None
        return scores.cpu()

    def check(self, runs: Sequence[Run], rows: int) -> None:
        """Refuse edits that do not fit, or whose subspace belongs to another model."""
        for edit in (edit for run in runs for edit in run):
            check_edit(edit, self.tap(edit.site), rows, len(self.encoded))
            origin = edit.subspace.origin if edit.subspace else None
            if origin and origin.model and origin.model != self.fingerprint:
                raise InputError(
                    "This subspace was fitted on a model with other weights, which may have another basis. "
                    "Fit it on this model, or pass subspace.transfer(site) if the bases agree."
                )

    def _rows(self, rows: Indices | None) -> Indices:
        return np.arange(len(self.encoded)) if rows is None else rows

    def _blocks(
        self, runs: Sequence[Run], rows: Indices, taps: Mapping[Site, Tap]
    ) -> Iterator[tuple[Indices, dict[Site, States]]]:
        """The rows in blocks whose donors' states fit in memory, each with those states."""
        takers = [edit for run in runs for edit in run if edit.values is None]
        sources = {edit.site: taps[edit.site] for edit in takers}
        given = list({id(edit.donors): rows if edit.donors is None else edit.donors for edit in takers}.values())
        given = list({donors.tobytes(): donors for donors in given}.values())
        longest = max(map(self.encoded.length, range(len(self.encoded)))) / self.survey.length if takers else 1
        row_bytes = sum(
            4 * tap.width * (tap.positions * longest if site.position in (None, "all", "diff") else 1)
            for site, tap in sources.items()
        )
        blocks = 1
        if row_bytes * len(self.encoded) > DONOR_BYTES:
            blocks = min(int(np.ceil(row_bytes * len(given) * len(rows) / DONOR_BYTES)), len(rows))
        for block in np.array_split(np.arange(len(rows)), blocks):
            if not takers:
                yield block, {}
                continue
            with torch.no_grad():
                needed = np.concatenate([donors[block] for donors in given])
                stores = collect(self.survey, list(sources.values()), needed, pool=False)
            yield block, dict(zip(sources, stores, strict=True))
