"""Running work on batches of rows: in this process within its memory, or in worker processes.

A worker holds a replica of the runner, and is sent each batch exactly as it was formed here, with its donors'
activations. So a row gets the same arithmetic wherever it runs, and a lost task can be sent again.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.constants import DEFAULT_GIGABYTES
from claimcard.core.errors import InputError
from claimcard.core.site import Site, check_position
from claimcard.core.user_code import out_of_memory
from claimcard.data.rows import Rows
from claimcard.model.interface import Interface, OnWorkers
from claimcard.network.edits import Run, sites_of
from claimcard.network.engine.capture import BatchStates, States
from claimcard.network.engine.editing import Binding, donors_needed, group_by_signature
from claimcard.network.engine.fast.engine import Engine, NeedsOrdinaryBatches, Reuse
from claimcard.network.engine.fast.kept_layers import bytes_per_token
from claimcard.network.engine.fast.sharing import KEPT_FRACTION
from claimcard.network.engine.plain import padding_is_safe, sites_allow_padding
from claimcard.network.forward import map_tensors
from claimcard.network.inputs.encoding import Batch, Encoded, split_into_batches
from claimcard.network.state_guard import evaluation_mode
from claimcard.network.tracing.hook_points import HookPoint, find_hook_point
from claimcard.network.tracing.trace import INPUT_TOO_LARGE_MESSAGE, Trace

DEVICE_BUDGET_FACTOR = 32  # On an accelerator, this many times a batch's budget is at most half of the free memory.
PADDED_BUDGET_FACTOR = 8  # A padded batch of a few long texts may exceed the token budget by this factor.
TYPICAL_BATCH_ROWS = 64

# Receives a result, and the indices among the requested rows that it is for.
Emit: TypeAlias = Callable[[Indices, Any], None]
# Computes a batch's results for a share of the groups of runs, and emits them. It is sent to workers by pickling.
Work: TypeAlias = Callable[[Any, Sequence[Run], Binding, Emit, slice], None]
EVERY_GROUP = (slice(None),)


class BatchRunner:
    """A model with its encoded inputs, which forms batches and runs work on them.

    Attributes:
        learning: Whether gradients flow to the weights, which may change between calls.
        memory: The budget for activations, in bytes.
    """

    learning = False

    def __init__(self, encoded: Encoded) -> None:
        self.encoded = encoded
        self.trace = Trace.of(encoded)
        self.points: dict[Site, HookPoint] = {}
        on_device = 0 if encoded.device.type == "cpu" else DEVICE_BUDGET_FACTOR * self.trace.budget
        self.memory = (encoded.interface.memory or 0) * 2**30 or max(DEFAULT_GIGABYTES * 2**30, on_device)
        self.engine = Engine(self.trace, self.points, self.memory)
        self._max_batch_rows = math.inf
        self._workers: OnWorkers | None = None
        self._replicas: Any = None

    def hook_point(self, site: Site) -> HookPoint:
        if site not in self.points:
            check_position(site, self.encoded.inputs.span_names)
            self.points[site] = find_hook_point(self.trace, site)
        return self.points[site]

    def may_pad(self, sites: Iterable[Site], rows: Indices) -> bool:
        """Return whether these rows can share padded batches in passes that hook these sites."""
        if self.learning or not np.ptp(self.encoded.lengths[rows]):
            return False
        return sites_allow_padding(self.trace, map(self.hook_point, sites)) and self._padding_is_harmless

    @cached_property
    def _padding_is_harmless(self) -> bool:
        with self.trace.precise():
            return padding_is_safe(self.trace, self.engine.agreement.is_close)

    def batched(self, rows: Indices, visited: Iterable[Site]) -> Iterator[Indices]:
        """Yield each batch's indices into `rows`, for ordinary passes that hook the `visited` sites."""
        tokens = self.trace.tokens_per_batch()
        padded = list(self.encoded.batched(rows, tokens, PADDED_BUDGET_FACTOR * tokens))
        # The padding check costs two passes, so it runs only if some batch would be padded.
        has_padding = any(np.ptp(self.encoded.lengths[rows[items]]) for items in padded)
        if has_padding and not self.may_pad(visited, rows):
            return self.encoded.batched(rows, tokens)
        return iter(padded)

    def expect_edits(self, sites: Sequence[Site], rows: Indices) -> None:
        """Keep as much of the next pass as fits, for edits at these sites. The likeliest `rows` come first."""
        engine, encoded = self.engine, self.encoded
        points = [self.hook_point(site) for site in sites]
        if engine.sharing.is_possible:
            engine.keep(Reuse(min_texts=1))
        elif engine.fast_paths and encoded.tokens and not encoded.interface.judge:
            with self.trace.precise(), engine.tuned(sites):
                size = bytes_per_token(self.trace, points)
            rows = np.sort(rows[size * encoded.lengths[rows].cumsum() <= KEPT_FRACTION * self.memory])
            if size and len(rows):
                engine.keep(
                    Reuse(sites=tuple(sites), batches=tuple(rows[items] for items in self.batched(rows, sites)))
                )

    def compute_kept_prefixes(self, sites: Sequence[Site]) -> float:
        """Compute the kept prefixes now, so that progress can be shown. Return their share of a pass over all rows."""
        engine = self.engine
        if self._workers or self.learning or not engine.shares_prefixes([()], sites):
            return 0.0
        share = engine.sharing.kept_fraction
        # After an error they are computed again with the first batch, which handles it.
        with suppress(RuntimeError, MemoryError, InputError), self.trace.precise(), engine.tuned():
            engine.sharing.tree.compute_kept(lambda fraction: progress.advance(share * fraction))
        return share

    def batched_by_reuse(self, rows: Indices, visited: Sequence[Site], is_edited: bool) -> Iterator[Indices]:
        """Like `batched`, but keep apart the rows whose layers are kept, unless edits would gain little from it."""
        is_kept = self.engine.kept.holds(visited, rows) & bool(visited)
        if is_edited and is_kept.mean() < 1 / 2:
            is_kept[:] = False
        for part in filter(len, map(np.flatnonzero, (is_kept, ~is_kept))):
            yield from (part[items] for items in self.batched(rows[part], visited))

    def use_workers(self, workers: OnWorkers) -> None:
        """Send all further batches to the workers, except those that need gradients or return activations in place."""
        self._workers = workers
        self._replicas = workers.share(partial(_replica, type(self), self.encoded.inputs, self.encoded.pair))

    def shares_of(self, runs: Sequence[Run], rows: int) -> Sequence[slice]:
        """Split the groups of runs between workers, if there are too few batches to occupy them."""
        wanted = math.ceil(self._workers.count / math.ceil(rows / TYPICAL_BATCH_ROWS)) if self._workers else 1
        count = min(wanted, len(group_by_signature(runs))) if wanted > 1 else 1
        return [slice(index, None, count) for index in range(count)]

    def each_batch(
        self,
        work: Work,
        runs: Sequence[Run],
        bindings: Iterable[Binding],
        emit: Emit,
        finish: Callable[[Indices], None] = lambda items: None,
        is_local: bool = False,
        shares: Sequence[slice] = EVERY_GROUP,
    ) -> None:
        """Do the work on each batch, and then call `finish` with its items."""
        if is_local or self._workers is None:
            for binding in bindings:
                self._within_memory(work, runs, binding, emit, slice(None))
                finish(binding.items)
            return
        sent: deque[tuple[Indices, slice]] = deque()

        def tasks() -> Iterator[Callable[..., Any]]:
            for binding in bindings:
                task = _Task.of(work, runs, binding, self.engine.reuse)
                for share in shares:
                    sent.append((binding.items, share))
                    yield partial(task.run, share)

        for results, history in self._workers(tasks(), self._replicas):
            items, share = sent.popleft()
            self.engine.adopt(history)
            for part, result in results:
                emit(items[part], result)
            if share is shares[-1]:
                finish(items)

    def _within_memory(self, work: Work, runs: Sequence[Run], binding: Binding, emit: Emit, share: slice) -> None:
        """Do the work on a batch. On an out-of-memory error, halve the budget and the batch, and retry."""
        rows = len(binding.items)
        parts = None
        if rows <= self._max_batch_rows:
            try:
                with self.trace.precise():
                    return work(self, runs, binding, emit, share)
            except NeedsOrdinaryBatches as change:
                binding = replace(binding, is_for_tree=False)
                parts = self.batched(binding.batch.rows, [*sites_of(runs), *change.args])
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
                is_minimum_budget = self.trace.tokens_per_batch(self.trace.module_calls[0].end) == 1
                if rows == 1 and is_minimum_budget:
                    raise InputError(INPUT_TOO_LARGE_MESSAGE) from error
            if parts is None:
                self._use_less_memory(rows)
        for part in parts or split_into_batches(np.arange(rows), int(self._max_batch_rows)):
            self._within_memory(work, runs, binding.part(part), emit, share)
        return None

    def _use_less_memory(self, rows: int) -> None:
        self.trace.budget //= 2
        self.engine.sharing.release()
        self.engine.keep(Reuse())
        self._max_batch_rows = math.ceil(rows / 2)
        if self.encoded.max_rows:  # The user's batch size also limits the copies made for several edits.
            self.encoded.max_rows = math.ceil(self.encoded.max_rows / 2)


def _replica(kind: type[BatchRunner], inputs: Rows, pair: Indices | None, interface: Interface) -> BatchRunner:
    with evaluation_mode(interface.module):
        return kind(Encoded(interface, inputs, pair))


@dataclass(frozen=True, eq=False)
class _Task:
    """One batch for a worker. Its runs and donors are reduced to what the batch needs."""

    work: Work
    runs: Sequence[Run]
    rows: Indices
    donors: dict[Site, BatchStates]
    is_for_tree: bool
    reuse: Reuse | None

    @classmethod
    def of(cls, work: Work, runs: Sequence[Run], binding: Binding, reuse: Reuse | None) -> "_Task":
        rows = binding.batch.rows
        own_runs = [tuple(edit._for_items(binding.items) for edit in run) for run in runs]
        needed = np.unique([rows, *donors_needed(own_runs, rows)[1]])
        donors = {site: _on_cpu(states.part(needed)) for site, states in binding.donors.items()}
        return cls(work, own_runs, rows, donors, binding.is_for_tree, reuse)

    def run(self, share: slice, runner: BatchRunner) -> tuple[list[tuple[Indices, Any]], Any]:
        """Return what the work emitted, and the engine's history."""
        encoded = runner.encoded
        results: list[tuple[Indices, Any]] = []
        donors = {site: States(encoded, runner.hook_point(site), pool=False) for site in self.donors}
        for site, part in self.donors.items():
            donors[site].add(part)
        for site in (*sites_of(self.runs), *(self.reuse.sites if self.reuse else ())):
            runner.hook_point(site)
        if self.reuse and not runner.engine.reuse:
            runner.engine.keep(self.reuse)
        items = np.arange(len(self.rows))
        binding = Binding(encoded, Batch(items, self.rows, encoded), items, donors, is_for_tree=self.is_for_tree)
        with evaluation_mode(runner.trace.module):
            runner._within_memory(self.work, self.runs, binding, lambda *result: results.append(_on_cpu(result)), share)
        return results, runner.engine.history


def _on_cpu(value: Any) -> Any:
    return map_tensors(Tensor.cpu, value)
