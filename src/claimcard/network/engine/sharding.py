"""Dividing a pass over many rows among workers.

The batches are cut here, as they would be for a local pass, and sent out a few at a time with their own rows. So a
worker holds only the model, each row meets the same arithmetic wherever it runs, and a lost share can be sent again.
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
from claimcard.network.engine.generation import Reply, lineups
from claimcard.network.engine.replies import ReplySession
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.state_guard import borrowed

FEWEST_SHARES = 8
MOST_BATCHES = 32  # In one share.


@dataclass(frozen=True, eq=False)
class _Share:
    """Some batches' rows, one batch after another, with what only the whole of the inputs can tell of them."""

    inputs: Rows
    sizes: list[int]
    facts: dict[str, Any]

    def encoded(self, interface: Interface) -> Encoded:
        encoded = Encoded(interface, self.inputs)
        vars(encoded).update(self.facts)
        return encoded

    @property
    def batches(self) -> list[Indices]:
        return np.split(self.inputs.rows, np.cumsum(self.sizes)[:-1])


def _in_shares(batches: list[Indices]) -> list[list[Indices]]:
    each = int(np.clip(len(batches) // FEWEST_SHARES, 1, MOST_BATCHES))
    return [batches[start : start + each] for start in range(0, len(batches), each)]


def _share_of(encoded: Encoded, batches: list[Indices], sites: Sequence[Site]) -> _Share:
    rows = np.concatenate(batches)
    facts = {name: getattr(encoded, name) for name in ("longest", "has_long_answers", "total_rows", "one_at_a_time")}
    if any(site.position == "diff" for site in sites):
        facts["spans"] = encoded.spans[rows]
    return _Share(encoded.inputs.copied(rows), list(map(len, batches)), facts)


def read_elsewhere(
    workers: OnWorkers, session: Session, sites: Sequence[Site], rows: Indices, table: ScoreTable
) -> dict[Site, States]:
    """As `Session.read`, for pooled and unedited states."""
    stores = {site: session.new_store(session.hook_point(site), True, len(rows)) for site in sites}
    shares = _in_shares(list(session.batched(rows, sites)))

    def pieces() -> Iterator[Work]:
        for share in shares:
            yield partial(_read, _share_of(session.encoded, [rows[items] for items in share], sites), sites)

    for share, (outputs, non_answers, states) in zip(shares, workers(pieces()), strict=True):
        items = np.concatenate(share)
        table.fill([0], items, outputs)
        session.non_answers |= {int(rows[items[place]]): each for place, each in non_answers.items()}
        for site, (pooled, is_whole) in states.items():
            stores[site].add_pooled(rows[items], pooled, is_whole)
        progress.advance(table.share_filled)
    session.keep_as_donors(stores)
    return stores


def _read(
    share: _Share, sites: Sequence[Site], interface: Interface
) -> tuple[Tensor, dict[int, NonAnswer], dict[Site, tuple[Tensor, bool]]]:
    rows = share.inputs.rows
    table = ScoreTable(1, len(rows))
    with borrowed(interface.module):
        session = Session(share.encoded(interface))
        stores = session.read(sites, rows, table=table, batches=share.batches)
        states = {site: (store.stacked(rows)[:, 0].cpu(), store.is_whole) for site, store in stores.items()}
        return table.scores, session.non_answers, states


def write_elsewhere(workers: OnWorkers, session: ReplySession, rows: Indices) -> None:
    """Fill in the session's unedited replies."""
    shares = _in_shares([rows[lineup.items] for lineup in lineups(session, (), rows)])
    pieces = (partial(_write, _share_of(session.encoded, share, ())) for share in shares)
    for share, replies in zip(shares, workers(pieces), strict=True):
        session.keep_unedited(np.concatenate(share), replies)
        progress.advance(len(session.unedited) / len(rows))


def _write(share: _Share, interface: Interface) -> list[Reply]:
    with borrowed(interface.module):
        session = ReplySession(share.encoded(interface))
        return [reply for batch in share.batches for reply in session.write((), batch)]
