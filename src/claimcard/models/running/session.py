"""A model together with inputs that are ready for it: what captures and edits run on."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.edits import Run, contents
from claimcard.core.errors import InputError
from claimcard.core.journal import Journal, key_of
from claimcard.core.site import Site
from claimcard.core.version import __version__
from claimcard.models.borrowing import fingerprint
from claimcard.models.calling import blamed_on_the_model, out_of_memory
from claimcard.models.inputs.encoding import Encoded
from claimcard.models.running.capturing import States
from claimcard.models.running.editing import Binding, check_edit
from claimcard.models.running.fast.engine import Engine
from claimcard.models.running.fast.packed import Packed
from claimcard.models.running.plain import edit_visits
from claimcard.models.tracing.hook_names import HOOK_ORIGIN, check_hook
from claimcard.models.tracing.hook_points import HookPoint, find_hook_point
from claimcard.models.tracing.hooks import visiting
from claimcard.models.tracing.trace import Trace

DEFAULT_GIGABYTES = 2.0
# The shares of the memory budget. The rest is for the statistics of one site at a time.
KEPT, DONORS = 1 / 8, 1 / 8


class Session:
    """Made by `opened`, and valid only inside that block, during which the model must not change.

    The exception is a session on plain hooks that is marked as `learning`. It keeps no states between calls, and
    gradients flow through the donors' passes too.
    """

    learning = False

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.trace = Trace(encoded)
        self._points: dict[Site, HookPoint] = {}
        self._known: dict[Site, States] = {}
        self._hooks_checked: set[tuple[Site, str]] = set()
        self.engine = Engine(self.trace, self._points)
        self._memory = (encoded.interface.memory or DEFAULT_GIGABYTES) * 2**30
        self._held: WeakKeyDictionary[States, float] = WeakKeyDictionary()
        self.journal: Journal | None = None

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.trace.module)

    def hook_point(self, site: Site) -> HookPoint:
        if site not in self._points:
            self._points[site] = find_hook_point(self.trace, site)
        return self._points[site]

    def capture(
        self, sites: Sequence[Site], rows: Indices | None = None, pool: bool = True, under: Run = ()
    ) -> dict[Site, Tensor]:
        """Each site's states: `[rows, d]`, or `[rows, positions, d]` without pooling. `under` edits the pass."""
        rows = self._rows(rows)
        stores = self.read(sites, rows if under else np.unique(rows), pool, under)
        states = {site: store.stacked(rows).cpu() for site, store in stores.items()}
        return {site: value[:, 0] for site, value in states.items()} if pool else states

    def read(
        self,
        sites: Sequence[Site],
        rows: Indices,
        pool: bool = True,
        under: Run = (),
        scores: dict[int, Tensor] | None = None,
    ) -> dict[Site, States]:
        """One pass, whose states go to disk past the memory budget. Each row's outputs are put in `scores`."""
        self.check([under], len(rows))
        stores = {site: self._store(self.hook_point(site), pool, len(rows)) for site in sites}
        done, total = 0, sum(map(self.encoded.length, rows))
        for binding in self._bindings([under], rows):
            self._within_memory(partial(self._collect, list(stores.values()), under, scores), binding)
            done += len(binding.items) * self.encoded.length(binding.batch.rows[0])
            progress.advance(done / total)
        if not (under or self.learning):
            self._known |= {site: store for site, store in stores.items() if store.is_whole}
        return stores

    def keep_work(self, *evidence: Any) -> None:
        """From here on, keep the results of edits in the subject's cache, and reuse any that are there.

        No hash of weights can tell whether a model's code has changed. So `evidence` should hold its unedited outputs.
        """
        if (interface := self.encoded.interface).cache:
            call = interface.answers, interface.chat, interface.batch_size, interface.engine, interface.memory
            key = key_of([__version__, torch.__version__, self.fingerprint, *call, *evidence])
            self.journal = Journal(Path(interface.cache) / key)

    def close(self) -> None:
        if self.journal:
            self.journal.write()

    def run(self, runs: Sequence[Run], rows: Indices | None = None) -> Tensor:
        """`[runs, rows, outputs]`. Rows may repeat, and an edit's per-row values follow their order."""
        rows = self._rows(rows)
        if not runs:
            return self.run([()], rows)[:0]
        self.check(runs, len(rows))
        if torch.is_grad_enabled() and self.encoded.continued and Packed.fits(self.trace, len(runs), rows):
            together = self.engine.together(list(self._bindings(runs, rows)), runs)
            if together is not None:
                return together.cpu()
        journal = None if torch.is_grad_enabled() else self.journal
        call = journal and key_of([rows, *(part for run in runs for part in contents(run))])
        results: list[Tensor] = []
        done = 0

        def place(places: Sequence[int], items: Indices, scores: Tensor) -> None:
            nonlocal done
            if not results:
                results.append(scores.new_empty(len(runs), len(rows), scores.shape[2], device="cpu"))
            results[0][np.ix_(np.array(places), items)] = scores.cpu()
            done += len(places) * len(items)
            progress.advance(min(done / (len(runs) * len(rows)), 1))

        def work(binding: Binding) -> None:
            for places, scores in self.engine.run(binding, runs):
                place(places, binding.items, scores)

        def recall(items: Indices) -> bool:
            if found := journal and journal.get(key_of([call, items])):
                place(range(len(runs)), items, found[0])
                self.engine.adopt(found[1])
            return bool(found)

        for binding in self._bindings(runs, rows, recall):
            self._within_memory(work, binding)
            if journal:
                journal.put(key_of([call, binding.items]), results[0][:, binding.items], self.engine.history)
        return results[0]

    def check(self, runs: Sequence[Run], rows: int) -> None:
        """Refuse edits that do not fit, or whose subspace belongs to another model or to another place in it."""
        for edit in (edit for run in runs for edit in run):
            check_edit(edit, self.hook_point(edit.site), rows, len(self.encoded))
            origin = edit.subspace.origin if edit.subspace else None
            if origin and origin.model and origin.model.startswith(HOOK_ORIGIN):
                self.check_hook(edit.site, origin.model.removeprefix(HOOK_ORIGIN))
            elif origin and origin.model and origin.model != self.fingerprint:
                raise InputError(
                    "This subspace was fitted on a model with other weights, which may have another basis. "
                    "Fit it on this model, or pass subspace.transfer(site) if the bases agree."
                )

    def check_hook(self, site: Site, hook: str) -> None:
        """Refuse a site that is not the place where an autoencoder was trained."""
        if (site, hook) not in self._hooks_checked:
            check_hook(self.trace, self.hook_point(site), hook)
            self._hooks_checked.add((site, hook))

    def _rows(self, rows: Indices | None) -> Indices:
        return np.arange(len(self.encoded)) if rows is None else rows

    def _within_memory(self, work: Callable[[Binding], None], binding: Binding) -> None:
        """On running out of memory, halve the budget and the batch, and go on."""
        try:
            return work(binding)
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            if len(binding.items) == 1 and self.trace.tokens_per_batch(self.trace.module_calls[0].end) == 1:
                raise InputError(
                    "One input alone does not fit in memory. Use smaller inputs, or --dtype bf16."
                ) from error
        self.trace.budget //= 2
        half = -(-len(binding.items) // 2)
        for start in range(0, len(binding.items), half):
            self._within_memory(work, binding.part(slice(start, start + half)))
        return None

    def _store(self, point: HookPoint, pool: bool, rows: int) -> States:
        size = rows * (4 * point.width if pool else self._row_bytes(point))
        on_disk = size + sum(self._held.values()) > KEPT * self._memory and not self.learning
        store = States(self.encoded, point, pool, on_disk)
        self._held[store] = 0 if on_disk else size
        return store

    def _collect(
        self, stores: Sequence[States], under: Run, scores: dict[int, Tensor] | None, binding: Binding
    ) -> None:
        (call, *others), module, score = binding.batch.calls, self.trace.module, self.encoded.interface.score
        visits = edit_visits(binding, call, [under], self._points)
        visits += [(store.point, partial(store.add, binding.batch)) for store in stores]
        with torch.set_grad_enabled(self.learning), self.engine.tuned(), blamed_on_the_model():
            with visiting(module, visits):
                result = call.forward(module)
            if scores is not None:
                parts = [call.scores(result, score), *(other.scores(other.forward(module), score) for other in others)]
                scores |= dict(zip(binding.batch.rows.tolist(), torch.cat(parts, 1).cpu(), strict=True))

    def _bindings(
        self, runs: Sequence[Run], rows: Indices, is_done: Callable[[Indices], bool] = lambda items: False
    ) -> Iterator[Binding]:
        """The rows in batches, each with the donors' states that the runs need."""
        takers = [edit for run in runs for edit in run if edit.values is None]
        points = {edit.site: self.hook_point(edit.site) for edit in takers}
        named = (rows if edit.donors is None else edit.donors for edit in takers)
        given = list({donors.tobytes(): donors for donors in named}.values())
        known = {site: states for site, states in self._known.items() if all(map(states.holds, given))}
        points = {site: point for site, point in points.items() if site not in known}
        for block in np.array_split(np.arange(len(rows)), self._blocks(points.values(), len(given), len(rows))):
            stores: dict[Site, States] = {}
            for items in self.encoded.batched(rows[block], self.trace.tokens_per_batch()):
                if is_done(block[items]):
                    continue
                if points and not stores:
                    stores = {site: States(self.encoded, point, pool=False) for site, point in points.items()}
                    for binding in self._bindings([], np.unique([donors[block] for donors in given])):
                        self._within_memory(partial(self._collect, list(stores.values()), (), None), binding)
                yield Binding(self.encoded, self.encoded.batch(rows[block], items), block[items], known | stores)

    def _row_bytes(self, point: HookPoint) -> float:
        """The most that one row's states take, without pooling."""
        wide = point.site.position in (None, "all", "diff")
        longest = self.encoded.longest + self.encoded.virtual
        return 4 * point.width * (point.positions * longest / self.trace.length if wide else 1)

    def _blocks(self, points: Iterable[HookPoint], donors_each: int, rows: int) -> int:
        """Into how many blocks the rows must go for their donors' states to fit in memory."""
        row_bytes, room = sum(map(self._row_bytes, points)), DONORS * self._memory
        if row_bytes * len(self.encoded) <= room:
            return 1
        return min(math.ceil(row_bytes * donors_each * rows / room), rows)
