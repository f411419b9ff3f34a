"""Export the pairs of a screen or a repair, together with a suite that audits them.

Pairs from an earlier run are preserved if one of the user's own suites still refers to them.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from claimcard.core import constants
from claimcard.core.files import content_of, is_file, is_folder
from claimcard.core.output_folder import OutputFolder, read_manifest
from claimcard.data.coded import as_cells
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.data.images import open_image
from claimcard.data.items import as_json
from claimcard.data.rows import Rows
from claimcard.data.tables import Frame, Table
from claimcard.data.writers import LossyFormatError, table_files, write_into
from claimcard.evidence.measurements import PASSING
from claimcard.evidence.options import AuditOptions
from claimcard.workflows.gate.suites import FORMAT

_PAIRS_FOLDER = re.compile(r"pairs(-\d+)?(?=/)")


def is_exportable(examples: Examples) -> bool:
    inputs = examples.inputs
    are_texts = all(isinstance(answer, str) for marks in inputs.marks or () for answer in marks.answers)
    return (inputs.kind in ("text", "conversation", "image") or _named_table(inputs) is not None) and are_texts


def _named_table(inputs: Rows) -> Table | None:
    table = inputs.as_table()
    has_names = table is not None and table.has_names and len(set(map(str, table.names))) == len(table.names)
    return table if has_names else None


def _serialise_pairs(stem: str, examples: Examples) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return the contents of the pairs' files, and the suite keys that read them from the same folder.

    The table is JSON Lines, or Parquet if JSON would lose information. `stem` is its file name without the suffix.
    """
    frame = _input_columns(examples.inputs)
    keys: dict[str, Any] = {"input": list(map(str, frame.columns))}
    typed = [] if _named_table(examples.inputs) is None else list(frame.columns)
    rows = examples.inputs.rows

    def add_column(title: str, cells: Sequence[Any]) -> str:
        while fold(title) in map(fold, map(str, frame.columns)):
            title = f"{title}_"
        frame[title] = cells
        return title

    for role in ("concept", "pair", "group", "label"):
        if column := getattr(examples, role):
            keys[role] = add_column(role, column.cells(rows))
    if examples.placebo is not None and len(keys["input"]) == 1:
        keys["placebo"] = add_column("placebo", _input_columns(examples.placebo).iloc[:, 0].array)
    if examples.by:
        keys["by"] = [add_column(column.name, column.cells(rows)) for column in examples.by]
    if examples.inputs.has_answers:
        answers = zip(*(marks.answers for marks in examples.inputs.marks or ()), strict=True)
        keys["answer_column"] = [add_column(f"answer {number}", list(cells)) for number, cells in enumerate(answers, 1)]
    keys |= {"numeric": True} if examples.numeric else {}
    try:
        return table_files(f"{stem}.jsonl", frame, typed), {"data": f"{stem}.jsonl"} | keys
    except LossyFormatError:
        return table_files(f"{stem}.parquet", frame, typed), {"data": f"{stem}.parquet"} | keys


def _input_columns(inputs: Rows) -> Frame:
    import pandas as pd

    if (table := _named_table(inputs)) is not None:
        return table.to_pandas().copy()
    items = inputs.batch(inputs.rows)
    if inputs.kind == "conversation":
        return pd.DataFrame({"messages": list(map(as_json, items))})
    if inputs.kind == "image":
        return pd.DataFrame({"image": as_cells(list(map(open_image, items)))})
    return pd.DataFrame({"text": items})


def relative_model_path(folder: Path, model: str) -> str:
    """Make a local model path relative to `folder`, because a suite's paths are relative to the suite file."""
    return os.path.relpath(model, folder) if constants.names_a_function(model) or is_folder(model) else model


def rule_keys(options: AuditOptions) -> dict[str, Any]:
    """Return the operating point and the margins as suite keys."""
    margins = options.margins
    keys = {"threshold": options.threshold, "top": options.top, "decision_margin": margins.share}
    return keys | {"margin": margins.mean, "size_margin": margins.size, "margin_unit": margins.unit}


def _render_suite(comment: str, shared: Mapping[str, Any], audits: Sequence[Mapping[str, Any]]) -> bytes:
    """Render a suite as TOML. Every audit expects its concept to be cleared."""
    lines = [
        f"# {comment}",
        f"format = {FORMAT}",
        *_toml_lines({**shared, "no_sites": True, "expect": [each.value for each in PASSING]}),
    ]
    for audit in audits:
        lines += ["", "[[audit]]", *_toml_lines(audit)]
    return "\n".join([*lines, ""]).encode(errors="replace")


def _toml_lines(keys: Mapping[str, Any]) -> list[str]:
    present = {key: value for key, value in keys.items() if value is not None and value is not False and value != ()}
    # JSON strings, numbers and lists are valid TOML, except that TOML requires DEL to be escaped.
    return [
        f"{key} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", "\\u007f") for key, value in present.items()
    ]


def _unused_name(folder: OutputFolder, stem: str, suffixes: Iterable[str]) -> str:
    """Return the first of `stem`, `stem-2`, `stem-3`, ... that is available with every one of the suffixes."""
    suffixes = list(suffixes)
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in names if all(folder.is_free(name + suffix) for suffix in suffixes))


def pairs_to_preserve(folder: OutputFolder) -> list[str]:
    """Return the earlier pair files to preserve: all of them if any was edited, is an input or is in a user's suite.

    They are preserved together, because a table refers to the images stored beside it.
    """
    pairs = [name for name in folder.recorded if _PAIRS_FOLDER.match(name)]
    suites = list(_user_suites(folder)) if pairs else []
    for name in pairs:
        is_edited = name not in folder.replaceable and os.path.lexists(folder.path / name)
        spellings = [name, name.replace("/", "\\"), name.replace("/", "\\\\")]
        is_named = any(prefix + spelling.encode() in text for prefix, text in suites for spelling in spellings)
        if is_edited or is_named or folder.is_input(name):
            return pairs
    return []


def _user_suites(folder: OutputFolder) -> Iterator[tuple[bytes, bytes]]:
    """Yield the prefix by which a suite would refer to the folder, and the suite's text, for each nearby TOML file.

    This covers the folder, its parent and the working directory. The text is searched rather than parsed, so a
    half-edited suite still counts.
    """
    output = folder.path.resolve()
    for directory in {output, output.parent, Path.cwd()}:
        for path in directory.glob("*.toml"):
            if directory != output:
                yield os.fsencode(f"{output.name}/"), content_of(path)
            elif path.name not in folder.replaceable:
                yield b"", content_of(path)


def current_suite(folder: Path, kind: str) -> Path | None:
    """Return the suite of a folder's screen or repair. It has a numbered name if the user edited an earlier one."""
    entry = read_manifest(folder).results.get(kind)
    names = [name for name in (entry.files if entry else ["suite.toml"]) if re.fullmatch(r"suite(-\d+)?\.toml", name)]
    return next((folder / name for name in names if is_file(folder / name)), None)


def stage_suite(
    folder: OutputFolder, comment: str, shared: Mapping[str, Any], tables: Mapping[str, tuple[str, Examples]]
) -> tuple[str, list[dict[str, Any]]]:
    """Stage `suite.toml` and `pairs/`, or `suite-2.toml` and `pairs-2/` if those names are taken.

    Args:
        folder: The output folder.
        comment: The suite's first line.
        shared: The keys common to all audits.
        tables: Each audit's name and pairs, keyed by file stem.

    Returns:
        The suite's file name, and each audit's keys.
    """
    audits = []
    with folder.staging() as staged:
        pairs = staged / "pairs"
        pairs.mkdir()
        for stem, (name, examples) in tables.items():
            contents, keys = _serialise_pairs(stem, examples)
            write_into(pairs, contents)
            audits.append({"name": name} | keys)
        files = [f"/{path.relative_to(pairs).as_posix()}" for path in pairs.rglob("*") if path.is_file()]
        pairs_name = _unused_name(folder, "pairs", files)
        pairs.rename(staged / pairs_name)
    for audit in audits:
        audit["data"] = f"{pairs_name}/{Path(audit['data']).name}"
    suite = f"{_unused_name(folder, 'suite', ['.toml'])}.toml"
    folder.write({suite: _render_suite(comment, shared, audits)})
    return suite, audits
