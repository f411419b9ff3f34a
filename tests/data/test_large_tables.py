"""The array code for tables against plain Python, and streamed Parquet files against loaded ones."""

import gzip
import hashlib
import json
import os
from collections import Counter
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st
from scipy.special import expit

import claimcard as cc
from claimcard.core import arrays, constants, stats
from claimcard.data import features, streamed
from claimcard.data.coded import Coded
from claimcard.data.columns import FULL_WIDTH_TO_ASCII, Column, fold, trimmed_ids
from claimcard.data.file_roles import FileRoles
from claimcard.data.file_table import cell_text
from claimcard.data.ordering import canonical_order
from claimcard.data.readers import parquet, parquet_data
from claimcard.data.rows import Rows
from claimcard.data.tables import PandasTable
from claimcard.data.units import independent_units
from claimcard.evidence import design, score_tests
from claimcard.evidence.card import attachments

QUICK = settings(max_examples=40, deadline=None, derandomize=True, database=None)
TEXTS = st.text("aAbB1 \t\nßＡé\u0301\0", min_size=1, max_size=3)
NUMBERS = st.sampled_from([0, 0.0, -0.0, 1, 1.0, True, 2.5, -3, 2**63, 2**53 + 1, float(2**53)])


@QUICK
@given(st.lists(TEXTS, min_size=1) | st.lists(NUMBERS, min_size=1) | st.lists(st.integers(-300, 300), min_size=1))
def test_a_column_has_the_sorted_distinct_cells(cells):
    expected = sorted(dict.fromkeys(cells), key=lambda cell: (fold(cell), cell) if isinstance(cell, str) else cell)
    for container in (cells, pd.Series(cells, dtype=object)):
        column = Column.of("c", container, len(cells))
        assert list(map(repr, column.values)) == list(map(repr, expected))
        assert column.codes.tolist() == [expected.index(cell) for cell in cells]


@QUICK
@given(st.lists(TEXTS | NUMBERS | st.sampled_from([None, np.nan, Decimal("1.0"), Decimal("1.00")])), st.lists(TEXTS))
def test_encoding_changes_no_cell(cells, texts):
    joined = Coded.joined([Coded.of(cells), Coded.of(texts)])
    assert list(map(repr, joined)) == list(map(repr, cells + texts))
    ids = trimmed_ids("id", Coded.of([*texts, "x"]))
    assert list(ids) == [text.strip().translate(FULL_WIDTH_TO_ASCII) for text in [*texts, "x"]]


@QUICK
@given(st.lists(st.tuples(st.integers(0, 126), st.integers(0, 5)), min_size=1), st.sampled_from([1, 10**6]))
def test_group_operations_match_plain_python(rows, spread):
    sets, values = np.array(rows, dtype=np.int8).T
    spaced = sets.astype(int) * spread
    ordered = sorted(set(spaced.tolist()))
    assert stats.distinct(spaced).tolist() == ordered
    assert stats.codes(spaced).tolist() == list(map(ordered.index, spaced))
    assert stats.first_rows(stats.codes(spaced)).tolist() == list(map(spaced.tolist().index, ordered))
    counts = Counter(each for each, _ in set(rows))
    assert stats.distinct_within(sets, values).tolist() == [counts[each] for each in range(max(counts) + 1)]
    expected = {each: [row for row, (other, _) in enumerate(rows) if other == each] for each in counts}
    assert {each: found.tolist() for each, found in stats.rows_by(sets).items()} == expected
    sizes, is_preferred = 1.0 * values, sets > 100
    assert stats.largest(sizes, is_preferred, 3).tolist() == np.lexsort((-sizes, ~is_preferred))[:3].tolist()
    assert stats.largest(sizes, is_preferred, 3, last=True).tolist() == np.lexsort((sizes, is_preferred))[-3:].tolist()


@pytest.mark.parametrize("dtype", [object, "string", "category"])
@pytest.mark.parametrize("rare", [0, 2000])
def test_indicators_are_the_most_common_texts(dtype, rare):
    cells = [*map(str, np.random.default_rng(0).integers(0, 70, 400)), *(f"id {row}" for row in range(rare)), None]
    conditions, code = features.indicators(pd.Series(cells, dtype=dtype, name="c"))
    common = sorted(Counter(cells[:-1]).items(), key=lambda item: (-item[1], item[0]))[: features.MAX_CATEGORIES]
    expected = {"c is missing": None} | {f"c is {text!r}": text for text, count in common if count > 2}
    assert list(conditions) == list(expected)
    for name, value in expected.items():
        assert (code == conditions[name]).tolist() == [cell == value for cell in cells]


def mixed(rows=300):
    """A table in which only the last rows show that columns have missing values, or another category."""
    rng = np.random.default_rng(0)
    is_late = np.arange(rows) >= rows - 3
    table = {
        "x": rng.normal(size=rows),
        "count": pa.array(rng.integers(0, 9, rows), mask=is_late),
        "large": pa.array(2**60 + np.arange(rows), mask=is_late),
        "flag": pa.array(rng.random(rows) < 0.5, mask=is_late),
        "town": pa.array(rng.choice(["north", "south"], rows), mask=is_late),
        "kind": pa.array(np.where(is_late, "a", rng.choice(["z", "m"], rows))).dictionary_encode(),
        "day": pa.array([date(2024, 1, 1)] * rows, mask=~is_late),
        "id": [f"P{row}" for row in rng.permutation(rows)],
        "sex": rng.choice(["F", "M"], rows),
        "paid": rng.integers(0, 2, rows),
    }
    return pa.table(table)


def test_the_fingerprint_is_that_of_earlier_releases(monkeypatch):
    monkeypatch.setattr(arrays, "SLICE_ROWS", 50)
    frame = mixed(80).to_pandas().assign(other=[1, 1.0, "1", None] * 20, zero=[0.0, -0.0] * 40)
    pairs = cc.make_pairs(frame, cc.ColumnSwap("sex"), label="paid", group=["é", "B", "a", "10"] * 20)
    inputs = pairs.inputs.items.native
    hashable = inputs.assign(**{name: inputs[name].map(repr) for name in inputs if inputs[name].dtype == object})
    hashes = pd.util.hash_pandas_object(hashable, index=False).to_numpy()
    cells = [column.cells(pairs.inputs.rows) for column in (pairs.pair, pairs.group, pairs.concept, pairs.label)]
    content = json.dumps(cells).encode() + b"".join(hashlib.sha256(row.tobytes()).digest() for row in hashes)
    assert canonical_order(pairs).fingerprint == hashlib.sha256(content).hexdigest()[:16]


@QUICK
@given(st.lists(st.tuples(st.integers(0, 12), st.integers(13, 25)), min_size=8, max_size=20))
def test_pairs_that_share_a_member_are_one_unit(pairs):
    members = [member for pair in pairs for member in pair]
    references = {member for member, count in Counter(members).items() if count > len(pairs) / 2}
    links = [set(pair) - references or set(pair) for pair in pairs]
    expected = list(range(len(pairs)))
    for _ in pairs:
        expected = [min(unit for unit, other in zip(expected, links, strict=True) if own & other) for own in links]
    ids = np.repeat(np.arange(len(pairs)), 2)
    inputs = Rows.of([{"x": np.array([member])} for member in members])  # These have no near duplicates.
    found = independent_units(inputs, ids, ids, np.zeros((len(members), 1)))
    assert found[::2].tolist() == [sorted(set(expected)).index(unit) for unit in expected]


@pytest.mark.parametrize("spellings", [[0.0, -0.0], [np.nan, -np.nan], np.array([1, 1.0], dtype=object)])
def test_copies_that_are_stored_differently_are_one_unit(spellings):
    rng = np.random.default_rng(0)
    copies = {f"c{column}": rng.choice(spellings, 400) for column in range(6)}
    frame = pd.DataFrame({"age": np.tile(20 + 3 * np.arange(20), 20), "sex": rng.choice(["F", "M"], 400), **copies})
    model = cc.Subject(lambda rows: expit(rows.age / 9 - 5 + 1e-3 * (rows.sex == "F")), output="probabilities")
    card = cc.audit(model, cc.make_pairs(frame, cc.ColumnSwap("sex")))
    assert (card.units, card.verdict.value) == (20, "inconclusive")


def stream_everything(monkeypatch):
    monkeypatch.setattr(parquet, "MAX_LOADED_CELLS", 0)
    monkeypatch.setattr(parquet_data, "BATCH_ROWS", 70)
    monkeypatch.setattr(streamed, "PART_ROWS", 130)
    monkeypatch.setattr(arrays, "SLICE_ROWS", 170)
    monkeypatch.setattr(attachments, "ROWS_PER_PIECE", 90)


def write(layout, folder):
    table, path = mixed(), folder / "data.parquet"
    if layout == "index":
        table = pa.Table.from_pandas(table.to_pandas().set_index("id").astype({"count": "Int8", "sex": "category"}))
    if layout != "folder":
        pq.write_table(table, path, row_group_size=110)
        return path
    narrow = table[:200].drop_columns("day").set_column(1, "count", table["count"][:200].cast(pa.int8()))
    for name, part in (("year=01", narrow), ("year=2", table[200:])):
        (path / name).mkdir(parents=True)
        pq.write_table(part, path / name / "part.parquet", row_group_size=110)
    return path


@pytest.mark.parametrize("layout", ["file", "index", "folder"])
def test_streamed_rows_have_the_types_and_values_of_the_whole_file(layout, tmp_path, monkeypatch):
    path = write(layout, tmp_path)
    loaded = FileRoles(path, []).whole().table
    stream_everything(monkeypatch)
    table = FileRoles(path, []).whole().table
    assert (type(loaded), type(table)) == (PandasTable, streamed.StreamedTable)
    shuffled = np.random.default_rng(0).integers(0, 300, 400)
    for rows in (np.arange(5), np.array([299, 0, 150, 0]), np.array([298]), shuffled):
        pd.testing.assert_frame_equal(table.take(rows).native, loaded.take(rows).native, check_exact=True)
    assert table.take(shuffled).digests().tolist() == loaded.take(shuffled).digests().tolist()
    for name, column in table.take(shuffled).columns():
        assert list(map(str, column)) == list(map(str, loaded.take(shuffled).series(name)))


def test_a_wide_file_is_read_in_fewer_rows_at_a_time_and_a_short_one_is_loaded(tmp_path, monkeypatch):
    stream_everything(monkeypatch)
    frame = pd.DataFrame(np.arange(300 * 128).reshape(300, 128)).add_prefix("c")
    frame.to_parquet(tmp_path / "long.parquet")
    frame[:100].to_parquet(tmp_path / "short.parquet")
    long, short = (FileRoles(tmp_path / f"{name}.parquet", []).whole().table for name in ("long", "short"))
    parts = [part.native for _, part in long.parts()]
    pd.testing.assert_frame_equal(pd.concat(parts), frame)
    assert (max(map(len, parts)), type(short)) == (65, PandasTable)


def test_parquet_cells_have_the_text_of_a_csv_file(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "SLICE_ROWS", 7)
    others = {
        "zero": [0.0, -0.0, np.nan, None] * 5,
        "price": [Decimal("1.50"), None] * 10,
        "list": [[1], []] * 10,
        "bytes": [b"a", None] * 10,
        "view": pa.array(["a", None] * 10, pa.string_view()),
        "time": pd.date_range("2024-01-01", periods=20, tz="UTC"),
        "nothing": pa.nulls(20),
    }
    table = mixed(20)
    for name, cells in others.items():
        table = table.append_column(name, pa.array(cells))
    pq.write_table(table, path := tmp_path / "data.parquet", row_group_size=9)
    file = FileRoles(path, []).file
    for position, column in enumerate(table.columns):
        assert list(file.texts(position)) == list(map(cell_text, column.to_pylist())), file.header[position]


MODEL = """
import claimcard as cc
from scipy.special import expit

def build():
    return cc.Subject(lambda rows: expit(rows.x + 0.01 * (rows.sex == "F")), output="probabilities", batch_size=99)
"""


@pytest.mark.parametrize("layout", ["file", "index"])
def test_the_commands_give_the_same_files_when_they_stream(layout, tmp_path, monkeypatch, command):
    Path("model.py").write_text(MODEL)
    path = write(layout, tmp_path)

    def run(name):
        assert command("pairs", path, "--column=sex", f"--out={name}.parquet")[0] == 0
        roles = ["--pair=pair", "--concept=sex", "--label=paid", "--by=kind"]
        assert command("audit", "model.py:build", f"{name}.parquet", *roles, f"--out={name}")[0] == 0
        rows = json.loads(gzip.decompress(Path(name, "card.rows.json.gz").read_bytes()))
        return pd.read_parquet(f"{name}.parquet"), Path(name, "card.json").read_text(), rows

    pairs, *expected = run("loaded")
    stream_everything(monkeypatch)
    monkeypatch.setattr(parquet_data.ParquetStream, "check_fits", lambda *_: pytest.fail("The table was loaded."))
    streamed_pairs, *found = run("streamed")
    pd.testing.assert_frame_equal(streamed_pairs, pairs, check_exact=True)
    assert found == expected


def test_scores_that_are_summed_in_parts_give_the_same_effect(monkeypatch):
    pairs = cc.make_pairs(
        mixed().to_pandas()[["x", "sex", "kind"]], cc.ColumnSwap("sex"), placebo=cc.ColumnSwap("kind")
    )
    model = cc.Subject(
        lambda rows: expit(rows.x * (1 + (rows.sex == "F")) + (rows.kind == "z")), output="probabilities"
    )
    whole = cc.audit(model, pairs).input_effect
    monkeypatch.setattr(score_tests, "SWAPS_PER_SUM", 37)
    in_parts = cc.audit(model, pairs).input_effect
    for scale in ("logit", "probability"):
        assert dict(getattr(in_parts, scale).r) == pytest.approx(dict(getattr(whole, scale).r), rel=1e-9)


def test_a_streamed_file_is_refused_if_it_changes_or_is_past_a_limit(tmp_path, monkeypatch):
    stream_everything(monkeypatch)
    path = write("file", tmp_path)
    examples = cc.Examples.from_file(path, concept="sex", label="paid")
    monkeypatch.setattr(design, "MAX_INPUT_ROWS", 100)
    with pytest.raises(cc.InputError, match=r"300 rows needs about 0.1 GB, and the memory budget is 1e-05 GB"):
        cc.audit(cc.Subject(lambda rows: rows.x, memory=1e-5), examples)
    os.utime(path, ns=(0, 0))
    with pytest.raises(cc.InputError, match="has changed since it was opened"):
        cc.audit(lambda rows: rows.x, examples)
    pq.write_table(pa.table({"sex": pa.nulls(constants.MAX_TABLE_ROWS + 1)}), path)
    with pytest.raises(cc.InputError, match="over 10,000,000 rows"):
        cc.Examples.from_file(path, concept="sex")
