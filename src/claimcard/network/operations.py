"""The `Subject` methods that need a network's internals: capturing activations, running edits and generating.

Each call opens a `Session` on the inputs in evaluation mode, and restores the model's state afterwards.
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
from claimcard.network.engine import replies
from claimcard.network.engine.session import Session
from claimcard.network.inputs.encoding import Encoded
from claimcard.network.inputs.validation import sample_inputs
from claimcard.network.state_guard import evaluation_mode


@contextmanager
def open_session(subject: Subject, inputs: Any, pair: Indices | None = None, grad: bool = False) -> Iterator[Session]:
    """Put the model in evaluation mode, encode the inputs once, and yield a session on them."""
    rows, examples_pair = inputs_and_pairs(as_subject(subject).interface, inputs)
    if pair is not None and len(pair) != len(rows):
        pair = None  # The pairs came from a patch with the wrong number of donors, which the session rejects.
    with evaluation_mode(subject.module, grad):
        session = replies.session_for(
            Encoded(subject.interface, rows, pair if examples_pair is None else examples_pair)
        )
        try:
            yield session
        except KeyboardInterrupt:  # Cache the finished work, so that the audit can resume.
            session.close()
            raise
        session.close()
        subject.last_engine = session.engine.description


def sites(subject: Subject, inputs: Any) -> list[Site]:
    with open_session(subject, sample_inputs(subject.interface) if inputs is None else inputs) as session:
        return default_sites(session)


def capture(
    subject: Subject, inputs: Any, names: Iterable[Site | str], pool: bool, edits: Iterable[Edit]
) -> dict[Any, Any]:
    if isinstance(names, Site | str):
        names = [names]
    parsed = {name: Site.parse(name) for name in names}
    (under,) = as_runs([edits])
    with open_session(subject, inputs, _infer_pairs([under])) as session:
        states = session.capture(list(set(parsed.values())), pool=pool, under=under, ragged=True)
    return {name: states[site] for name, site in parsed.items()}


def run(subject: Subject, inputs: Any, edits: Iterable[Edit | Iterable[Edit]], grad: bool) -> Tensor:
    runs = as_runs(edits)
    with open_session(subject, inputs, _infer_pairs(runs), grad) as session:
        return session.run(runs)


def generate(
    subject: Subject, text: Any, edits: Iterable[Edit], max_new_tokens: int | None, options: Mapping[str, Any]
) -> Any:
    (under,) = as_runs([edits])
    opener = partial(open_session, subject, pair=_infer_pairs([under]))
    return replies.generate(subject.module, opener, text, under, max_new_tokens=max_new_tokens, **options)


def _infer_pairs(runs: Sequence[Run]) -> Indices | None:
    """Infer each row's pair id, if all the patches at `@diff` swap the same pairs of rows. Otherwise None."""
    donor_lists = [edit.donors for edit in chain(*runs) if edit.site.position == "diff" and edit.donors is not None]
    if not donor_lists or any(not np.array_equal(donors, donor_lists[0]) for donors in donor_lists):
        return None
    donors = donor_lists[0]
    rows = np.arange(len(donors))
    are_mutual = donors.max() < len(donors) and (donors[donors] == rows).all() and (donors != rows).all()
    return np.minimum(rows, donors) if are_mutual else None
