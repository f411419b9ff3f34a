"""A model and its encoded inputs, on which activations are captured and edits are run.

Tokenising, tracing and resolving sites happen once per session, and are shared by the thousands of runs of an audit. A
session also splits the rows into batches, keeps activations within the memory budget, and reuses cached results.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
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
from claimcard.core.site import Site, check_position
from claimcard.core.user_code import out_of_memory, user_code_errors
from claimcard.model.cache import Journal, key_of
from claimcard.model.outputs import NonAnswer
from claimcard.model.scores import decisions_from, labels_of
from claimcard.network.edits import Read, Run, run_key_parts
from claimcard.network.engine.capture import ScoreTable, States
from claimcard.network.engine.editing import Binding, block_count, check_edit, donors_needed, unpooled_row_bytes
from claimcard.network.engine.fast.engine import Engine
from claimcard.network.engine.fast.packed import Packed
from claimcard.network.engine.plain import edit_visits, padding_is_safe, sites_allow_padding
from claimcard.network.forward import map_tensors, wrap_model_errors
from claimcard.network.inputs.encoding import Encoded, split_into_batches
from claimcard.network.state_guard import fingerprint
from claimcard.network.tracing.hook_names import HOOK_ORIGIN, check_hook
from claimcard.network.tracing.hook_points import HookPoint, find_hook_point
from claimcard.network.tracing.hooks import hook_sites
from claimcard.network.tracing.trace import FLOAT_BYTES, INPUT_TOO_LARGE_MESSAGE, Trace

DEFAULT_GIGABYTES = 2.0
# Fractions of the memory budget. The rest is reserved for the statistics of one site at a time.
CAPTURE_FRACTION = 1 / 8
DONOR_FRACTION = 1 / 8
MIN_ANSWER_PROBABILITY = 0.01  # If the answers have less total probability, the model may write something else.
PADDED_BUDGET_FACTOR = 8  # A padded batch of a few long texts may exceed the token budget by this factor.

Reduce: TypeAlias = Callable[[Tensor, Indices], Tensor]


class Session:
    """Runs a model on its encoded inputs. It is valid only inside the block that opened it.

    The model must not change inside that block, unless the session uses plain hooks and sets `learning`. Such a session
    caches no activations between calls, and gradients also flow through the donors' passes.

    Attributes:
        non_answers: The rows on which a language model may have given none of the expected answers. `read` detects them
            in the same pass that fills its score table.
    """

    learning = False
    has_unusable_predict = False
    needs_own_decisions = True  # False if an operating point replaces the model's own decisions.

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.trace = Trace(encoded)
        self._points: dict[Site, HookPoint] = {}
        self._unedited: dict[Site, States] = {}
        self._hooks_checked: set[tuple[Site, str]] = set()
        self.engine = Engine(self.trace, self._points)
        self._memory = (encoded.interface.memory or DEFAULT_GIGABYTES) * 2**30
        self._bytes_held: WeakKeyDictionary[States, float] = WeakKeyDictionary()
        self._max_batch_rows = math.inf
        self.journal: Journal | None = None
        self.non_answers: dict[int, NonAnswer] = {}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.trace.module)

    def hook_point(self, site: Site) -> HookPoint:
        if site not in self._points:
            check_position(site, self.encoded.inputs.span_names)
            self._points[site] = find_hook_point(self.trace, site)
        return self._points[site]

    def may_pad(self, sites: Iterable[Site], rows: Indices) -> bool:
        """Return whether these rows can share padded batches in passes that hook these sites."""
        if self.learning or not np.ptp(self.encoded.lengths[rows]):
            return False
        return sites_allow_padding(self.trace, map(self.hook_point, sites)) and self._padding_is_harmless

    @cached_property
    def _padding_is_harmless(self) -> bool:
        with self.trace.precise():
            return padding_is_safe(self.trace, self.engine.agreement.is_close)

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
        batches: Sequence[Indices] | None = None,
    ) -> dict[Site, States]:
        """Capture activations in one pass, spilling to disk beyond the memory budget, and write outputs to `table`.

        For a pass without edits, `batches` may specify each batch as indices into `rows`.
        """
        self.check([under], len(rows))
        stores = {site: self.new_store(self.hook_point(site), pool, len(rows)) for site in sites}
        collect = partial(self._collect, list(stores.values()), under, table)
        lengths = self.encoded.lengths
        total_tokens = lengths[rows].sum()
        done_tokens = 0
        bindings = self._bindings([under], rows, sites)
        if batches is not None:
            bindings = (Binding(self.encoded, self.encoded.batch(rows, items), items, {}) for items in batches)
        for binding in bindings:
            self._within_memory(collect, binding)
            done_tokens += lengths[binding.batch.rows].sum()
            progress.advance(done_tokens / total_tokens)

        if not (under or self.learning):
            self.cache_as_donors(stores)
        return stores

    def cache_as_donors(self, stores: dict[Site, States]) -> None:
        """Cache unedited activations as donors, which saves a later patch one forward pass."""
        self._unedited |= {site: store for site, store in stores.items() if store.is_whole}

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

        def finish(scores: Tensor, items: Indices) -> Tensor:
            scores = self.encoded.by_answer(scores, rows[items])
            return reduce(scores, items) if reduce else scores

        needs_gradients = torch.is_grad_enabled()
        if needs_gradients and self.encoded.continued and Packed.fits(self.trace, len(runs), rows):
            with self.trace.precise():
                scores = self.engine.together(list(self._bindings(runs, rows, padded=False)), runs)
            if scores is not None:
                return finish(scores, np.arange(len(rows))).cpu()
        # A cached result has neither gradients nor activations.
        needs_the_model = needs_gradients or reduce or any(isinstance(edit, Read) for edit in chain(*runs))
        return self._run_in_batches(runs, rows, finish, None if needs_the_model else self.journal)

    def _run_in_batches(self, runs: Sequence[Run], rows: Indices, finish: Reduce, journal: Journal | None) -> Tensor:
        table = ScoreTable(len(runs), len(rows))
        request = journal and key_of([rows, *chain.from_iterable(map(run_key_parts, runs))])

        def compute(binding: Binding) -> None:
            for run_indices, scores in self.engine.run(binding, runs):
                table.fill(run_indices, binding.items, finish(scores, binding.items))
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

        for binding in self._bindings(runs, rows, is_done=load_cached):
            self._within_memory(compute, binding)
            if journal:
                finished = to_numpy(table.scores[:, binding.items])
                journal.put(key_of([request, binding.items]), finished, self.engine.history)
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

    def _within_memory(self, work: Callable[[Binding], None], binding: Binding) -> None:
        """Call `work` on a batch. On an out-of-memory error, halve the budget and the batch, and retry."""
        rows = len(binding.items)
        if rows <= self._max_batch_rows:
            try:
                with self.trace.precise():
                    return work(binding)
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                is_minimum_budget = self.trace.tokens_per_batch(self.trace.module_calls[0].end) == 1
                if rows == 1 and is_minimum_budget:
                    raise InputError(INPUT_TOO_LARGE_MESSAGE) from error
            self.trace.budget //= 2
            self._max_batch_rows = math.ceil(rows / 2)
            if self.encoded.max_rows:  # The user's batch size also limits the copies made for several edits.
                self.encoded.max_rows = math.ceil(self.encoded.max_rows / 2)
        for part in split_into_batches(np.arange(rows), int(self._max_batch_rows)):
            self._within_memory(work, binding.part(part))
        return None

    def new_store(self, point: HookPoint, pool: bool, rows: int) -> States:
        row_bytes = FLOAT_BYTES * point.width if pool else unpooled_row_bytes(self.trace, point)
        size = rows * row_bytes
        over_budget = size + sum(self._bytes_held.values()) > CAPTURE_FRACTION * self._memory
        on_disk = over_budget and not self.learning  # Gradients cannot pass through a file.
        store = States(self.encoded, point, pool, on_disk)
        if not on_disk:
            self._bytes_held[store] = size
        return store

    def _collect(self, stores: Sequence[States], under: Run, table: ScoreTable | None, binding: Binding) -> None:
        """Run one batch, and add its activations to `stores` and its outputs to `table`."""
        module = self.trace.module
        score = self.encoded.interface.score
        # The other calls differ only in the answer appended to the text, so the first has all the activations.
        call, *other_calls = binding.batch.calls
        visits = edit_visits(binding, call, [under], self._points)
        for store in stores:
            visits.append((store.point, partial(store.add, binding.batch)))

        tuned = self.engine.tuned(None if self.learning else [point.site for point, _ in visits])
        with torch.set_grad_enabled(self.learning), tuned, wrap_model_errors():
            with hook_sites(module, visits):
                result = call.forward(module)
            if table is None:
                return
            columns = []
            per_call = []
            for answer_call in (call, *other_calls):
                if answer_call is not call:
                    with hook_sites(module, edit_visits(binding, answer_call, [under], self._points)):
                        result = answer_call.forward(module)
                columns.append(answer_call.scores(result, score))
                if not (under or score) and (answer_probabilities := answer_call.answer_probabilities(result)):
                    per_call.append(answer_probabilities)
            table.fill([0], binding.items, self.encoded.by_answer(torch.cat(columns, 1), binding.batch.rows)[None])
        if per_call:
            self._record_improbable(binding.batch.rows, *(torch.cat(part, 1) for part in zip(*per_call, strict=True)))

    def _record_improbable(self, rows: Indices, probabilities: Tensor, preferred: Tensor) -> None:
        """Record the rows whose answers have a total probability below `MIN_ANSWER_PROBABILITY`.

        Both tensors are `[rows, answers]`, as returned by `Call.answer_probabilities`.
        """
        if (sets := self.encoded.answer_sets) is not None:
            probabilities = probabilities * torch.from_numpy(sets[rows] >= 0).to(probabilities)
        tokens = preferred.gather(1, probabilities.argmax(1, keepdim=True))[:, 0]
        for row, total, token in zip(rows.tolist(), probabilities.sum(1).tolist(), tokens.tolist(), strict=True):
            if total < MIN_ANSWER_PROBABILITY:
                tokenizer = self.encoded.tokenizer
                name = f"token {token}" if tokenizer is None else tokenizer.decode([token])
                self.non_answers[row] = NonAnswer("improbable", total, name)

    def _bindings(
        self,
        runs: Sequence[Run],
        rows: Indices,
        captured_sites: Iterable[Site] = (),
        padded: bool = True,
        is_done: Callable[[Indices], bool] = lambda items: False,
    ) -> Iterator[Binding]:
        """Yield each batch with the donor activations that the runs need. `captured_sites` are hooked too."""
        visited = {*captured_sites, *(edit.site for edit in chain(*runs))}
        donor_sites, donor_lists = donors_needed(runs, rows)
        subspaces: dict[Hashable, tuple[Tensor, Tensor]] = {}
        cached = {}
        for site, states in self._unedited.items():
            if all(map(states.holds, donor_lists)):
                cached[site] = states
        missing = [self.hook_point(site) for site in donor_sites if site not in cached]

        # Missing donor activations are captured one block of rows at a time, and only if the block has work left.
        blocks = block_count(self.trace, missing, len(donor_lists), len(rows), DONOR_FRACTION * self._memory)
        for block in np.array_split(np.arange(len(rows)), blocks):
            captured: dict[Site, States] = {}
            for items in self.batched(rows[block], visited if padded else None):
                if is_done(block[items]):
                    continue
                if missing and not captured:
                    donor_rows = np.unique([donors[block] for donors in donor_lists])
                    captured = self._capture_donors(missing, donor_rows)
                yield Binding(
                    self.encoded, self.encoded.batch(rows[block], items), block[items], cached | captured, subspaces
                )

    def batched(self, rows: Indices, visited: Iterable[Site] | None) -> Iterator[Indices]:
        """Yield each batch's indices into `rows`, for passes that hook the `visited` sites. None disables padding."""
        tokens = self.trace.tokens_per_batch()
        padded = list(self.encoded.batched(rows, tokens, PADDED_BUDGET_FACTOR * tokens))
        # The padding check costs two passes, so it runs only if some batch would be padded.
        has_padding = any(np.ptp(self.encoded.lengths[rows[items]]) for items in padded)
        if has_padding and (visited is None or not self.may_pad(visited, rows)):
            return self.encoded.batched(rows, tokens)
        return iter(padded)

    def _capture_donors(self, points: Sequence[HookPoint], rows: Indices) -> dict[Site, States]:
        stores = {point.site: States(self.encoded, point, pool=False) for point in points}
        collect = partial(self._collect, list(stores.values()), (), None)
        for binding in self._bindings([], rows, stores):
            self._within_memory(collect, binding)
        return stores
