"""What a `Subject` does inside a network: capturing activations, running edits and generating.

Each call borrows the model, opens a `Session` on the inputs, and leaves the model as it was found.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from claimcard.core.arrays import Indices
from claimcard.core.site import Site
from claimcard.model.binding import inputs_and_pairs
from claimcard.model.subject import Subject, as_subject
from claimcard.network.default_sites import default_sites
from claimcard.network.edits import Edit, Run, as_runs
from claimcard.network.engine import generation
from claimcard.network.engine.replies import session_for
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.validation import sample_inputs
from claimcard.network.state_guard import borrowed


@contextmanager
def opened(subject: Subject, inputs: Any, pair: Indices | None = None, grad: bool = False) -> Iterator[Session]:
    """Borrow the model, and make the inputs ready for it once."""
    taken, own_pair = inputs_and_pairs(as_subject(subject).interface, inputs)
    if pair is not None and len(pair) != len(taken):
        pair = None  # They came from a patch with the wrong number of donors, which the session refuses.
    with borrowed(subject.module, grad):
        session = session_for(Encoded(subject.interface, taken, pair if own_pair is None else own_pair))
        try:
            yield session
        except KeyboardInterrupt:  # Finished work is kept, so that the audit can resume.
            session.close()
            raise
        session.close()
        subject.last_engine = session.engine.description


def sites(subject: Subject, inputs: Any) -> list[Site]:
    with opened(subject, sample_inputs(subject.interface) if inputs is None else inputs) as session:
        return default_sites(session)


def capture(
    subject: Subject, inputs: Any, named: Iterable[Site | str], pool: bool, edits: Iterable[Edit]
) -> dict[Any, Any]:
    if isinstance(named, Site | str):
        named = [named]
    parsed = {given: Site.parse(given) for given in named}
    (under,) = as_runs([edits])
    with opened(subject, inputs, _pairs_in([under])) as session:
        states = session.capture(list(set(parsed.values())), pool=pool, under=under, ragged=True)
    return {given: states[site] for given, site in parsed.items()}


def run(subject: Subject, inputs: Any, edits: Iterable[Edit | Iterable[Edit]], grad: bool) -> Tensor:
    runs = as_runs(edits)
    with opened(subject, inputs, _pairs_in(runs), grad) as session:
        return session.run(runs)


def generate(
    subject: Subject, text: Any, edits: Iterable[Edit], max_new_tokens: int | None, options: Mapping[str, Any]
) -> Any:
    (under,) = as_runs([edits])
    open_session = partial(opened, subject, pair=_pairs_in([under]))
    return generation.generate(subject.module, open_session, text, under, max_new_tokens=max_new_tokens, **options)


def _pairs_in(runs: Sequence[Run]) -> Indices | None:
    """Each row's pair, if all the patches at `@diff` exchange the same two rows."""
    lists = [edit.donors for edit in chain(*runs) if edit.site.position == "diff" and edit.donors is not None]
    if not lists or any(not np.array_equal(donors, lists[0]) for donors in lists):
        return None
    donors = lists[0]
    rows = np.arange(len(donors))
    are_mutual = donors.max() < len(donors) and (donors[donors] == rows).all() and (donors != rows).all()
    return np.minimum(rows, donors) if are_mutual else None
