"""Assign rows to independent units. A group is one unit, and so is a set of identical or nearly identical inputs.

Near duplicates, such as jittered or re-encoded copies, are found by embedding each input as a short vector. A cluster
counts as duplicates if it is small relative to the typical distance between inputs, is far more isolated than chance
would allow, and gets almost the same output from the model throughout. Copies that differ more, such as crops or
paraphrases, are not detected, and need a group id from the user.
"""

import math
import re
import zlib
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist, pdist
from scipy.special import betaln

from claimcard.core.arrays import Floats, Indices, Narrow, narrowed, slices, to_floats
from claimcard.core.constants import MIN_INDEPENDENT_UNITS
from claimcard.core.stats import codes, distinct, distinct_within, first_rows
from claimcard.data.features import as_texts, numeric_values
from claimcard.data.images import open_image
from claimcard.data.rows import Rows
from claimcard.data.tables import ArrayTable, SparseTable, Table, is_labelled_index

MAX_SAMPLE = 2000
SKETCH_SIZE = 48
THUMBNAIL_SIZE = (16, 16)
MAX_DIAMETER = 0.25  # As a fraction of the lower quartile of the distances between inputs.
MAX_SCORE_SPREAD = 0.1  # As a fraction of the spread of all outputs.
MIN_ISOLATION = 3.0  # The distance to the nearest point outside a cluster, divided by the longest link inside it.
MAX_DIMENSIONS = 8
ODDS_AGAINST_CHANCE = 1000


def near_duplicates(inputs: Rows, rows: Indices, scores: Floats) -> Indices:
    """Return a cluster id for each row. With many rows, a sample is clustered and the rest may join its clusters.

    `scores` are the model's outputs for the same rows.
    """
    cluster = np.arange(len(rows))
    embed = _embedding(inputs, rows)
    if embed is None or len(rows) < 4:
        return cluster
    sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:MAX_SAMPLE])
    vectors = embed(sample)
    clusters = _tight_clusters(vectors, scores[sample])
    for members in clusters:
        cluster[sample[members]] = sample[members[0]]

    unsampled = np.delete(np.arange(len(rows)), sample)
    if clusters and len(unsampled):
        centres = np.array([vectors[members].mean(0) for members in clusters])
        radius = 2 * np.array(
            [cdist(vectors[ids], [centre]).max() for ids, centre in zip(clusters, centres, strict=True)]
        )
        cluster_ids = np.array([sample[members[0]] for members in clusters])
        for part in np.array_split(unsampled, -(-len(unsampled) // MAX_SAMPLE)):
            distances = cdist(embed(part), centres)
            nearest = distances.argmin(1)
            joins = distances.min(1) <= radius[nearest]
            cluster[part[joins]] = cluster_ids[nearest[joins]]
    return cluster


def _tight_clusters(vectors: Floats, scores: Floats) -> list[Indices]:
    """Return the members of the largest single-linkage clusters that qualify as duplicates."""
    distances = pdist(vectors)
    max_diameter = MAX_DIAMETER * np.quantile(distances[:: 1 + len(distances) // 50_000], 0.25)
    if distances.min() >= max_diameter:
        return []
    count = len(vectors)
    tree = linkage(distances, "single")
    children, step, size = tree[:, :2].astype(np.intp), tree[:, 2], tree[:, 3].astype(np.intp)
    outside_distance = np.zeros(2 * count - 1)
    outside_distance[children] = step[:, None]
    isolation = outside_distance[count:] / np.maximum(step, 1e-12 * max_diameter)
    # Among independent points in d dimensions, k are isolated by a ratio R with probability about 1 / C(V + k − 1, V),
    # where V = 2 R^d compares the empty volume around them with the volume of one step.
    volume = np.minimum(2 * isolation ** _local_dimensions(vectors), 1e12)
    is_beyond_chance = -np.log(volume + size) - betaln(volume + 1, size) >= np.log(ODDS_AGAINST_CHANCE * count)

    # In leaf order, the members of every node are contiguous.
    leaves = leaves_list(tree)
    start = np.append(leaves.argsort(), np.zeros(count - 1, dtype=np.intp))
    for node, (left, right) in enumerate(children.tolist(), start=count):
        start[node] = min(start[left], start[right])
    # The model may measure distance differently (one large column can mask the rest), so outputs must be close too.
    max_score_spread = MAX_SCORE_SPREAD * _spread(scores, 0.75) + 1e-6 * abs(scores).max()
    clusters = []
    is_assigned = np.zeros(count, dtype=bool)
    for node in np.flatnonzero((step < max_diameter) & (isolation >= MIN_ISOLATION) & is_beyond_chance)[::-1]:
        members = leaves[start[count + node] :][: size[node]]
        if is_assigned[members[0]] or (_spread(scores[members], 0.5) > max_score_spread).any():
            continue
        if pdist(vectors[members]).max() <= max_diameter:
            is_assigned[members] = True
            clusters.append(members)
    return clusters


def _spread(scores: Floats, quantile: float) -> Floats:
    return np.quantile(abs(scores - np.median(scores, axis=0)), quantile, axis=0)


def _local_dimensions(vectors: Floats) -> float:
    """Estimate the local dimension from the directions to nearest neighbours. Categorical columns add none."""
    sample = vectors[:: 1 + len(vectors) // 200]
    distances = cdist(sample, vectors)
    steps = sample - vectors[np.where(distances > 0, distances, np.inf).argmin(1)]
    steps /= np.linalg.norm(steps, axis=1, keepdims=True).clip(1e-300)
    variances = np.linalg.svd(steps, compute_uv=False) ** 2
    return float(np.clip(variances.sum() ** 2 / max((variances**2).sum(), 1e-300), 1, MAX_DIMENSIONS))


def _embedding(inputs: Rows, rows: Indices) -> Callable[[Indices], Floats] | None:
    """Return a function that embeds positions in `rows`, or None if this kind of input has no cheap distance."""
    if isinstance(inputs.items, SparseTable):
        matrix = sparse.csr_array(inputs.items.take(rows).native)
        bucket, sign = _buckets_and_signs(matrix.shape[1])
        projection = sparse.csr_array((sign, (np.arange(len(bucket)), bucket)), shape=(len(bucket), SKETCH_SIZE))
        return lambda positions: np.nan_to_num((matrix[positions] @ projection).toarray())
    is_narrow = inputs.kind == "tensor" and math.prod(inputs.items[0].shape) <= SKETCH_SIZE
    if (inputs.kind == "table" or is_narrow) and (table := inputs.take(rows).as_table()) is not None:
        return _embed_table(table)
    if not (inputs.is_text or inputs.kind in ("image", "tensor")):
        return None

    def vector(row: int) -> Floats:
        if inputs.is_text:
            return _embed_text(" ".join(inputs.parts(row)))
        if inputs.kind == "image":
            return _count_sketch(open_image(inputs.items[row]).convert("RGB").resize(THUMBNAIL_SIZE))
        return _count_sketch(to_floats(inputs.items[row]))

    return lambda positions: np.array([vector(row) for row in rows[positions].tolist()])


def _embed_table(table: Table) -> Callable[[Indices], Floats]:
    """Embed a table: standardise numeric columns, and map each category to a random vector of similar scale."""
    rng = np.random.default_rng(0)
    numbers = []
    categories: list[tuple[Any, Narrow]] = []
    for _, column in table.columns():
        values = numeric_values(column)
        if values is None:
            code = as_texts(column, lambda cells: cells.astype(str))[0] + 1
        else:
            code = narrowed(codes(1 * column.isna().to_numpy()) + 1)
        if values is None or np.isnan(values).any():
            vectors = rng.standard_normal((int(code.max()) + 1, SKETCH_SIZE), dtype=np.float32) / SKETCH_SIZE**0.5
            categories.append((vectors, code))
        if values is not None and not np.isnan(values).all():
            numbers.append((np.nan_to_num(values - np.nanmean(values)) / (np.nanstd(values) or 1)).astype(np.float32))
    is_wide = len(numbers) > SKETCH_SIZE
    projection = rng.standard_normal((len(numbers), SKETCH_SIZE), dtype=np.float32) if is_wide else None
    have_varying_categories = any(np.ptp(code) for _, code in categories)

    def embed(rows: Indices) -> Floats:
        standardised = np.array([values[rows] for values in numbers], dtype=np.float32).reshape(-1, len(rows)).T
        parts = [standardised if projection is None else standardised @ projection / SKETCH_SIZE**0.5]
        if have_varying_categories:
            parts.append(sum(vectors[code[rows]] for vectors, code in categories))
        return np.hstack(parts).astype(float)

    return embed


def _count_sketch(values: Any) -> Floats:
    """Compute a count sketch: add each value to one bucket with a random sign, which roughly preserves distances."""
    flat = np.nan_to_num(np.ravel(values).astype(float), posinf=0, neginf=0)
    bucket, sign = _buckets_and_signs(len(flat))
    return np.bincount(bucket, sign * flat, SKETCH_SIZE).astype(float)


@lru_cache(maxsize=4)
def _buckets_and_signs(size: int) -> tuple[Indices, Floats]:
    rng = np.random.default_rng(0)
    return rng.permutation(size) % SKETCH_SIZE, rng.choice([-1.0, 1.0], size)


def _embed_text(text: str) -> Floats:
    """Sketch a text's words and bigrams, ignoring case, spacing and punctuation."""
    words = re.findall(r"\w+", text.casefold())
    terms = [*words, *map(" ".join, pairwise(words))]
    hashes = np.array([zlib.crc32(term.encode(errors="replace")) for term in terms], dtype=np.int64)
    # Each term has a sign in every dimension, so that different terms do not collide.
    signs = (hashes[:, None] * 0x9E3779B1 >> np.arange(8, 8 + SKETCH_SIZE)) & 1
    return (2.0 * signs - 1).sum(0) / max(len(terms), 1) ** 0.5


def independent_units(inputs: Rows, pair: Indices, group: Indices, scores: Floats) -> Narrow:
    """Return each row's unit. Duplicate pairs join the first group with a copy, so chance never merges two groups.

    Args:
        pair, group: Each row's pair and group. An unpaired row counts as its own pair.
        scores: The model's outputs, which reveal what the model ignores, such as an id column.
    """
    pair = narrowed(codes(pair))
    first_member = first_rows(pair)
    inputs = _drop_ids(inputs, first_member, scores)
    rows, copies = _distinct_pairs(_content_codes(_duplicate_keys(inputs, scores)), pair, first_member)
    cluster = near_duplicates(inputs, rows, scores[rows])[copies]

    first_group = np.full(cluster.max() + 1, group.max(), dtype=group.dtype)
    np.minimum.at(first_group, cluster, group[first_member])
    return codes(first_group[cluster]).astype(np.int32)[pair]


def _distinct_pairs(content: Narrow, pair: Narrow, first_member: Indices) -> tuple[Indices, Narrow]:
    """Return one row for each set of duplicate pairs, and each pair's set.

    The sets are sorted by content, so that the result does not depend on row order or ids.
    """
    # Pairs that share a member are duplicates, unless most pairs share that member as a reference, such as a blank.
    count = len(first_member)
    is_reference = (distinct_within(content, pair) > count / 2)[content]
    only_references = np.ones(count, dtype=bool)
    only_references[pair[~is_reference]] = False
    linking = ~is_reference | only_references[pair]
    copies = _components(pair[linking], content[linking], count)

    rows = first_member[first_rows(copies)]
    order = np.argsort(content[rows], kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(order))
    return rows[order], narrowed(rank)[copies]


def resampled_groups(units: Indices, user_groups: Indices, rows: Indices, contrast: Indices) -> Indices:
    """Return the clusters that the score tests resample: the units, or the user's groups if the units are too few.

    Too few units cannot clear a model, but with the user's groups an effect on the scores can still show use.
    """
    are_enough = units.max() + 1 >= MIN_INDEPENDENT_UNITS and distinct_within(contrast, units[rows]).min() > 1
    return units if are_enough else user_groups


def _content_codes(keys: Indices) -> Narrow:
    """Encode the keys like `codes`, in half the memory."""
    order = keys.argsort()
    ordered = keys[order]
    is_new = np.append(False, ordered[1:] != ordered[:-1])
    content = np.empty(len(keys), dtype=np.int32)
    content[order] = is_new.cumsum(dtype=np.int32)
    return content


def _components(pair: Narrow, content: Narrow, pairs: int) -> Indices:
    """Number the sets of pairs that are connected by shared content, in the order of each set's first pair."""
    holder = np.zeros(int(content.max(initial=0)) + 1, dtype=pair.dtype)
    holder[content] = pair  # Any one of the pairs that have this content.
    is_link = holder[content] != pair
    links = sparse.coo_array((np.ones(is_link.sum()), (pair[is_link], holder[content[is_link]])), shape=(pairs, pairs))
    return connected_components(links, directed=False)[1]


def _drop_ids(inputs: Rows, first_member: Indices, scores: Floats) -> Rows:
    """Drop a table's index and id columns, if rows that differ only in those get the same output."""
    if inputs.kind != "table" or not inputs.items.has_names:
        return inputs
    table = inputs.items.for_statistics()
    ids = table.names
    for rows in (first_member[:MAX_SAMPLE], first_member):  # Most columns already repeat in the first few rows.
        ids = [name for name, column in table.only(ids).take(rows).columns() if _is_an_id(column)]
    if len(ids) == len(table.names) or not (ids or is_labelled_index(inputs.items.labels)):
        return inputs
    rest = Rows.of_table(table.without(ids))
    content = _content_codes(rest.keys())
    first, tolerance = first_rows(content), 1e-5 * scores.std()
    is_ignored = all(
        np.allclose(scores[part], scores[first[content[part]]], rtol=1e-5, atol=tolerance) for part in slices(len(rest))
    )
    # If few distinct rows remain, the column is an ignored feature and not an id, so the rows are separate cases.
    return rest if is_ignored and len(distinct(content[first_member])) >= MIN_INDEPENDENT_UNITS else inputs


def _duplicate_keys(inputs: Rows, scores: Floats) -> Indices:
    """Return keys that are equal for duplicates. In a table, equal high-precision floats and outputs are enough."""
    if inputs.kind != "table" or not inputs.items.has_names:
        return inputs.keys()
    table = inputs.items.for_statistics()
    floats = table.only([name for name, dtype in zip(table.names, table.dtypes, strict=True) if dtype.kind == "f"])
    varies = {name: _has_many_values(column) for name, column in floats.columns() if _is_precise(column)}
    if not any(varies.values()):
        return inputs.keys()
    keys = np.empty(len(table), dtype=np.intp)
    for rows, part in table.only(list(varies)).parts():
        numbers = part.frame.to_numpy(float, na_value=np.nan)
        keys[rows] = ArrayTable(np.column_stack([numbers, scores[rows].astype(np.float32)])).keys
    return keys


def _is_precise(column: Any) -> bool:
    """Whether most of a column's floats have more than three decimals."""
    balance = 0
    for part in slices(len(column)):
        cells = column.iloc[part]
        is_precise = (cells - cells.round(3)).abs() > 1e-6 * cells.abs()
        balance += 2 * is_precise.sum() - is_precise.count()
    return bool(balance > 0)


def _has_many_values(column: Any) -> bool:
    return any(cells.nunique() >= MIN_INDEPENDENT_UNITS for cells in (column.head(MAX_SAMPLE), column))


def _is_an_id(column: Any) -> bool:
    if column.dtype.kind == "O":
        return len(distinct(as_texts(column, lambda cells: cells.map(str))[0])) == len(column)
    return column.dtype.kind in "iuM" and bool(column.is_unique)
