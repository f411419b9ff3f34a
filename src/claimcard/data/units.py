"""Independent units. A group counts once, and so do inputs that are identical or nearly identical."""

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
from claimcard.core.constants import FEWEST_GROUPS
from claimcard.core.stats import codes, distinct_within
from claimcard.data.features import quantity
from claimcard.data.images import open_image
from claimcard.data.rows import Rows
from claimcard.data.tables import ArrayTable, Frame, PandasTable, SparseTable

# MERGED: Inputs that are nearly identical, compared with the typical distance between inputs: jittered or re-encoded copies.
# MERGED: Each input becomes a short vector. A cluster of copies is one that is small, is isolated far beyond chance, and gets
# MERGED: nearly one output from the model. Copies that differ more, such as crops or paraphrases, are not found, and need a
# MERGED: group id from the user.


MOST_COMPARED = 2000
WIDTH = 48
THUMBNAIL = (16, 16)
LARGEST_DIAMETER = 0.25  # Of the lower quartile of the distances between inputs.
LARGEST_SCORE_SPREAD = 0.1  # Of the spread of all the outputs.
LEAST_ISOLATION = 3.0  # The distance to the nearest outsider, over the longest step inside the cluster.
MOST_DIMENSIONS = 8
ODDS_AGAINST_CHANCE = 1000


def near_duplicates(inputs: Rows, rows: Indices, scores: Floats) -> Indices:
    """A cluster's number for each of these rows. Of very many, a sample is clustered, and the others may join it.

    `scores` are the model's outputs for the same rows.
    """
    cluster = np.arange(len(rows))
    embed = _embedding(inputs, rows)
    if embed is None or len(rows) < 4:
        return cluster
    sample = np.sort(np.random.default_rng(0).permutation(len(rows))[:MOST_COMPARED])
    vectors = embed(sample)
    found = _tight_clusters(vectors, scores[sample])
    for members in found:
        cluster[sample[members]] = sample[members[0]]

    others = np.setdiff1d(np.arange(len(rows)), sample)
    if found and len(others):
        centres = np.array([vectors[members].mean(0) for members in found])
        reach = 2 * np.array(
            [cdist(vectors[each], [centre]).max() for each, centre in zip(found, centres, strict=True)]
        )
        leaders = np.array([sample[members[0]] for members in found])
        for part in np.array_split(others, -(-len(others) // MOST_COMPARED)):
            distances = cdist(embed(part), centres)
            nearest = distances.argmin(1)
            joins = distances.min(1) <= reach[nearest]
            cluster[part[joins]] = leaders[nearest[joins]]
    return cluster


def _tight_clusters(vectors: Floats, scores: Floats) -> list[Indices]:
    """The largest nodes of the single-linkage tree that count as copies."""
    distances = pdist(vectors)
    largest = LARGEST_DIAMETER * np.quantile(distances[:: 1 + len(distances) // 50_000], 0.25)
    if distances.min() >= largest:
        return []
    count = len(vectors)
    tree = linkage(distances, "single")
    children, step, size = tree[:, :2].astype(np.intp), tree[:, 2], tree[:, 3].astype(np.intp)
    to_outsider = np.zeros(2 * count - 1)
    to_outsider[children] = step[:, None]
    isolation = to_outsider[count:] / np.maximum(step, 1e-12 * largest)
    # Among independent points in d dimensions, k are isolated by a ratio R with probability about 1 / C(V + k − 1, V),
    # where V = 2 R^d compares the empty volume around them with the volume of one step.
    volume = np.minimum(2 * isolation ** _local_dimensions(vectors), 1e12)
    is_beyond_chance = -np.log(volume + size) - betaln(volume + 1, size) >= np.log(ODDS_AGAINST_CHANCE * count)

    # In the order of the leaves, the members of every node are next to each other.
    leaves = leaves_list(tree)
    start = np.append(leaves.argsort(), np.zeros(count - 1, dtype=np.intp))
    for node, (left, right) in enumerate(children.tolist(), start=count):
        start[node] = min(start[left], start[right])
    # Our distance need not be the model's: one large column can hide the rest. So the outputs must be close too.
    closest = LARGEST_SCORE_SPREAD * _spread(scores, 0.75) + 1e-6 * abs(scores).max()
    found = []
    is_taken = np.zeros(count, dtype=bool)
    for node in np.flatnonzero((step < largest) & (isolation >= LEAST_ISOLATION) & is_beyond_chance)[::-1]:
        members = leaves[start[count + node] :][: size[node]]
        if is_taken[members[0]] or (_spread(scores[members], 0.5) > closest).any():
            continue
        if pdist(vectors[members]).max() <= largest:
            is_taken[members] = True
            found.append(members)
    return found


def _spread(scores: Floats, quantile: float) -> Floats:
    return np.quantile(abs(scores - np.median(scores, axis=0)), quantile, axis=0)


def _local_dimensions(vectors: Floats) -> float:
    """How many directions the steps to nearest neighbours spread over. A column of categories adds none."""
    some = vectors[:: 1 + len(vectors) // 200]
    distances = cdist(some, vectors)
    steps = some - vectors[np.where(distances > 0, distances, np.inf).argmin(1)]
    steps /= np.linalg.norm(steps, axis=1, keepdims=True).clip(1e-300)
    variances = np.linalg.svd(steps, compute_uv=False) ** 2
    return float(np.clip(variances.sum() ** 2 / max((variances**2).sum(), 1e-300), 1, MOST_DIMENSIONS))


def _embedding(inputs: Rows, rows: Indices) -> Callable[[Indices], Floats] | None:
    """From places in `rows` to their vectors. None for a kind of input that has no cheap distance."""
    if isinstance(inputs.items, SparseTable):
        matrix = sparse.csr_array(inputs.items.take(rows).native)
        place, sign = _sketch(matrix.shape[1])
        folding = sparse.csr_array((sign, (np.arange(len(place)), place)), shape=(len(place), WIDTH))
        return lambda places: np.nan_to_num((matrix[places] @ folding).toarray())
    is_narrow = inputs.kind == "tensor" and math.prod(inputs.items[0].shape) <= WIDTH
    if (inputs.kind == "table" or is_narrow) and (table := inputs.take(rows).as_table()) is not None:
        return _columns(table.frame).__getitem__
    if not (inputs.is_text or inputs.kind in ("image", "tensor")):
        return None

    def vector(row: int) -> Floats:
        if inputs.is_text:
            return _words(" ".join(inputs.parts(row)))
        if inputs.kind == "image":
            return _folded(open_image(inputs.items[row]).convert("RGB").resize(THUMBNAIL))
        return _folded(to_floats(inputs.items[row]))

    return lambda places: np.array([vector(row) for row in rows[places].tolist()])


def _columns(frame: Frame) -> Floats:
    """Quantities are standardised, and each value of any other column is a random vector of the same size."""
    rng = np.random.default_rng(0)
    numbers = []
    categories = np.zeros((len(frame), WIDTH), dtype=np.float32)
    for _, column in frame.items():
        values = quantity(column)
        if values is None or np.isnan(values).any():
            code = (column.astype(str) if values is None else column.isna()).factorize(sort=True)[0] + 1
            categories += rng.standard_normal((code.max() + 1, WIDTH), dtype=np.float32)[code] / WIDTH**0.5
        if values is not None and not np.isnan(values).all():
            numbers.append(np.nan_to_num(values - np.nanmean(values)) / (np.nanstd(values) or 1))
    standardised = np.array(numbers, dtype=np.float32).reshape(-1, len(frame)).T
    if len(numbers) > WIDTH:
        standardised = standardised @ rng.standard_normal((len(numbers), WIDTH), dtype=np.float32) / WIDTH**0.5
    return np.hstack([standardised, categories[:, np.ptp(categories, axis=0) > 0]]).astype(float)


def _folded(values: Any) -> Floats:
    """A count sketch: each number goes to one place with a random sign, which keeps distances about as they are."""
    flat = np.nan_to_num(np.ravel(values).astype(float), posinf=0, neginf=0)
    place, sign = _sketch(len(flat))
    return np.bincount(place, sign * flat, WIDTH).astype(float)


@lru_cache(maxsize=4)
def _sketch(size: int) -> tuple[Indices, Floats]:
    rng = np.random.default_rng(0)
    return rng.permutation(size) % WIDTH, rng.choice([-1.0, 1.0], size)


def _words(text: str) -> Floats:
    """The same for a text's words and pairs of words, without regard to case, spacing or punctuation."""
    words = re.findall(r"\w+", text.casefold())
    terms = [*words, *map(" ".join, pairwise(words))]
    hashes = np.array([zlib.crc32(term.encode(errors="replace")) for term in terms], dtype=np.int64)
    # Each term gets a sign in every place, so that no two terms look alike.
    signs = (hashes[:, None] * 0x9E3779B1 >> np.arange(8, 8 + WIDTH)) & 1
    return (2.0 * signs - 1).sum(0) / max(len(terms), 1) ** 0.5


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
