"""The tree of prefixes, against sets of tuples."""

from collections import Counter

import numpy as np
from hypothesis import given, settings, strategies as st

from claimcard.network.engine.fast.token_tree import CommonPrefixes, KeptPrefixes, Lanes, Texts, grow

TEXTS = st.lists(st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=6), min_size=1, max_size=12)


def prefixes(texts):
    return [tuple(text[:stop]) for text in texts for stop in range(1, len(text) + 1)]


def grown(texts):
    whole = Texts.of(texts)
    return grow(whole, 0 * whole.lengths, whole.lengths, 5, is_unedited=True)


@settings(max_examples=100)
@given(TEXTS)
def test_each_distinct_prefix_is_one_node_after_its_ancestors(texts):
    growth = grown(texts)
    nodes = [row[: len(text)].tolist() for row, text in zip(growth.texts.nodes, texts, strict=True)]
    pairs = set(zip(prefixes(texts), (node for row in nodes for node in row), strict=True))
    assert sorted(node for _, node in pairs) == list(range(5, 5 + len(set(prefixes(texts)))))
    assert all(row == sorted(row) for row in nodes)
    assert growth.texts.nodes[growth.text, growth.position].tolist() == list(range(5, 5 + len(growth)))


@settings(max_examples=100)
@given(TEXTS, st.sampled_from([1, 12, 256]), st.integers(1, 20), st.integers(6, 30))
def test_a_lane_has_exactly_the_ancestors_of_its_nodes(texts, key_cost, max_nodes, max_keys):
    for part in grown(texts).split(max_nodes):
        lanes = Lanes.of(part, key_cost, max_keys)
        assert (set(lanes.queries.ravel()), lanes.keys.shape[1] <= max_keys) == (set(range(len(part))), True)
        for queries, keys, positions in zip(lanes.queries, lanes.keys, lanes.key_positions, strict=True):
            paths = [part.texts.nodes[part.text[query], : part.position[query] + 1] for query in queries]
            expected = {(node, position) for path in paths for position, node in enumerate(path)}
            assert list(zip(keys[keys >= 0], positions[keys >= 0], strict=True)) == sorted(expected)


@settings(max_examples=100)
@given(TEXTS, st.integers(2, 6), st.integers(0, 12), TEXTS)
def test_the_commonest_prefixes_that_fit_are_kept_and_found(texts, min_texts, max_nodes, others):
    counts = Counter(prefixes(texts))
    least = min_texts
    while len(expected := {prefix for prefix, count in counts.items() if count >= least}) > max_nodes:
        least *= 2
    common = CommonPrefixes(list(map(np.array, texts)))
    chosen = common.choose(min_texts, max_nodes)
    kept = KeptPrefixes(chosen)
    assert (set(prefixes(chosen)), len(kept.growth), common.distinct) == (expected, len(expected), len(counts))
    for text in texts + others:
        assert len(kept.nodes_of(np.array(text))) == len(expected & set(prefixes([text])))
