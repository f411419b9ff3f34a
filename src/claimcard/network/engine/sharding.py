"""Distribution of a pass over many rows to worker processes.

The rows are batched here exactly as for a local pass, and sent in shards of a few batches with their inputs. So a
worker holds only the model, each row gets the same arithmetic wherever it runs, and a lost shard can be sent again.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from claimcard.core import progress
from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.data.rows import Rows
from claimcard.model.interface import Interface, OnWorkers, Work
from claimcard.model.outputs import NonAnswer
from claimcard.network.engine.capture import ScoreTable, States
from claimcard.network.engine.generation import Reply, generation_batches
from claimcard.network.engine.replies import ReplySession
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import evaluation_mode

MIN_SHARDS = 8
MAX_BATCHES_PER_SHARD = 32


@dataclass(frozen=True, eq=False)
class _Shard:
    """The concatenated inputs of a few batches, with the `Encoded` attributes that depend on the whole dataset."""

    inputs: Rows
    sizes: list[int]
    attributes: dict[str, Any]

    def encoded(self, interface: Interface) -> Encoded:
        encoded = Encoded(interface, self.inputs)
        vars(encoded).update(self.attributes)
        return encoded

    @property
    def batches(self) -> list[Indices]:
        return np.split(self.inputs.rows, np.cumsum(self.sizes)[:-1])


def _group_into_shards(batches: list[Indices]) -> list[list[Indices]]:
    size = int(np.clip(len(batches) // MIN_SHARDS, 1, MAX_BATCHES_PER_SHARD))
    return [batches[start : start + size] for start in range(0, len(batches), size)]


def _make_shard(encoded: Encoded, batches: list[Indices], sites: Sequence[Site]) -> _Shard:
    rows = np.concatenate(batches)
    attributes = {
        name: getattr(encoded, name) for name in ("longest", "has_long_answers", "total_rows", "one_at_a_time")
    }
    if any(site.position == "diff" for site in sites):
        attributes["spans"] = encoded.spans[rows]
    return _Shard(encoded.inputs.copied(rows), list(map(len, batches)), attributes)


def capture_on_workers(
    workers: OnWorkers, session: Session, sites: Sequence[Site], rows: Indices, table: ScoreTable
) -> dict[Site, States]:
    """Run `Session.read` on the workers, for pooled activations without edits."""
    stores = {site: session.new_store(session.hook_point(site), True, len(rows)) for site in sites}
    shards = _group_into_shards(list(session.batched(rows, sites)))

    def tasks() -> Iterator[Work]:
        for shard in shards:
            yield partial(_read_shard, _make_shard(session.encoded, [rows[items] for items in shard], sites), sites)

    for shard, (outputs, non_answers, states) in zip(shards, workers(tasks()), strict=True):
        items = np.concatenate(shard)
        table.fill([0], items, outputs)
        session.non_answers |= {int(rows[items[index]]): non_answer for index, non_answer in non_answers.items()}
        for site, (pooled, is_whole) in states.items():
            stores[site].add_pooled(rows[items], pooled, is_whole)
        progress.advance(table.fraction_filled)
    session.cache_as_donors(stores)
    return stores


def _read_shard(
    shard: _Shard, sites: Sequence[Site], interface: Interface
) -> tuple[Tensor, dict[int, NonAnswer], dict[Site, tuple[Tensor, bool]]]:
    rows = shard.inputs.rows
    table = ScoreTable(1, len(rows))
    with evaluation_mode(interface.module):
        session = Session(shard.encoded(interface))
        stores = session.read(sites, rows, table=table, batches=shard.batches)
        states = {site: (store.stacked(rows)[:, 0].cpu(), store.is_whole) for site, store in stores.items()}
        return table.scores, session.non_answers, states


def generate_on_workers(workers: OnWorkers, session: ReplySession, rows: Indices) -> None:
    """Generate the unedited replies on the workers, and store them in the session."""
    shards = _group_into_shards([rows[batch.items] for batch in generation_batches(session, (), rows)])
    tasks = (partial(_generate_shard, _make_shard(session.encoded, shard, ())) for shard in shards)
    for shard, replies in zip(shards, workers(tasks), strict=True):
        session.store_unedited(np.concatenate(shard), replies)
        progress.advance(len(session.unedited) / len(rows))


def _generate_shard(shard: _Shard, interface: Interface) -> list[Reply]:
    with evaluation_mode(interface.module):
        session = ReplySession(shard.encoded(interface))
        return [reply for batch in shard.batches for reply in session.write((), batch)]
