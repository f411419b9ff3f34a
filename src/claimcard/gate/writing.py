"""Writing pairs as files, and a suite that audits them."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from claimcard.core import choices
from claimcard.core.files import is_folder
from claimcard.data.columns import fold
from claimcard.data.conversations import as_json
from claimcard.data.examples import Examples
from claimcard.data.images import open_image
from claimcard.data.inputs import Inputs
from claimcard.data.writing import write_table
from claimcard.gate.suites import FORMAT
from claimcard.options import AuditOptions

CLEARED = ["unused", "absent", "confidence_only"]


def can_be_written(examples: Examples) -> bool:
    inputs = examples.inputs
    is_a_table = len(examples.input_names) > 1 and inputs.table(np.arange(1)) is not None
    has_token_ids = any(isinstance(answer, int) for marks in inputs.marks or () for answer in marks.answers)
    return (inputs.kind in ("text", "conversation", "image", "frame") or is_a_table) and not has_token_ids


def write_pairs(path: Path, examples: Examples) -> dict[str, Any]:
    """Write a table, and return the keys with which a suite reads it."""
    columns = _input_columns(examples.inputs, examples.input_names)
    keys: dict[str, Any] = {"input": list(columns)}
    rows = examples.inputs.rows

    def added(title: str, cells: Sequence[Any]) -> str:
        while fold(title) in map(fold, columns):
            title = f"{title}_"
        columns[title] = cells
        return title

    for role in ("concept", "pair", "group", "label"):
        if column := getattr(examples, role):
            keys[role] = added(role, column.cells(rows))
    if examples.placebo is not None and len(keys["input"]) == 1:
        (twins,) = _input_columns(examples.placebo, []).values()
        keys["placebo"] = added("placebo", twins)
    if examples.by:
        keys["by"] = [added(column.name, column.cells(rows)) for column in examples.by]
    if examples.inputs.has_answers:
        answers = zip(*(marks.answers for marks in examples.inputs.marks or ()), strict=True)
        keys["answer_column"] = [added(f"answer {number}", cells) for number, cells in enumerate(answers, start=1)]
    write_table(path, columns)
    return keys | ({"numeric": True} if examples.numeric else {})


def _input_columns(inputs: Inputs, names: list[str]) -> dict[str, Sequence[Any]]:
    taken = inputs.take(inputs.rows)
    if inputs.kind == "text":
        return {"text": taken}
    if inputs.kind == "conversation":
        return {"messages": list(map(as_json, taken))}
    if inputs.kind == "image":
        return {"image": list(map(open_image, taken))}
    if inputs.kind == "tensor":
        return dict(zip(names, taken.T.tolist(), strict=True))
    cells = taken.astype(object).where(taken.notna(), "")
    return {str(name): [cell if isinstance(cell, int | float) else str(cell) for cell in cells[name]] for name in cells}


def model_seen_from(folder: Path, model: str) -> str:
    """A suite's paths start at its own folder."""
    return os.path.relpath(model, folder) if choices.names_a_function(model) or is_folder(model) else model


def rule_keys(options: AuditOptions) -> dict[str, Any]:
    """The operating point and the margins, as a suite names them."""
    margins = options.margins
    keys = {"threshold": options.threshold, "top": options.top, "decision_margin": margins.share}
    return keys | {"margin": margins.mean, "size_margin": margins.size, "margin_unit": margins.unit}


def suite_text(comment: str, shared: Mapping[str, Any], audits: Sequence[Mapping[str, Any]]) -> bytes:
    """Each audit expects its concept to be cleared."""
    lines = [f"# {comment}", f"format = {FORMAT}", *_lines({**shared, "no_sites": True, "expect": CLEARED})]
    for audit in audits:
        lines += ["", "[[audit]]", *_lines(audit)]
    return "\n".join([*lines, ""]).encode(errors="replace")


def _lines(keys: Mapping[str, Any]) -> list[str]:
    given = {key: value for key, value in keys.items() if value is not None and value is not False and value != ()}
    # TOML writes texts, numbers and lists as JSON does, but for the one character DEL.
    return [
        f"{key} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", "\\u007f") for key, value in given.items()
    ]
