"""A model together with inputs that are ready for it: what captures and edits run on."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.edits import Run
from claimcard.core.errors import InputError
from claimcard.core.site import Site
from claimcard.models.capturing import States
from claimcard.models.care import fingerprint
from claimcard.models.encoding import Encoded
from claimcard.models.fast.engine import Engine, out_of_memory
from claimcard.models.fast.packed import Packed
from claimcard.models.hooks import visiting
from claimcard.models.plain import edit_visits
from claimcard.models.steps import Binding, check_edit
from claimcard.models.survey import Survey
from claimcard.models.taps import Tap, find_tap

DONOR_BYTES = 256 * 2**20


class Session:
    """Made by `opened`, and valid only inside that block, during which the model must not change.

    The exception is a session on plain hooks that is marked as `learning`. It keeps no states between calls, and
    gradients flow through the donors' passes too.
    """

    learning = False

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.survey = Survey(encoded)
        self._taps: dict[Site, Tap] = {}
        self._known: dict[Site, States] = {}
        self.engine = Engine(self.survey, self._taps)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.survey.module)

    def tap(self, site: Site) -> Tap:
        if site not in self._taps:
            self._taps[site] = find_tap(self.survey, site)
        return self._taps[site]

    def capture(
        self, sites: Sequence[Site], rows: Indices | None = None, pool: bool = True, under: Run = ()
    ) -> dict[Site, Tensor]:
        """Each site's states: `[rows, d]`, or `[rows, positions, d]` without pooling. `under` edits the pass."""
        rows = self._rows(rows)
        self.check([under], len(rows))
        stores = [States(self.encoded, self.tap(site), pool) for site in sites]
        distinct, done = rows if under else np.unique(rows), 0
        for binding in self._bindings([under], distinct):
            self._within_memory(partial(self._collect, stores, under), binding)
            done += len(binding.items)
            progress.advance(done / len(distinct))
        if not (under or self.learning):
            self._known |= {store.tap.site: store for store in stores if store.is_whole}
        states = {store.tap.site: store.stacked(rows).cpu() for store in stores}
        return {site: value[:, 0] for site, value in states.items()} if pool else states

    def run(self, runs: Sequence[Run], rows: Indices | None = None) -> Tensor:
        """`[runs, rows, outputs]`. Rows may repeat, and an edit's per-row values follow their order."""
        rows = self._rows(rows)
        if not runs:
            return self.run([()], rows)[:0]
        self.check(runs, len(rows))
        bindings: Iterable[Binding] = self._bindings(runs, rows)
        if torch.is_grad_enabled() and self.encoded.continued and Packed.fits(self.survey, len(runs), rows):
            bindings = list(bindings)
            if (together := self.engine.together(bindings, runs)) is not None:
                return together.cpu()
        results: list[Tensor] = []
        done = 0

        def work(binding: Binding) -> None:
            nonlocal done
            for places, scores in self.engine.run(binding, runs):
                if not results:
                    results.append(scores.new_empty(len(runs), len(rows), scores.shape[2]))
                results[0][np.ix_(np.array(places), binding.items)] = scores
                done += len(places) * len(binding.items)
                progress.advance(min(done / (len(runs) * len(rows)), 1))

        for binding in bindings:
            self._within_memory(work, binding)
        return results[0].cpu()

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

    def _within_memory(self, work: Callable[[Binding], None], binding: Binding) -> None:
        """On running out of memory, halve the budget and the batch, and go on."""
        try:
            return work(binding)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if len(binding.items) == 1 and self.survey.tokens_per_batch(self.survey.firings[0].end) == 1:
                raise InputError(
                    "One input alone does not fit in memory. Use smaller inputs, or --dtype bf16."
                ) from error
        self.survey.budget //= 2
        half = -(-len(binding.items) // 2)
        for start in range(0, len(binding.items), half):
            self._within_memory(work, binding.part(slice(start, start + half)))
        return None

    def _collect(self, stores: Sequence[States], under: Run, binding: Binding) -> None:
        call = binding.batch.calls[0]
        visits = edit_visits(binding, call, [under], self._taps)
        visits += [(store.tap, partial(store.add, binding.batch)) for store in stores]
        with torch.set_grad_enabled(self.learning), self.engine.tuned(), visiting(self.survey.module, visits):
            call.forward(self.survey.module)

    def _bindings(self, runs: Sequence[Run], rows: Indices) -> Iterator[Binding]:
        """The rows in batches, each with the donors' states that the runs need."""
        takers = [edit for run in runs for edit in run if edit.values is None]
        taps = {edit.site: self.tap(edit.site) for edit in takers}
        named = (rows if edit.donors is None else edit.donors for edit in takers)
        given = list({donors.tobytes(): donors for donors in named}.values())
        known = {site: states for site, states in self._known.items() if all(map(states.holds, given))}
        taps = {site: tap for site, tap in taps.items() if site not in known}
        for block in np.array_split(np.arange(len(rows)), self._blocks(taps.values(), len(given), len(rows))):
            stores = {site: States(self.encoded, tap, pool=False) for site, tap in taps.items()}
            if stores:
                for binding in self._bindings([], np.unique([donors[block] for donors in given])):
                    self._within_memory(partial(self._collect, list(stores.values()), ()), binding)
            for batch in self.encoded.batches(rows[block], self.survey.tokens_per_batch()):
                yield Binding(self.encoded, batch, block[batch.items], known | stores)

    def _blocks(self, taps: Iterable[Tap], donors_each: int, rows: int) -> int:
        """Into how many blocks the rows must go for their donors' states to fit in memory."""
        stretch = self.encoded.longest / self.survey.length
        wide = (None, "all", "diff")
        row_bytes = sum(4 * tap.width * (tap.positions * stretch if tap.site.position in wide else 1) for tap in taps)
        if row_bytes * len(self.encoded) <= DONOR_BYTES:
            return 1
        return min(math.ceil(row_bytes * donors_each * rows / DONOR_BYTES), rows)
