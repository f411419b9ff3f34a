"""Pairs whose members reach the model as the same input. They say nothing of the concept, and look like a null."""

import numpy as np

from claimcard.core.arrays import Flags, Indices
from claimcard.core.errors import InputError
from claimcard.data.examples import Examples
from claimcard.measure.swaps import Swaps
from claimcard.models.observation import ReceivedInputs


def identical_swaps(encoded: ReceivedInputs, examples: Examples, swaps: Swaps) -> Flags:
    """Mark the swaps between such members. Refuses examples in which they are most of the pairs."""
    forward = swaps.take(np.flatnonzero(swaps.forward))
    same = _received_alike(encoded, forward.rows, forward.towards)
    if same.mean() > 0.5:
        row = forward.rows[same][0]
        partner = forward.towards[same][0]
        given_alike = len(set(examples.inputs.take(np.array([row, partner])).digests())) == 1
        remedy = "Check that the input column (--input) is the one that holds the change."
        if not given_alike and encoded.tokens and (encoded.tokens[row].is_cut or encoded.tokens[partner].is_cut):
            remedy = (
                "They differ as you gave them, so truncation removes the difference. Check truncate= (--truncate) and "
                "the tokenizer's truncation_side, and make the change in the part of the text that the model reads."
            )
        elif not given_alike:
            remedy = (
                "They differ as you gave them, so the tokenizer or the preprocessing removes the difference, as by "
                "lowering case or by reading both words as unknown. Make a change that reaches the model."
            )
        assert examples.pair is not None
        raise InputError(
            f"In {same.sum():,} of {len(same):,} pairs the model receives the same input twice (as in pair "
            f"{examples.pair.at(row)!r}), so they cannot show what {examples.concept.name!r} does. {remedy}"
        )
    return np.isin(swaps.unit, forward.unit[same])


def _received_alike(encoded: ReceivedInputs, rows: Indices, partners: Indices) -> Flags:
    same = encoded.shapes[rows] == encoded.shapes[partners]
    if tokens := encoded.tokens:
        same &= [tokens[row].ids == tokens[partner].ids for row, partner in zip(rows, partners, strict=True)]
    members, places = np.unique([rows[same], partners[same]], return_inverse=True)
    first, second = np.array(encoded.digests(members))[places.reshape(2, -1)]
    same[same] = first == second
    return same
