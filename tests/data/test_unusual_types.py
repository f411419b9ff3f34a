"""Column types that pandas, Arrow or NumPy handle only in part."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import claimcard as cc

COUNT = 60
PLAIN = {"x": np.linspace(-2, 2, COUNT), "sex": ["F", "M"] * 30, "hours": [1, 2, 3] * 20}
FLIPS = ((PLAIN["x"] > -0.8) & (PLAIN["x"] <= 0.7)).sum()


def rule(rows):
    return np.asarray(rows["x"]) + 1.5 * (np.asarray(rows["sex"]) == "M") > 0.7


def arrow(cells, kind=None):
    return pa.table(PLAIN | {"z": pa.array([*cells, None] * 20, kind)})


def arrow_backed(cells, kind=None):
    return arrow(cells, kind).to_pandas(types_mapper=pd.ArrowDtype)


SINGLE = {
    "uint64": lambda: arrow([2**64 - 1, 2**63 + 1], pa.uint64()),
    "Polars uint64": lambda: pl.from_arrow(arrow([2**64 - 1, 2**63 + 1], pa.uint64())),
    "Polars Int128": lambda: pl.DataFrame(PLAIN | {"z": pl.Series([2**100, 3, None] * 20, dtype=pl.Int128)}),
    "Arrow-backed int32": lambda: arrow_backed([1, 2], pa.int32()),
    "string_view": lambda: arrow(["a", "b" * 20], pa.string_view()),
    "nanoseconds": lambda: arrow([1000, 2001], pa.time64("ns")),
}
NESTED = {"lists": lambda: arrow_backed([[1], [2, 3]]), "dicts": lambda: arrow([{"a": 1}, {"a": 2}])}


@pytest.mark.parametrize("name", SINGLE | NESTED)
def test_an_unusual_column_reaches_the_model_and_can_be_screened(name):
    data = (SINGLE | NESTED)[name]()
    seen = []
    pairs = cc.make_pairs(data, cc.ColumnSwap("sex"), placebo=cc.ColumnSwap("hours"))
    assert cc.audit(lambda rows: seen.append(rows) or rule(rows), pairs).decisions.flips == FLIPS

    def cells(rows):
        column = rows["z"]
        return set(map(repr, column.to_pylist() if isinstance(rows, pa.Table) else column.to_list()))

    assert cells(max(seen, key=len)) == cells(data)
    assert "z" in [suspect.name for suspect in cc.screen(rule, data, budget=8).suspects]
    if name in SINGLE:
        assert len(cc.make_pairs(data, cc.ColumnSwap("z")).concept.values) == 2
    else:
        with pytest.raises(cc.InputError, match="'z' has a list or a dict"):
            cc.make_pairs(data, cc.ColumnSwap("z"))


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        (np.ma.masked_array(np.ones((4, 2)), np.eye(4, 2)), "masked array"),
        (arrow_backed(["a", "b"], pa.string_view()), "Cast it"),
        (arrow([["a"], ["b"]], pa.list_(pa.string_view())), "Cast it"),
    ],
)
def test_inputs_that_cannot_be_passed_on_are_refused(inputs, cause):
    with pytest.raises(cc.InputError, match=cause):
        cc.make_pairs(inputs, cc.ColumnSwap(1 if isinstance(inputs, np.ndarray) else "sex"))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_float32_column_moves_along(container):
    data = container(PLAIN | {"code": np.float32([0.2, 0.1] * 30)})
    pairs = cc.make_pairs(data, cc.ColumnSwap("sex", ["F", "M"], along={"code": [0.2, 0.1]}))
    assert cc.audit(lambda rows: np.asarray(rows["code"]) < 0.15, pairs).decisions.flips == COUNT
    with pytest.raises(cc.InputError, match="none of its cells would change"):
        cc.make_pairs(data, cc.ColumnSwap("sex", ["F", "M"], along={"code": [0.3, 0.4]}))


def test_a_messages_other_keys_stay_as_stored(tmp_path):
    message = {"role": "user", "content": "Hi", "Name": "Ann", "toolCalls": [{"ID": 1}], "Content": "other"}
    rows = [{"messages": [message], "c": "a"}, {"messages": [{"Role": "user", "CONTENT": "Yo"}], "c": "b"}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    examples = cc.Examples.from_file(tmp_path / "data.jsonl", input="messages", concept="c")
    assert examples.inputs.items == [[message], [{"role": "user", "content": "Yo"}]]
