"""A model and its encoded inputs, on which activations are captured and edits are run.

Tokenising, tracing and resolving sites happen once per session, and are shared by the thousands of runs of an audit. A
session also keeps activations within the memory budget, and reuses cached results.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Flags, Indices, to_floats, to_numpy
from claimcard.core.constants import __version__
from claimcard.core.errors import InputError
from claimcard.core.site import Site, is_span
from claimcard.core.user_code import user_code_errors
from claimcard.model.cache import Journal, key_of
from claimcard.model.memo import Memo, keys_of
from claimcard.model.outputs import NonAnswer
from claimcard.model.scores import decisions_from, labels_of
from claimcard.network.edits import Read, Run, run_key_parts, sites_of
from claimcard.network.engine.batches import BatchRunner, Emit
from claimcard.network.engine.capture import ScoreTable, States
from claimcard.network.engine.editing import Binding, block_count, check_edit, donors_needed, unpooled_row_bytes
from claimcard.network.engine.reading import Reading, Request, read_batch
from claimcard.network.forward import map_tensors
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import fingerprint
from claimcard.network.tracing.hook_names import HOOK_ORIGIN, check_hook
from claimcard.network.tracing.hook_points import HookPoint
from claimcard.network.tracing.trace import FLOAT_BYTES

# Fractions of the memory budget. `fast/sharing.py` has two more, and the rest is for one site's statistics at a time.
CAPTURE_FRACTION = 1 / 8
DONOR_FRACTION = 1 / 8

Reduce: TypeAlias = Callable[[Tensor, Indices], Tensor]


class Session(BatchRunner):
    """Runs a model on its encoded inputs. It is valid only inside the block that opened it.

    The model must not change inside that block, unless the session uses plain hooks and sets `learning`. Such a session
    caches no activations between calls, and gradients also flow through the donors' passes.

    Attributes:
        non_answers: The rows on which a language model may have given none of the expected answers. `read` detects them
            in the same pass that fills its score table.
    """

    has_unusable_predict = False
    needs_own_decisions = True  # False if an operating point replaces the model's own decisions.

    def __init__(self, encoded: Encoded) -> None:
        super().__init__(encoded)
        self._unedited: dict[Site, States] = {}
        self._hooks_checked: set[tuple[Site, str]] = set()
        self._bytes_held: WeakKeyDictionary[States, float] = WeakKeyDictionary()
        self.journal: Journal | None = None
        self.non_answers: dict[int, NonAnswer] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.trace.module)

    def capture(
        self,
        sites: Sequence[Site],
        rows: Indices | None = None,
        pool: bool = True,
        under: Run = (),
        ragged: bool = False,
    ) -> dict[Site, Any]:
        """Return each site's activations: `[rows, d]`, or `[rows, positions, d]` without pooling.

        `under` holds edits to apply during the pass. With `ragged`, rows that differ in their number of positions are
        returned as a list of `[positions, d]` tensors.
        """
        rows = self._rows(rows)
        # A repeated row is run only once, unless there are edits, which may have per-row values.
        rows_to_run = rows if under else np.unique(rows)
        states: dict[Site, Any] = {}
        for site, store in self.read(sites, rows_to_run, pool, under).items():
            if ragged and store.is_ragged(rows):
                # An attention pattern has one weight per token of its text, so the padding is cut off.
                widths = self.encoded.lengths[rows] if site.part == "pattern" else [None] * len(rows)
                states[site] = [own[:, :width].cpu() for own, width in zip(store.each(rows), widths, strict=True)]
            else:
                stacked = store.stacked(rows).cpu()  # [rows, positions, d]
                states[site] = stacked[:, 0] if pool else stacked
        return states

    def read(
        self,
        sites: Sequence[Site],
        rows: Indices,
        pool: bool = True,
        under: Run = (),
        table: ScoreTable | None = None,
        memo: Memo | None = None,
    ) -> dict[Site, States]:
        """Capture activations in one pass, spilling to disk beyond the memory budget, and write outputs to `table`.

        Inputs that are in `memo` are not run again.
        """
        self.check([under], len(rows))
        stores = {site: self.new_store(self.hook_point(site), pool, len(rows)) for site in sites}
        request = Request(tuple(stores), pool, with_scores=table is not None)

        def add(items: Indices, reading: Reading) -> None:
            self._add_reading(reading, items, stores, table)

        nbytes = len(rows) * sum(FLOAT_BYTES * store.point.width for store in stores.values())
        is_per_input = pool and not any(is_span(site) or site.part == "pattern" for site in sites)
        if memo and table and is_per_input and not under and memo.fits(len(rows), nbytes):
            self._read_distinct(memo, request, rows, add)
        else:
            self._read(request, under, rows, add)
        if not (under or self.learning):
            self._unedited |= {site: store for site, store in stores.items() if store.is_whole}  # For use as donors.
        return stores

    def memo_keys(self, rows: Indices) -> list[Hashable]:
        encoded = self.encoded
        settings = [*encoded.interface.call_settings, encoded.has_long_answers, encoded.reads_vocabulary]
        return keys_of(encoded.inputs.take(rows), [type(self), *settings])

    def _read_distinct(self, memo: Memo, request: Request, rows: Indices, emit: Emit) -> None:
        """Read only the inputs that no earlier audit has read at these sites."""
        keys = self.memo_keys(rows)
        missing = memo.missing(keys, lambda reading: reading.states.keys() >= set(request.sites))
        # The edits need these rows' layers, which no audit passes on.
        missing = np.union1d(missing, np.flatnonzero(self.engine.kept.holds(request.sites, rows)))

        def remember(items: Indices, reading: Reading) -> None:
            nbytes = sum(part.states.nbytes for part in reading.states.values())
            memo.add([keys[item] for item in missing[items]], reading, nbytes)

        if len(missing):
            self._read(request, (), rows[missing], remember)
        for reading, own_rows, items in memo.find(keys):
            emit(items, reading.take(own_rows, rows[items]))

    def _read(self, request: Request, under: Run, rows: Indices, emit: Emit) -> None:
        lengths = self.encoded.lengths[rows]
        done_tokens = 0
        kept = self.compute_kept_prefixes(request.sites) if not under and 2 * len(rows) >= len(self.encoded) else 0.0

        def collect(items: Indices, reading: Reading) -> None:
            nonlocal done_tokens
            emit(items, reading)
            done_tokens += lengths[items].sum()
            progress.advance(kept + (1 - kept) * done_tokens / lengths.sum())

        bindings = self.bindings([under], rows, request.sites)
        self.each_batch(partial(read_batch, request), [under], bindings, collect, is_local=_records([under]))

    def _add_reading(
        self, reading: Reading, items: Indices, stores: dict[Site, States], table: ScoreTable | None
    ) -> None:
        for site, store in stores.items():
            store.add(reading.states[site])
        if table is not None and reading.scores is not None:
            table.fill([0], items, reading.scores[None])
            self.non_answers |= {int(reading.rows[item]): found for item, found in reading.non_answers.items()}
            self.engine.used |= reading.paths

    def own_decisions(self, rows: Indices) -> Flags | None:
        """Return `[rows, outputs]` decisions from the module's `predict` method, or None if it has no usable one.

        `predict` is called with the same arguments as `forward`.
        """
        predict = getattr(self.trace.module, "predict", None)
        interface = self.encoded.interface
        if not (callable(predict) and self.needs_own_decisions) or interface.score or self.encoded.has_answers:
            return None
        parts: list[Any] = []
        indices = []
        for batch in self.encoded.batches(rows, self.trace.tokens_per_batch()):
            args, kwargs = map_tensors(torch.clone, (batch.calls[0].args, batch.calls[0].kwargs))
            try:
                with user_code_errors("The model's predict failed", "It receives the same arguments as forward."):
                    result = predict(*args, **kwargs)
            except InputError:
                if parts:
                    raise
                self.has_unusable_predict = True  # It may serve another purpose, such as reading files.
                return None
            parts.append(labels_of(result, len(batch.rows)))
            indices.append(batch.items)
        labels = np.concatenate(parts)[np.concatenate(indices).argsort()]
        count = self.run([()], rows[:1]).shape[2]
        return decisions_from(labels, count, lambda: to_floats(self.run([()], rows)[0]), interface.label_classes)

    def in_float32(self, rows: Indices) -> Tensor | None:
        """Return a 16-bit model's `[rows, outputs]` scores computed in float32, or None if that fails."""
        table = ScoreTable(1, len(rows))
        for batch in self.encoded.batches(rows, self.trace.tokens_per_batch()):
            columns = [scores for call in batch.calls if (scores := self.trace.in_float32(call)) is not None]
            if len(columns) < len(batch.calls):
                return None
            table.fill([0], batch.items, self.encoded.by_answer(torch.cat(columns, 1), batch.rows)[None])
        return table.scores[0]

    def enable_cache(self, *evidence: Any) -> None:
        """Start caching the results of edits in the subject's cache folder, and reuse those already there.

        A hash of the weights cannot detect a change in the model's code, so `evidence` should include its unedited
        outputs.
        """
        if (interface := self.encoded.interface).cache:
            call = interface.answers, interface.chat, interface.batch_size, interface.engine, interface.memory
            generation = interface.generate, interface.temperature, interface.samples
            # The token ids are a proxy for the tokenizer, the chat template and truncation.
            tokens = key_of(row.ids for row in self.encoded.tokens or ())
            key = key_of([__version__, torch.__version__, self.fingerprint, *call, *generation, tokens, *evidence])
            self.journal = Journal(Path(interface.cache) / key)

    def close(self) -> None:
        if self.journal:
            self.journal.write()

    def run(self, runs: Sequence[Run], rows: Indices | None = None, reduce: Reduce | None = None) -> Tensor:
        """Return `[runs, rows, outputs]` scores. Rows may repeat, and an edit's per-row values follow their order.

        `reduce` replaces each batch's scores as soon as they exist. It also receives the batch's indices into `rows`.
        """
        rows = self._rows(rows)
        if not runs:
            return self.run([()], rows)[:0]  # The number of outputs is known only after a pass.
        self.check(runs, len(rows))

        # A cached result, or a worker's, has neither gradients nor activations.
        is_local = torch.is_grad_enabled() or reduce is not None or _records(runs)
        journal = None if is_local else self.journal
        table = ScoreTable(len(runs), len(rows))
        request = journal and key_of([rows, *chain.from_iterable(map(run_key_parts, runs))])

        def fill(items: Indices, result: tuple[list[int], Tensor]) -> None:
            run_indices, scores = result
            scores = self.encoded.by_answer(scores, rows[items])
            table.fill(run_indices, items, reduce(scores, items) if reduce else scores)
            progress.advance(table.fraction_filled)

        def load_cached(items: Indices) -> bool:
            cached = journal and journal.get(key_of([request, items]))
            if not cached:
                return False
            scores, history = cached
            table.fill(range(len(runs)), items, torch.from_numpy(scores))
            progress.advance(table.fraction_filled)
            self.engine.adopt(history)
            return True

        def save(items: Indices) -> None:
            if journal:
                journal.put(key_of([request, items]), to_numpy(table.of_items(items)), self.engine.history)

        bindings = self.bindings(runs, rows, is_done=load_cached)
        self.each_batch(_run_batch, runs, bindings, fill, save, is_local, self.shares_of(runs, len(rows)))
        return table.scores

    def check(self, runs: Sequence[Run], rows: int) -> None:
        """Raise an error if an edit has the wrong shape, or its subspace was fitted on another model or site."""
        for edit in chain(*runs):
            check_edit(edit, self.hook_point(edit.site), rows, len(self.encoded))
            if not (edit.subspace and edit.subspace.origin and edit.subspace.origin.model):
                continue
            fitted_on = edit.subspace.origin.model
            if fitted_on.startswith(HOOK_ORIGIN):
                self.check_hook(edit.site, fitted_on.removeprefix(HOOK_ORIGIN))
            elif fitted_on != self.fingerprint:
                raise InputError(
                    "This subspace was fitted on a model with other weights, which may have another basis. "
                    "Fit it on this model, or pass subspace.transfer(site) if the bases agree."
                )

    def check_hook(self, site: Site, hook: str) -> None:
        """Raise an error if the site is not the hook point on which an autoencoder was trained."""
        if (site, hook) not in self._hooks_checked:
            check_hook(self.trace, self.hook_point(site), hook)
            self._hooks_checked.add((site, hook))

    def _rows(self, rows: Indices | None) -> Indices:
        return np.arange(len(self.encoded)) if rows is None else rows

    def new_store(self, point: HookPoint, pool: bool, rows: int) -> States:
        row_bytes = FLOAT_BYTES * point.width if pool else unpooled_row_bytes(self.trace, point)
        size = rows * row_bytes
        over_budget = size + sum(self._bytes_held.values()) > CAPTURE_FRACTION * self.memory
        on_disk = over_budget and not self.learning  # Gradients cannot pass through a file.
        store = States(self.encoded, point, pool, on_disk)
        if not on_disk:
            self._bytes_held[store] = size
        return store

    def bindings(
        self,
        runs: Sequence[Run],
        rows: Indices,
        captured_sites: Sequence[Site] = (),
        is_done: Callable[[Indices], bool] = lambda items: False,
        max_rows: int | None = None,
    ) -> Iterator[Binding]:
        """Yield each batch with the donor activations that the runs need. `captured_sites` are hooked too.

        If `max_rows` is given, the batches are formed for sharing prefixes, and have at most that many rows.
        """
        visited = [*captured_sites, *sites_of(runs)]
        points = [self.hook_point(site) for site in visited]
        is_captured_unedited = not (self.learning or (captured_sites and any(runs)))
        is_for_tree = bool(max_rows) or (is_captured_unedited and self.engine.shares_prefixes(runs, captured_sites))
        donor_sites, donor_lists = donors_needed(runs, rows)
        subspaces: dict[Hashable, tuple[Tensor, Tensor]] = {}
        cached = {}
        for site in donor_sites:
            if site in self._unedited and all(map(self._unedited[site].holds, donor_lists)):
                cached[site] = self._unedited[site]
        missing = [self.hook_point(site) for site in donor_sites if site not in cached]
        # A site's own activations may also save a pass.
        cached |= {site: self._unedited[site] for site in visited if site in self._unedited and site not in donor_sites}

        # Missing donor activations are captured one block of rows at a time, and only if the block has work left.
        blocks = block_count(self.trace, missing, len(donor_lists), len(rows), DONOR_FRACTION * self.memory)
        for block in np.array_split(np.arange(len(rows)), blocks):
            captured: dict[Site, States] = {}
            if is_for_tree:
                batches = self.engine.sharing.batched(rows[block], points, max_rows)
            else:
                batches = self.batched_by_reuse(rows[block], visited, any(runs))
            for items in batches:
                if is_done(block[items]):
                    continue
                if missing and not captured:
                    donor_rows = np.unique([donors[block] for donors in donor_lists])
                    captured = self._capture_donors(missing, donor_rows)
                batch = self.encoded.batch(rows[block], items)
                yield Binding(self.encoded, batch, block[items], cached | captured, subspaces, is_for_tree)

    def _capture_donors(self, points: Sequence[HookPoint], rows: Indices) -> dict[Site, States]:
        stores = {point.site: States(self.encoded, point, pool=False) for point in points}
        work = partial(read_batch, Request(tuple(stores), pool=False, with_scores=False))

        def collect(items: Indices, reading: Reading) -> None:
            self._add_reading(reading, items, stores, None)

        self.each_batch(work, [()], self.bindings([()], rows, tuple(stores)), collect)
        return stores


def _run_batch(runner: BatchRunner, runs: Sequence[Run], binding: Binding, emit: Emit, share: slice) -> None:
    for result in runner.engine.run(binding, runs, share):
        emit(binding.items, result)


def _records(runs: Sequence[Run]) -> bool:
    return any(isinstance(edit, Read) for edit in chain(*runs))
