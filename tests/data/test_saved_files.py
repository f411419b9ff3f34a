"""Workbooks, folders, frames and numbers, as people save them, and the limits on all of them."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given, strategies as st
from PIL import Image
from torch import nn

import claimcard as cc
from claimcard.core import constants
from claimcard.data.file_roles import FileRoles
from claimcard.data.ordering import canonical_order

HEADER = ["pair", "text", "taste"]
ROWS = [[1, "Café, awful", "bad"], [1, "Café, nice", "good"], [2, "two\nlines", "bad"], [2, "NA", "good"]]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
COLUMNS = {"input": "text", "concept": "taste", "pair": "pair"}


def same(first, second):
    return canonical_order(first).fingerprint == canonical_order(second).fingerprint


@pytest.fixture
def clean():
    return cc.Examples(list(FRAME.text), FRAME.taste, pair=FRAME.pair.astype(str))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "sheets",
    [
        {"a": [HEADER, *ROWS]},
        {"notes": [["Read me"]], "a": [["Taste audit"], [], [" Pair", "TEXT", "Taste"], *ROWS[:2], [], *ROWS[2:]]},
        {"a": [[None, *row] for row in (HEADER, *ROWS)]},
        {"a": [HEADER, *([float(pair), *rest] for pair, *rest in ROWS)]},
    ],
)
def test_a_workbook_gives_the_same_examples(tmp_path, clean, sheets):
    assert same(cc.Examples.from_file(workbook(tmp_path / "data.XLSX", **sheets), **COLUMNS), clean)


def test_two_fitting_sheets_must_be_told_apart(tmp_path, clean):
    path = workbook(tmp_path / "data.xlsx", old=[HEADER, *ROWS[:2]], new=[HEADER, *ROWS])
    with pytest.raises(cc.InputError, match=r"'old', 'new'.*data.xlsx:old"):
        cc.Examples.from_file(path, **COLUMNS)
    assert same(cc.Examples.from_file(f"{path}:New", **COLUMNS), clean)


@pytest.mark.parametrize("cell", ["#N/A", "=A1&B1"])
def test_a_cell_without_a_value_is_refused(tmp_path, cell):
    with pytest.raises(cc.InputError, match="'text' is empty in row 3"):
        cc.Examples.from_file(workbook(tmp_path / "data.xlsx", a=[HEADER, ROWS[0], [1, cell, "good"]]), **COLUMNS)


@pytest.mark.parametrize("name", ["data.xlsx", "data.parquet", "data.xls"])
def test_a_file_that_is_not_what_it_is_called_is_refused(tmp_path, name):
    (tmp_path / name).write_text(FRAME.to_csv())
    with pytest.raises(cc.InputError, match=r"Cannot (read|determine)"):
        cc.Examples.from_file(tmp_path / name, **COLUMNS)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_names_the_encoding(tmp_path, clean, encoding):
    FRAME.to_csv(tmp_path / "data.txt", sep="\t", index=False, encoding=encoding, lineterminator="\r\n")
    assert same(cc.Examples.from_file(tmp_path / "data.txt", **COLUMNS), clean)


def numbers(tmp_path, first, second, separator=";"):
    (tmp_path / "data.csv").write_text(f'a;b;c\n"{first}";7;x\n"{second}";8;y\n'.replace(";", separator), "utf-8")
    examples = cc.Examples.from_file(tmp_path / "data.csv", input=["a", "b"], concept="c")
    return cc.Subject(nn.Identity().double()).predict(examples)[:, 0].tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (("1,5", "-0,25"), [1.5, -0.25]),
        (("1.234,5", "1.234"), [1234.5, 1234]),
        (("1,234.5", "1,234"), [1234.5, 1234]),
        (("1\xa0234,5", "−2,5E-1"), [1234.5, -0.25]),
        (("0.125", " 1.234 "), [0.125, 1.234]),
        (("TRUE", "false"), [1, 0]),
        (("1.234", "2", ","), [1.234, 2]),
    ],
)
def test_numbers_as_people_write_them(tmp_path, cells, values):
    assert numbers(tmp_path, *cells) == values


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1,234", "2"), "'1,234' in line 2.*decimals or thousands"),
        (("2", "1.234"), "'1.234' in line 3.*decimals or thousands"),
        (("1,5", "1.5"), "not both"),
        (("3", "5 kg"), "'5 kg' in line 3"),
    ],
)
def test_doubtful_numbers_are_refused(tmp_path, cells, message):
    with pytest.raises(cc.InputError, match=message):
        numbers(tmp_path, *cells)


@given(st.floats(-1e9, 1e9), st.sampled_from([str, lambda text: text.translate(str.maketrans(",.", ".,"))]))
def test_a_number_is_read_back_in_either_style(tmp_path_factory, value, style):
    written = numbers(tmp_path_factory.mktemp("numbers"), style(f"{value:,.2f}"), "1")
    assert written == [round(value, 2), 1]


def test_frames_give_the_same_examples(clean):
    datasets = pytest.importorskip("datasets")
    frame = FRAME.assign(pair=FRAME.pair.astype(str), note="x").set_axis([9, 3, 5, 0])
    for data in (frame, frame.astype({"taste": "category"}), datasets.Dataset.from_pandas(frame).shuffle(seed=0)):
        found = cc.Examples(data, "taste", pair="pair")
        assert (same(found, clean), found.concept.name) == (True, "taste")
    with pytest.raises(cc.InputError, match="splits 'train'"):
        cc.Examples(datasets.DatasetDict(train=data), "taste")


def test_a_frames_other_columns_feed_a_tabular_model():
    frame = pd.DataFrame({"age": [30, 41], "sex": ["f", "m"], "male": [False, True], "pay": [1.5, 2.5]})
    identity = cc.Subject(nn.Identity())
    assert identity.predict(cc.Examples(frame, "sex")).tolist() == [[30, 0, 1.5], [41, 1, 2.5]]
    assert identity.predict(cc.Examples(frame, "male", input=["pay", "male"])).tolist() == [[1.5, 0], [2.5, 1]]
    for changed, message in ((frame.assign(pay=[1, None]), "'pay' is missing in row 1"), (frame.assign(x="a"), "'x'")):
        with pytest.raises(cc.InputError, match=message):
            cc.Subject(nn.Linear(3, 1)).predict(cc.Examples(changed, "sex"))
    with pytest.raises(cc.InputError, match=r"'sex'.* in row 1|sex is .* in row 1"):
        cc.Examples(frame.assign(sex=pd.array(["f", None])), "sex")


def test_a_folder_of_images_as_cameras_and_editors_save_them(tmp_path):
    """Each file holds the same grey picture as its twin among plain colour images."""
    rng, plain, exif = np.random.default_rng(0), [], Image.Exif()
    exif[0x0112] = 6
    savers = [
        lambda image, path: image.save(path.with_suffix(".PNG")),
        lambda image, path: image.convert("RGBA").save(path.with_suffix(".png")),
        lambda image, path: image.convert("P").save(path.with_suffix(".bmp")),
        lambda image, path: image.rotate(90, expand=True).save(path.with_suffix(".png"), exif=exif),
        lambda image, path: image.convert("RGB").save(path.with_suffix(".tiff")),
    ]
    for pair in range(10):
        pixels = rng.integers(0, 150, (6 + pair % 3, 9), dtype=np.uint8)
        for side, light in enumerate(("Dark", "light")):
            (tmp_path / light).mkdir(exist_ok=True)
            plain.append(Image.fromarray(pixels + 100 * side).convert("RGB"))
            savers[(pair + side) % 5](plain[-1].convert("L"), tmp_path / light / str(pair))
    for litter in ("Dark/Thumbs.db", ".DS_Store", "notes.txt"):
        (tmp_path / litter).touch()
    model = nn.Sequential(nn.Conv2d(3, 4, (2, 3)), nn.ReLU(), nn.AdaptiveMaxPool2d(2), nn.Flatten(), nn.Linear(16, 2))
    read = cc.Examples.from_file(tmp_path, input="image", concept="light", pair="name")
    assert read.notes == ["Skipped 1 file(s) that are not images: 'notes.txt'."]
    found, expected = (
        cc.audit(model, examples, ["1"]).sites["1"].effect
        for examples in (read, cc.Examples(plain, ["Dark", "light"] * 10, pair=np.arange(20) // 2))
    )
    assert (found.mean, found.r) == pytest.approx((expected.mean, expected.r), rel=1e-5)


def test_input_past_a_limit_is_refused(tmp_path):
    Image.new("1", (9000, 9000)).save(tmp_path / "large.png")
    (tmp_path / "long.csv").write_text(f"pair,text,taste\n1,{'a' * (constants.MAX_TEXT_CHARS + 1)},bad\n")
    with (tmp_path / "huge.csv").open("wb") as file:
        file.seek(constants.MAX_TABLE_BYTES, io.SEEK_SET)
        file.write(b"a")
    for make, message in (
        (lambda: cc.Examples(torch.zeros(1, 1).expand(constants.MAX_INPUT_ROWS + 1, 1), []), "2,000,000 rows"),
        (lambda: cc.Examples(["a" * (constants.MAX_TEXT_CHARS + 1)], [0]), "limit is 1,000,000"),
        (lambda: cc.Examples.from_file(tmp_path / "long.csv", **COLUMNS), "line 2.*1,000,000 characters"),
        (lambda: cc.Examples([tmp_path / "large.png"], [0]), "80,000,000 pixels"),
        (lambda: cc.Examples(torch.zeros(1010, 1), np.arange(1010) % 101), "at most 100"),
        (lambda: cc.Examples.from_file(tmp_path / "huge.csv", **COLUMNS), "limit of 1 GB"),
    ):
        with pytest.raises(cc.InputError, match=message):
            make()


def cells_of(path):
    """As a screen reads a file, with no column named."""
    return FileRoles(path, []).inputs().items.native


@pytest.mark.parametrize(
    "text",
    [
        'age,income\n30,"1,200"\n41,"2,500,000"\n',
        "age;income\n30;1.200\n41;2.500.000\n",
        "```csv\nage,income\n30,1200\n41,2500000\n```\n",
    ],
)
def test_whole_numbers_are_read_as_from_a_plain_file(tmp_path, text):
    (path := tmp_path / "data.csv").write_text(text)
    pd.testing.assert_frame_equal(cells_of(path), pd.DataFrame({"age": [30, 41], "income": [1200, 2500000]}))


def test_a_sheet_of_notes_is_not_taken_for_the_table(tmp_path):
    path = workbook(tmp_path / "data.xlsx", notes=[["Read me"], ["From the census"]], a=[["age", "hours"], [30, 40]])
    assert cells_of(path).to_dict("list") == {"age": [30], "hours": [40]}


def test_full_width_digits_name_the_same_pair(tmp_path):
    (path := tmp_path / "data.csv").write_text("pair,text,taste\n1,nice,good\n１,awful,bad\n", encoding="utf-8")
    assert cc.Examples.from_file(path, **COLUMNS).pair.values == ["1"]
