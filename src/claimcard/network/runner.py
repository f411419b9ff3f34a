"""The two operations that an audit needs from a network: running it under edits, and capturing its activations.

Higher layers reach a network only through `Runner`, so they do not depend on whether edits take a fast path or on where
the model runs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from claimcard.core.arrays import Flags, Floats, Indices, to_floats
from claimcard.core.site import Site
from claimcard.data.rows import Rows
from claimcard.model.interface import OnWorkers
from claimcard.model.protocol import OutputRunner
from claimcard.network.edits import RotateThrough, Run
from claimcard.network.engine.capture import ScoreTable
from claimcard.network.engine.replies import ReplySession, session_for
from claimcard.network.engine.session import Reduce, Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inspection import run_rotated, vocabulary_session
from claimcard.network.state_guard import evaluation_mode

CACHE_KEY_ROWS = 256


@dataclass(frozen=True, eq=False)
class Captured(Mapping[Site, Tensor]):
    """One pass's activations by site, loaded lazily (possibly from disk), and its `outputs`, `[rows, outputs]`."""

    read_outputs: Callable[[], Tensor]
    readers: Mapping[Site, Callable[[], Tensor]]

    @property
    def outputs(self) -> Tensor:
        """The outputs, computed lazily because generating replies takes far longer than the pass."""
        return self.read_outputs()

    def __getitem__(self, site: Site) -> Tensor:
        return self.readers[site]()

    def __iter__(self) -> Iterator[Site]:
        return iter(self.readers)

    def __len__(self) -> int:
        return len(self.readers)


class Runner(OutputRunner, Protocol):
    """A network with its inputs, which can also be run under edits."""

    def run(
        self, runs: Sequence[Run], rows: Indices, *, vocabulary: bool = False, reduce: Reduce | None = None
    ) -> Tensor:
        """Return the raw outputs under each run's edits, `[runs, rows, outputs]`.

        With `vocabulary`, a language model's outputs are the logits of every next token, which `reduce` may replace
        batch by batch. If gradients are enabled, they flow to the edits' tensors and never to the weights.
        """

    def capture(self, sites: Sequence[Site], rows: Indices, *, pool: bool = True, under: Run = ()) -> Captured:
        """Capture activations under the edits `under`, as `[rows, d]`, or `[rows, positions, d]` without pooling."""

    def expect_edits(self, sites: Sequence[Site], rows: Indices) -> None:
        """Keep what edits at these sites can reuse from the first pass. The rows likeliest to be edited come first."""

    def session(self, vocabulary: bool) -> Session:
        """Return the session behind `run`, for research tools whose interventions are not edits of sites."""


class ModuleRunner:
    """A `Runner` for a PyTorch module in this process. `data` is a fingerprint of the examples.

    With `workers`, every batch without gradients is sent to them.
    """

    def __init__(self, session: Session, data: str, workers: OnWorkers | None = None) -> None:
        if workers:
            session.use_workers(workers)
        self._session = session
        self._data = data
        self._has_run = False

    def run(
        self, runs: Sequence[Run], rows: Indices, *, vocabulary: bool = False, reduce: Reduce | None = None
    ) -> Tensor:
        session = self.session(vocabulary)
        match runs:
            case [(RotateThrough() as rotation,)]:
                return run_rotated(session, rotation, rows)[None]
        with evaluation_mode(session.trace.module, grad=True) if torch.is_grad_enabled() else nullcontext():
            return session.run(runs, rows, reduce)

    def expect_edits(self, sites: Sequence[Site], rows: Indices) -> None:
        self._session.expect_edits(sites, rows)

    def session(self, vocabulary: bool) -> Session:
        return self._vocabulary_session if vocabulary else self._session

    @cached_property
    def _vocabulary_session(self) -> Session:
        return vocabulary_session(self._session, self._session.encoded.inputs, self._session.encoded.pair)

    def outputs(self, rows: Indices) -> Floats:
        # The first pass goes through `capture`, which opens the cache.
        return to_floats(self.run([()], rows)[0] if self._has_run else self.capture((), rows).outputs)

    def predict(self, inputs: Rows) -> Floats:
        return to_floats(session_for(Encoded(self._session.encoded.interface, inputs)).run([()])[0])

    def own_decisions(self, rows: Indices) -> Flags | None:
        return self._session.own_decisions(rows)

    def in_float32(self, rows: Indices) -> Floats | None:
        exact = self._session.in_float32(rows)
        return None if exact is None else to_floats(exact)

    def capture(self, sites: Sequence[Site], rows: Indices, *, pool: bool = True, under: Run = ()) -> Captured:
        session = self._session
        table = None if isinstance(session, ReplySession) else ScoreTable(1, len(rows))
        memo = None if self._has_run else session.encoded.interface.memo
        stores = session.read(sites, rows, pool, under, table, memo) if sites or table else {}

        def outputs() -> Tensor:
            return (table.scores if table else session.run([under], rows))[0]

        if not self._has_run:
            # A hash of the weights misses changes to the model's code, so the first results are part of the cache key.
            first_states = [store.stacked(rows[:CACHE_KEY_ROWS]) for store in stores.values()]
            session.enable_cache(self._data, outputs() if table else session.trace.result, *first_states)
            self._has_run = True

        def reader(site: Site) -> Callable[[], Tensor]:
            return lambda: stores[site].stacked(rows)[:, 0] if pool else stores[site].stacked(rows)

        return Captured(outputs, {site: reader(site) for site in sites})
