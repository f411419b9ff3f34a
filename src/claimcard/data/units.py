"""Independent units. A group counts once, and so do inputs that are identical or nearly identical."""

from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from claimcard.core.arrays import Floats, Indices
from claimcard.core.stats import codes, distinct_within
from claimcard.data.limits import FEWEST_GROUPS
from claimcard.data.near_duplicates import near_duplicates
from claimcard.data.rows import Rows
from claimcard.data.tables import ArrayTable, PandasTable


def independent_units(inputs: Rows, pair: Indices, group: Indices, scores: Floats) -> Indices:
    """Each row's unit. Copies of a pair join the first group that has one, so a chance copy never merges two groups.

    Args:
        pair, group: Each row's pair and group. A row without a partner is a pair of its own.
        scores: The model's outputs, which show what it ignores, such as a table's column of ids.
    """
    _, first_member, pair = np.unique(pair, return_index=True, return_inverse=True)
    inputs = _without_ids(inputs, first_member, scores)
    content = _content_codes(_measurements(inputs, scores) or inputs)

    # Pairs that share a member are copies, unless that member is a reference for most pairs, such as a blank text.
    count = len(first_member)
    is_reference = distinct_within(content, pair) > count / 2
    only_references = np.bincount(pair, ~is_reference[content]) == 0
    linking = ~is_reference[content] | only_references[pair]
    copies = _components(pair[linking], content[linking], count)

    _, distinct, copies = np.unique(copies, return_index=True, return_inverse=True)
    # Sorted by content, so that neither the order of the rows nor their ids change the result.
    order = np.argsort(content[first_member[distinct]], kind="stable")
    rows = first_member[distinct][order]
    cluster = near_duplicates(inputs, rows, scores[rows])[order.argsort()][copies]

    first_group = np.full(cluster.max() + 1, group.max())
    np.minimum.at(first_group, cluster, group[first_member])
    return codes(first_group[cluster])[pair]


def resampled_groups(units: Indices, given: Indices, rows: Indices, contrast: Indices) -> Indices:
    """What the score tests resample: the units, unless those are too few for an interval.

    So few units cannot clear a model. The given groups then still let an effect on the scores show use.
    """
    are_enough = units.max() + 1 >= FEWEST_GROUPS and distinct_within(contrast, units[rows]).min() > 1
    return units if are_enough else given


def _content_codes(inputs: Rows) -> Indices:
    return codes(np.frombuffer(b"".join(inputs.digests()), dtype=np.intp)[::4])  # 8 of each digest's 32 bytes.


def _components(pair: Indices, content: Indices, pairs: int) -> Indices:
    size = pairs + content.max(initial=0) + 1
    links = sparse.coo_array((np.ones(len(pair)), (pair, pairs + content)), shape=(size, size))
    return connected_components(links, directed=False)[1][:pairs]


def _without_ids(inputs: Rows, first_member: Indices, scores: Floats) -> Rows:
    """A table without its index and its columns of ids, if rows that differ only in those get the same output."""
    if inputs.kind != "table" or not inputs.items.has_names:
        return inputs
    frame = inputs.items.frame.reset_index(drop=True)
    ids = [name for name, column in frame.items() if column.dtype.kind in "iuOM" and _is_unique(column, first_member)]
    has_own_index = inputs.items.to_pandas().index.dtype.kind not in "iu" or any(inputs.items.to_pandas().index.names)
    if len(ids) == frame.shape[1] or not (ids or has_own_index):
        return inputs
    rest = Rows.of_table(PandasTable(frame.drop(columns=ids)))
    _, first, content = np.unique(_content_codes(rest), return_index=True, return_inverse=True)
    is_ignored = np.allclose(scores, scores[first][content], rtol=1e-5, atol=1e-5 * scores.std())
    # With few distinct rows left, the column is a feature that the model ignores, and the rows are real cases.
    return rest if is_ignored and len(np.unique(content[first_member])) >= FEWEST_GROUPS else inputs


def _measurements(inputs: Rows, scores: Floats) -> Rows | None:
    """A table's columns of precise numbers, with the outputs. Rows that agree in all of those are copies."""
    if inputs.kind != "table" or not inputs.items.has_names:
        return None
    floats = inputs.items.frame.select_dtypes("floating")
    precise = floats.loc[:, ((floats - floats.round(3)).abs() > 1e-6 * floats.abs()).mean() > 0.5]
    if not any(column.nunique() >= FEWEST_GROUPS for _, column in precise.items()):
        return None
    keys = np.column_stack([precise.to_numpy(float, na_value=np.nan), scores.astype(np.float32)])
    return Rows.of_table(ArrayTable(keys))


def _is_unique(column: Any, rows: Indices) -> bool:
    return bool(column.iloc[rows].map(str).is_unique if column.dtype.kind == "O" else column.iloc[rows].is_unique)
