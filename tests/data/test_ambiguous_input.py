"""Input that could be read in a wrong way without anybody noticing."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, StackDataset, TensorDataset

import claimcard as cc
from claimcard.data.images import open_image

IDS, MASK, LABEL = torch.arange(20).reshape(4, 5), torch.ones(4, 5, dtype=torch.long), torch.tensor([0, 1, 0, 1])
ROWS = np.arange(4)


class Stream(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[row] for row in range(len(self.dataset)))


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(IDS, MASK, LABEL),
        TensorDataset(IDS, LABEL, MASK),
        TensorDataset(IDS, MASK),
        TensorDataset(torch.zeros(4, 5, 8), MASK),
        TensorDataset(torch.zeros(4, 3), torch.zeros(4, 2), LABEL),
        StackDataset(["a premise"] * 4, ["a hypothesis"] * 4, LABEL),
        Stream(TensorDataset(IDS, MASK)),
    ],
)
def test_a_part_that_may_be_an_input_is_never_dropped(dataset):
    with pytest.raises(cc.InputError, match=r"may be an input.*attention_mask"):
        cc.Examples(dataset, LABEL)


def test_labels_are_left_out_of_a_datasets_items():
    for dataset, notes in (
        (TensorDataset(IDS, LABEL), 0),
        (Stream(TensorDataset(IDS, LABEL)), 0),
        (TensorDataset(IDS, torch.eye(2)[LABEL]), 1),
        (TensorDataset(IDS, LABEL, torch.arange(4)), 1),
    ):
        examples = cc.Examples(dataset, LABEL)
        assert (examples.inputs.batch(ROWS).tolist(), len(examples.notes)) == (IDS.tolist(), notes)
    named = StackDataset(input_ids=IDS, attention_mask=MASK, labels=LABEL)
    for dataset in (named, Stream(named)):
        assert list(cc.Examples(dataset, LABEL).inputs.batch(ROWS)) == ["input_ids", "attention_mask"]


def test_a_frames_further_model_input_is_never_dropped():
    frame = pd.DataFrame({"input_ids": IDS.tolist(), "position_ids": MASK.tolist(), "c": LABEL.tolist()})
    with pytest.raises(cc.InputError, match="may also take 'position_ids'"):
        cc.Examples(frame, "c")
    batch = cc.Examples(frame, "c", input=["input_ids", "position_ids"]).inputs.batch(ROWS)
    assert (batch["input_ids"].tolist(), batch["position_ids"].tolist()) == (IDS.tolist(), MASK.tolist())


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("data.parquet", lambda frame, path: frame.to_parquet(path)),
        ("data.csv", lambda frame, path: frame.to_csv(path)),
        ("data.xlsx", lambda frame, path: frame.to_excel(path)),
        ("data.jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True)),
    ],
)
def test_columns_that_differ_in_case_matter_only_when_one_is_used(tmp_path, name, write):
    frame = pd.DataFrame({"text": ["a", "b"], "c": ["x", "y"], "C": ["p", "q"], "d": ["u", "v"]})
    write(frame, tmp_path / name)
    with pytest.raises(cc.InputError, match="'c', 'C'"):
        cc.Examples.from_file(tmp_path / name, input="text", concept="c")
    assert cc.Examples.from_file(tmp_path / name, input="text", concept="d").concept.values == ["u", "v"]
    assert cc.Examples(frame, "c").concept.values == ["x", "y"]


def values_of(tmp_path, cells):
    (tmp_path / "data.csv").write_text("text;c\n" + "".join(f"a;{cell}\n" for cell in cells), encoding="utf-8")
    examples = cc.Examples.from_file(tmp_path / "data.csv", input="text", concept="c", label="c", by="c", group="c")
    assert examples.concept.values == examples.label.values == examples.by[0].values
    assert len(examples.group.values) == len(cells)
    return examples


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["0", "0.0", "-0", "1", "1.0", "01", "+1", "1e0"], ["0", "1"]),
        (["0,5", "0,50", "1", "1,000", "n/a"], ["0,5", "1", "n/a"]),
        (["１．０", "1", "١", "ｂａｄ", "Bad"], ["1", "bad"]),
        (["TRUE", "1", "false"], ["1", "false"]),
        (["9007199254740992", "9007199254740993"], ["9007199254740992", "9007199254740993"]),
        (["1.0", "2.0", "1,500"], ["1,500", "1.0", "2.0"]),
    ],
)
def test_equal_numbers_are_one_value_but_ids_stay_apart(tmp_path, cells, values):
    assert values_of(tmp_path, cells).concept.values == values


def test_merged_numbers_are_listed_and_doubtful_ones_refused(tmp_path):
    assert values_of(tmp_path, ["0", "0.0", "1"]).merged == {"c": {"0": ["0", "0.0"]}}
    with pytest.raises(cc.InputError, match="decimal mark"):
        values_of(tmp_path, ["1", "1,000", "2"])


def saved(tmp_path, values, suffix=".png"):
    paths = [tmp_path / f"{value}{suffix}" for value in values]
    for path, value in zip(paths, values, strict=True):
        Image.fromarray(np.full((2, 2), value, dtype=np.uint16)).save(path)
    return paths


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_12_bits_in_16_bit_files_are_refused_with_the_remedy(tmp_path, suffix):
    paths = saved(tmp_path, [1000, 4095], suffix)
    for make in (lambda: cc.Examples(paths, [0, 1]), lambda: cc.make_pairs(paths, cc.ImageChange("brightness"))):
        with pytest.raises(cc.InputError, match=r"nearly black.*16 for 12 bits"):
            make()


def test_dark_16_bit_images_beside_bright_ones_stay_dark(tmp_path):
    paths = saved(tmp_path, [257 * 9, 257 * 200])
    assert "1 of 2 16-bit images" in cc.Examples(paths, [0, 1]).notes[0]
    assert [open_image(path).getpixel((0, 0)) for path in paths] == [9, 200]


def twelve_bit_tiff(first, second):
    """Two pixels, packed into three bytes."""
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = np.array([[tag, 3, 1, 0, value, 0] for tag, value in tags.items()], dtype="<u2")
    pixels = (first << 12 | second).to_bytes(3, "big")
    return b"II*\0\x0c\0\0\0" + pixels + b"\0" + bytes([len(tags), 0]) + entries.tobytes() + bytes(4)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.tif", twelve_bit_tiff(819, 273)), ("a.pgm", b"P5 2 1 4095\n" + np.array([819, 273], ">u2").tobytes())],
)
def test_a_declared_range_sets_the_scale(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    made = cc.make_pairs([tmp_path / name], lambda image: image.rotate(180))
    assert np.asarray(made.inputs.items[0]).tolist() == [[819 * 255 // 4095, 273 * 255 // 4095]]


def test_12_bits_in_a_16_bit_colour_file_are_refused(tmp_path):
    import zlib

    def chunk(content):
        return (len(content) - 4).to_bytes(4, "big") + content + zlib.crc32(content).to_bytes(4, "big")

    header = b"IHDR" + np.array([1, 1], ">u4").tobytes() + bytes([16, 2, 0, 0, 0])
    pixels = b"IDAT" + zlib.compress(b"\0" + np.array([4000, 2000, 100], ">u2").tobytes())
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND"))
    with pytest.raises(cc.InputError, match="nearly black"):
        cc.Examples([tmp_path / "a.png"] * 2, [0, 1])
