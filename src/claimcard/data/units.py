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

from claimcard.core.arrays import Floats, Indices, to_floats
from claimcard.core.constants import MIN_INDEPENDENT_UNITS
from claimcard.core.stats import codes, distinct_within
from claimcard.data.features import numeric_values
from claimcard.data.images import open_image
from claimcard.data.rows import Rows
from claimcard.data.tables import ArrayTable, Frame, PandasTable, SparseTable, is_labelled_index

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

    unsampled = np.setdiff1d(np.arange(len(rows)), sample)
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
        return _embed_table(table.frame).__getitem__
    if not (inputs.is_text or inputs.kind in ("image", "tensor")):
        return None

    def vector(row: int) -> Floats:
        if inputs.is_text:
            return _embed_text(" ".join(inputs.parts(row)))
        if inputs.kind == "image":
            return _count_sketch(open_image(inputs.items[row]).convert("RGB").resize(THUMBNAIL_SIZE))
        return _count_sketch(to_floats(inputs.items[row]))

    return lambda positions: np.array([vector(row) for row in rows[positions].tolist()])


def _embed_table(frame: Frame) -> Floats:
    """Embed a table: standardise numeric columns, and map each category to a random vector of similar scale."""
    rng = np.random.default_rng(0)
    numbers = []
    categories = np.zeros((len(frame), SKETCH_SIZE), dtype=np.float32)
    for _, column in frame.items():
        values = numeric_values(column)
        if values is None or np.isnan(values).any():
            code = (column.astype(str) if values is None else column.isna()).factorize(sort=True)[0] + 1
            categories += rng.standard_normal((code.max() + 1, SKETCH_SIZE), dtype=np.float32)[code] / SKETCH_SIZE**0.5
        if values is not None and not np.isnan(values).all():
            numbers.append(np.nan_to_num(values - np.nanmean(values)) / (np.nanstd(values) or 1))
    standardised = np.array(numbers, dtype=np.float32).reshape(-1, len(frame)).T
    if len(numbers) > SKETCH_SIZE:
        standardised = (
            standardised @ rng.standard_normal((len(numbers), SKETCH_SIZE), dtype=np.float32) / SKETCH_SIZE**0.5
        )
    return np.hstack([standardised, categories[:, np.ptp(categories, axis=0) > 0]]).astype(float)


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


def independent_units(inputs: Rows, pair: Indices, group: Indices, scores: Floats) -> Indices:
    """Return each row's unit. Duplicate pairs join the first group with a copy, so chance never merges two groups.

    Args:
        pair, group: Each row's pair and group. An unpaired row counts as its own pair.
        scores: The model's outputs, which reveal what the model ignores, such as an id column.
    """
    _, first_member, pair = np.unique(pair, return_index=True, return_inverse=True)
    inputs = _drop_ids(inputs, first_member, scores)
    content = _content_codes(_precise_columns(inputs, scores) or inputs)

    # Pairs that share a member are duplicates, unless most pairs share that member as a reference, such as a blank.
    count = len(first_member)
    is_reference = distinct_within(content, pair) > count / 2
    only_references = np.bincount(pair, ~is_reference[content]) == 0
    linking = ~is_reference[content] | only_references[pair]
    copies = _components(pair[linking], content[linking], count)

    _, distinct, copies = np.unique(copies, return_index=True, return_inverse=True)
    # Sort by content, so that the result does not depend on row order or ids.
    order = np.argsort(content[first_member[distinct]], kind="stable")
    rows = first_member[distinct][order]
    cluster = near_duplicates(inputs, rows, scores[rows])[order.argsort()][copies]

    first_group = np.full(cluster.max() + 1, group.max())
    np.minimum.at(first_group, cluster, group[first_member])
    return codes(first_group[cluster])[pair]


def resampled_groups(units: Indices, user_groups: Indices, rows: Indices, contrast: Indices) -> Indices:
    """Return the clusters that the score tests resample: the units, or the user's groups if the units are too few.

    Too few units cannot clear a model, but with the user's groups an effect on the scores can still show use.
    """
    are_enough = units.max() + 1 >= MIN_INDEPENDENT_UNITS and distinct_within(contrast, units[rows]).min() > 1
    return units if are_enough else user_groups


def _content_codes(inputs: Rows) -> Indices:
    return codes(np.frombuffer(b"".join(inputs.digests()), dtype=np.intp)[::4])  # 8 of each digest's 32 bytes.


def _components(pair: Indices, content: Indices, pairs: int) -> Indices:
    size = pairs + content.max(initial=0) + 1
    links = sparse.coo_array((np.ones(len(pair)), (pair, pairs + content)), shape=(size, size))
    return connected_components(links, directed=False)[1][:pairs]


def _drop_ids(inputs: Rows, first_member: Indices, scores: Floats) -> Rows:
    """Drop a table's index and id columns, if rows that differ only in those get the same output."""
    if inputs.kind != "table" or not inputs.items.has_names:
        return inputs
    frame = inputs.items.frame.reset_index(drop=True)
    ids = [name for name, column in frame.items() if column.dtype.kind in "iuOM" and _is_unique(column, first_member)]
    has_labels = is_labelled_index(inputs.items.to_pandas().index)
    if len(ids) == frame.shape[1] or not (ids or has_labels):
        return inputs
    rest = Rows.of_table(PandasTable(frame.drop(columns=ids)))
    _, first, content = np.unique(_content_codes(rest), return_index=True, return_inverse=True)
    is_ignored = np.allclose(scores, scores[first][content], rtol=1e-5, atol=1e-5 * scores.std())
    # If few distinct rows remain, the column is an ignored feature and not an id, so the rows are separate cases.
    return rest if is_ignored and len(np.unique(content[first_member])) >= MIN_INDEPENDENT_UNITS else inputs


def _precise_columns(inputs: Rows, scores: Floats) -> Rows | None:
    """Return a table's high-precision float columns plus the outputs, or None. Rows equal in all are duplicates."""
    if inputs.kind != "table" or not inputs.items.has_names:
        return None
    floats = inputs.items.frame.select_dtypes("floating")
    precise = floats.loc[:, ((floats - floats.round(3)).abs() > 1e-6 * floats.abs()).mean() > 0.5]
    if not any(column.nunique() >= MIN_INDEPENDENT_UNITS for _, column in precise.items()):
        return None
    keys = np.column_stack([precise.to_numpy(float, na_value=np.nan), scores.astype(np.float32)])
    return Rows.of_table(ArrayTable(keys))


def _is_unique(column: Any, rows: Indices) -> bool:
    return bool(column.iloc[rows].map(str).is_unique if column.dtype.kind == "O" else column.iloc[rows].is_unique)
