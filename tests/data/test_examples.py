import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import claimcard as cc
from claimcard.data.images import open_image
from claimcard.data.ordering import canonical_order

CLEAN = 'id,text,taste\n01,"Café, awful",bad\n01,"Café, nice",good\n1,"two\nlines",bad\n1,NA,good\n'
ROWS = [["01", "Café, awful", "bad"], ["01", "Café, nice", "good"], ["1", "two\nlines", "bad"], ["1", "NA", "good"]]
FRAME = pd.DataFrame(ROWS, columns=["id", "text", "taste"])


def read(tmp_path, content, name="data.csv", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return cc.Examples.from_file(tmp_path / name, **{"input": "text", "concept": "taste", "pair": "id", **options})


def rows_of(examples):
    rows = range(len(examples))
    return [[examples.pair.at(row), examples.inputs.describe(row), examples.concept.at(row)] for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.csv", CLEAN),
        ("DATA.CSV", "\ufeff" + FRAME.to_csv(sep=";", index=False, lineterminator="\r\n")),
        ("data.csv", CLEAN.replace("\n", "\r").replace("two\r", "two\n")),
        ("data.csv", "sep=|\n" + FRAME.to_csv(sep="|", index=False)),
        ("data.csv", 'A "taste, audit,,\n,,\n' + CLEAN + ",,\n\n"),
        ("data.csv", CLEAN.replace("id,text,taste", "ID, Text,Taste ").replace("NA,good", "NA, GOOD,,")),
        ("data.csv", FRAME.to_csv()),
        ("data.tsv", FRAME.to_csv(sep="\t", index=False)),
        ("data.jsonl", FRAME.to_json(orient="records", lines=True).replace('"1"', "1") + "\n"),
        ("data.parquet", FRAME.to_parquet()),
    ],
)
def test_files_as_saved_give_the_same_rows(tmp_path, name, content):
    assert rows_of(read(tmp_path, content, name)) == ROWS


def test_merged_spellings_are_listed(tmp_path):
    assert read(tmp_path, CLEAN.replace("NA,good", "NA,Good ")).merged == {"taste": {"good": ["Good ", "good"]}}


def test_two_encodings_of_one_accent_are_one_value_that_keeps_its_case(tmp_path):
    content = CLEAN.replace("NA,good", "NA,Se\u0301rieux").replace("good", "S\u00e9rieux")
    assert read(tmp_path, content).concept.values == ["bad", "S\u00e9rieux"]


def test_an_encoding_is_named_and_not_guessed(tmp_path):
    with pytest.raises(cc.InputError, match="--encoding cp1252"):
        read(tmp_path, CLEAN.encode("cp1252"))
    assert rows_of(read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252")) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("taste", "tastes"), "no column 'taste'. Did you mean 'tastes'"),
        (CLEAN.replace("NA", " "), "'text' is empty in line 6"),
        (CLEAN.replace("1,NA,good\n", ""), "Pair '1' has only one row"),
        (CLEAN.replace("good", "bad"), "only one value"),
        (CLEAN.replace("NA,good", "NA,BAD"), "Pair '1' has the same value"),
        (CLEAN.replace("NA", "N,A"), "Line 6 .* has 4 cells"),
        (CLEAN.replace('nice"', "nice"), "starts on line 3"),
        (CLEAN + CLEAN, "Line 7 .* repeats the header"),
        (CLEAN.replace("taste", "taste,Taste"), "2 columns called"),
        ("id,text,taste\n", "no examples"),
        ("", "no examples"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(cc.InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "Line 1 .* not JSON"),
        ("[1]", "not a JSON object"),
        ('{"id": 1, "text": "a", "taste": [1]}', "several values"),
    ],
)
def test_bad_json_lines_name_the_line(tmp_path, line, message):
    with pytest.raises(cc.InputError, match=message):
        read(tmp_path, line, "data.jsonl")


def test_json_numbers_stay_as_typed(tmp_path):
    lines = [f'{{"id": {i}, "text": "a", "taste": {json.dumps(v)}}}' for i in ("1.1", "1.10") for v in (10, 9)]
    examples = read(tmp_path, "\n".join(lines), "data.jsonl")
    assert (examples.pair.values, examples.concept.values) == (["1.1", "1.10"], ["10", "9"])


def test_numbers_from_python_sort_by_size_and_texts_by_folded_form():
    assert cc.Examples(torch.zeros(3, 1), torch.tensor([10, 9, 2])).concept.values == [2, 9, 10]
    assert cc.Examples(torch.zeros(3, 1), ["b", "C", "a"]).concept.values == ["a", "b", "C"]


def test_every_form_of_input_gives_the_same_data():
    values, concept = torch.randn(6, 3), [0, 1] * 3
    forms = [values, values.numpy(), list(values), torch.utils.data.TensorDataset(values, torch.arange(6))]
    assert len({canonical_order(cc.Examples(form, concept))[2] for form in forms}) == 1
    assert (
        canonical_order(cc.Examples(values.flip(0), concept[::-1]))[2]
        == canonical_order(cc.Examples(values, concept))[2]
    )
    assert canonical_order(cc.Examples(values + 1, concept))[2] != canonical_order(cc.Examples(values, concept))[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concept": [0, 1]}, "2 values for 24 inputs"),
        ({"concept": [0, 1, None] * 8}, "missing in row 2"),
        ({"concept": [0, 1, np.nan] * 8}, "missing in row 2"),
        ({"concept": [0, "1"] * 12}, "mixes numbers and texts"),
        ({"concept": np.linspace(0, 1, 24)}, "numeric=True"),
        ({"concept": [0, 1] * 12, "pair": np.arange(24) // 2, "group": np.arange(24)}, "different groups"),
    ],
)
def test_bad_columns_name_the_cause(options, message):
    with pytest.raises(cc.InputError, match=message):
        cc.Examples(torch.zeros(24, 1), **options)


def test_image_paths_are_relative_to_the_table(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (4, 4)).save(tmp_path / "in" / "a.PNG")
    table = "id,text,taste\n1,in/a.PNG,bad\n1,in\\a.PNG,good\n"
    assert read(tmp_path, table).inputs.items == [tmp_path / "in" / "a.PNG"] * 2
    assert cc.Examples([str(tmp_path / "in" / "a.PNG")] * 2, [0, 1]).inputs.kind == "image"
    with pytest.raises(cc.InputError, match=r"line 2 .* does not exist"):
        read(tmp_path, table.replace("in/a", "b"))


def test_images_open_as_a_person_sees_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "turned.jpg", exif=exif)
    assert open_image(tmp_path / "turned.jpg").size == (2, 4)
    assert open_image(Image.new("RGBA", (1, 1), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert open_image(Image.fromarray(np.full((1, 1), 257 * 9, dtype=np.uint16))).getpixel((0, 0)) == 9
