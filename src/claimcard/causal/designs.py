"""Opening the study that a set of examples allows."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from claimcard.causal.paired import PairedStudy
from claimcard.causal.records import Margins
from claimcard.causal.study import Study
from claimcard.causal.unpaired import UnpairedStudy
from claimcard.core.errors import InputError, at_least
from claimcard.core.operating_point import OperatingPoint
from claimcard.core.site import Site
from claimcard.data.examples import Examples, as_numbers, canonical
from claimcard.models.defaults import default_sites
from claimcard.models.subject import Subject, opened


@contextmanager
def studying(
    subject: Subject,
    examples: Examples,
    sites: Iterable[Site | str] | None,
    margins: Margins,
    seed: int,
    also: Iterable[Site] = (),
    sweeps: int | None = None,
    point: OperatingPoint | None = None,
) -> Iterator[Study]:
    """Borrow the model, and run it once on the examples. The sites in `also` join those named, or the defaults."""
    if not isinstance(examples, Examples):
        raise InputError(f"examples is a {type(examples).__name__}. Pass Examples(inputs, concept=...).")
    at_least(0, seed=seed)
    examples = examples if subject.interface.reads_text() else as_numbers(examples)
    design = PairedStudy if examples.pair else UnpairedStudy
    design.moves_of(examples)
    ordered = canonical(examples)
    inputs, pair = ordered.examples.inputs, ordered.examples.pair.codes if ordered.examples.pair else None
    if (placebo := ordered.examples.placebo) and pair is not None:
        inputs, pair = inputs.followed_by(placebo), np.concatenate([pair, len(pair) + np.arange(len(pair))])
    with opened(subject, inputs, pair) as session:
        named = [sites] if isinstance(sites, Site | str) else default_sites(session) if sites is None else sites
        if not (chosen := list(dict.fromkeys([*map(Site.parse, named), *also]))):
            raise InputError("sites is empty. Name at least one, or leave it out for the default sites.")
        yield design(subject, session, ordered, chosen, margins, int(seed), sweeps, point or OperatingPoint())
