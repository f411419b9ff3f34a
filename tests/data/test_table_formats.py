"""JSON, compressed tables, folders of Parquet files, and headers of several lines."""

import gzip
import json

import pandas as pd
import pyarrow
import pytest
from PIL import Image

import claimcard as cc
from claimcard.core import constants

ROWS = [["01", "Café, awful", "bad"], ["01", "Café, nice", "good"], ["1", "two\nlines", "bad"], ["1", "NA", "good"]]
FRAME = pd.DataFrame(ROWS, columns=["id", "text", "taste"])
RECORDS = FRAME.to_dict("records")


def read(path):
    return cc.Examples.from_file(path, input="text", concept="taste", pair="id")


def rows_of(path):
    examples = read(path)
    rows = range(len(examples))
    return sorted([examples.pair.at(row), examples.inputs.describe(row), examples.concept.at(row)] for row in rows)


def zstd(path):
    with pyarrow.output_stream(str(path), compression="zstd") as stream:
        stream.write(FRAME.to_csv().encode())


def text(content):
    return lambda path: path.write_text(content, encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("data.csv", FRAME.assign(**{"notes\n(free text)": "x"}).to_csv),
        ("data.csv", text("A title\n" + FRAME.rename_axis("row\nnumber").to_csv(sep=";"))),
        ("data.csv", text('"An open title\n' + FRAME.to_csv())),
        ("data.json", text(FRAME.to_json(orient="records", lines=True))),
        ("data.json", text(json.dumps(RECORDS, indent=2))),
        ("data.jsonl", text(json.dumps(RECORDS))),
        ("data.jsonl", text("\n".join(json.dumps(record, indent=1) for record in RECORDS))),
        ("data.jsonl", text(FRAME.to_json(orient="records", lines=True).replace('"text"', '"Text"', 1))),
        ("data.csv.gz", FRAME.to_csv),
        ("DATA.CSV.BZ2", FRAME.to_csv),
        ("data.tsv.xz", lambda path: FRAME.to_csv(path, sep="\t")),
        ("data.csv.zip", FRAME.to_csv),
        ("data.csv.zst", zstd),
        ("data.json.gz", lambda path: FRAME.to_json(path, orient="records", lines=True)),
        ("data.parquet.gzip", lambda path: FRAME.to_parquet(path, compression="gzip")),
        ("data.parquet", lambda path: FRAME.to_parquet(path, partition_cols=["id", "taste"])),
    ],
)
def test_each_form_gives_the_same_rows(tmp_path, name, write):
    write(tmp_path / name)
    assert rows_of(tmp_path / name) == sorted(ROWS)


def test_a_title_with_a_line_break_is_named_with_a_space_and_lines_are_counted_right(tmp_path):
    (tmp_path / "data.csv").write_text('"the\ntext",c\na,x\n,y\n')
    with pytest.raises(cc.InputError, match="empty in line 4"):
        cc.Examples.from_file(tmp_path / "data.csv", input="the text", concept="c")


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    FRAME[:2].to_parquet(tmp_path / "part-0.parquet")
    FRAME[2:].iloc[:, ::-1].to_parquet(tmp_path / "part-1.parquet")
    (tmp_path / "_SUCCESS").touch()
    Image.new("L", (1, 1)).save(tmp_path / "logo.png")
    assert rows_of(tmp_path) == sorted(ROWS)
    assert [note.split(":")[0] for note in read(tmp_path).notes] == [
        "Joined the rows of 2 Parquet files",
        "Skipped 1 file(s) that are not Parquet",
    ]
    FRAME.drop(columns="taste").to_parquet(tmp_path / "part-2.parquet")
    with pytest.raises(cc.InputError, match=r"'taste' is empty in row 1 of part-2\.parquet"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.json", FRAME.to_json().encode(), "orient='records'"),
        ("data.json", json.dumps({"version": 1, "data": RECORDS}).encode(), "one JSON object, whose keys"),
        ("data.json", b'[{"id": 1},\n 2]', "Record 2 .* not a JSON object"),
        ("data.json", b'[{"id": 1},\n{"id" 2}]', "Line 2 .* not JSON"),
        ("data.jsonl", b'{"id": 1}\n\n{"id": 2\n{"id": 3}', "Line 3 .* not JSON"),
        ("data.jsonl", b'{"id": 1, "id": 2}', "two columns are called 'id'"),
        ("data.csv.gz", gzip.compress(FRAME.to_csv().encode())[:-12], "Cannot unpack"),
        ("data.csv.zst", pyarrow.compress(FRAME.to_csv().encode(), "zstd", asbytes=True)[:-12], "Cannot unpack"),
        ("data.csv.gz", b"id,text,taste", "Cannot unpack"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_damaged_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(cc.InputError, match=message):
        read(tmp_path / name)


def test_the_size_limit_holds_for_what_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "MAX_TABLE_BYTES", 1000)
    (tmp_path / "data.csv.gz").write_bytes(gzip.compress(b"a" * 2000))
    with pytest.raises(cc.InputError, match="unpacks to over"):
        read(tmp_path / "data.csv.gz")
