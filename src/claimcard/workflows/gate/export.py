"""Writing pairs as files, and a suite that audits them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from claimcard.core import constants
from claimcard.core.files import content_of, is_folder
from claimcard.core.output_folder import OutputFolder
from claimcard.data.columns import fold
from claimcard.data.examples import Examples
from claimcard.data.images import open_image
from claimcard.data.items import as_json
from claimcard.data.rows import Rows
from claimcard.data.tables import Frame, Table, as_cells
from claimcard.data.writers import LossyFormatError, table_files, write_into
from claimcard.evidence.options import AuditOptions
from claimcard.workflows.gate.suites import FORMAT

CLEARED = ["unused", "absent", "confidence_only"]


def can_be_written(examples: Examples) -> bool:
    inputs = examples.inputs
    has_token_ids = any(isinstance(answer, int) for marks in inputs.marks or () for answer in marks.answers)
    return (inputs.kind in ("text", "conversation", "image") or _named_table(inputs) is not None) and not has_token_ids


def _named_table(inputs: Rows) -> Table | None:
    table = inputs.as_table()
    has_names = table is not None and table.has_names and len(set(map(str, table.names))) == len(table.names)
    return table if has_names else None


def pairs_files(stem: str, examples: Examples) -> tuple[dict[str, bytes], dict[str, Any]]:
    """The files that hold the pairs, and the keys with which a suite beside them reads those.

    The table is JSON Lines, or Parquet where only that holds the inputs exactly. `stem` is its name without a suffix.
    """
    frame = _input_columns(examples.inputs)
    keys: dict[str, Any] = {"input": list(map(str, frame.columns))}
    typed = [] if _named_table(examples.inputs) is None else list(frame.columns)
    rows = examples.inputs.rows

    def added(title: str, cells: Sequence[Any]) -> str:
        while fold(title) in map(fold, map(str, frame.columns)):
            title = f"{title}_"
        frame[title] = cells
        return title

    for role in ("concept", "pair", "group", "label"):
        if column := getattr(examples, role):
            keys[role] = added(role, column.cells(rows))
    if examples.placebo is not None and len(keys["input"]) == 1:
        keys["placebo"] = added("placebo", _input_columns(examples.placebo).iloc[:, 0].array)
    if examples.by:
        keys["by"] = [added(column.name, column.cells(rows)) for column in examples.by]
    if examples.inputs.has_answers:
        answers = zip(*(marks.answers for marks in examples.inputs.marks or ()), strict=True)
        keys["answer_column"] = [added(f"answer {number}", list(cells)) for number, cells in enumerate(answers, 1)]
    keys |= {"numeric": True} if examples.numeric else {}
    try:
        return table_files(f"{stem}.jsonl", frame, typed), {"data": f"{stem}.jsonl"} | keys
    except LossyFormatError:
        return table_files(f"{stem}.parquet", frame, typed), {"data": f"{stem}.parquet"} | keys


def _input_columns(inputs: Rows) -> Frame:
    import pandas as pd

    if (table := _named_table(inputs)) is not None:
        return table.to_pandas().copy()
    taken = inputs.batch(inputs.rows)
    if inputs.kind == "conversation":
        return pd.DataFrame({"messages": list(map(as_json, taken))})
    if inputs.kind == "image":
        return pd.DataFrame({"image": as_cells(list(map(open_image, taken)))})
    return pd.DataFrame({"text": taken})


def model_seen_from(folder: Path, model: str) -> str:
    """A suite's paths start at its own folder."""
    return os.path.relpath(model, folder) if constants.names_a_function(model) or is_folder(model) else model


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


# MERGED: The suite and the pairs that a screen or a repair saves. A suite that the user kept also keeps its pairs.


_PAIRS_FOLDER = re.compile(r"pairs(-\d+)?(?=/)")


def free_name(folder: OutputFolder, stem: str, endings: Iterable[str]) -> str:
    """The first of `stem`, `stem-2`, `stem-3` and so on that is free with each of these endings."""
    endings = list(endings)
    names = chain([stem], (f"{stem}-{number}" for number in count(2)))
    return next(name for name in names if all(folder.is_free(name + ending) for ending in endings))


def kept_pairs(folder: OutputFolder) -> list[str]:
    """The earlier pairs, if one of their files was edited, is an input, or is named by a suite of the user's.

    They are kept together, since a table needs the images beside it.
    """
    pairs = [name for name in folder.recorded if _PAIRS_FOLDER.match(name)]
    suites = list(_users_suites(folder)) if pairs else []
    for name in pairs:
        is_edited = name not in folder.replaceable and os.path.lexists(folder.path / name)
        spellings = [name, name.replace("/", "\\"), name.replace("/", "\\\\")]
        is_named = any(prefix + each.encode() in text for prefix, text in suites for each in spellings)
        if is_edited or is_named or folder.is_input(name):
            return pairs
    return []


def _users_suites(folder: OutputFolder) -> Iterator[tuple[bytes, bytes]]:
    """The text of each TOML file in the folder, above it and in the working directory, and how it names the folder.

    The text is searched and not parsed, so a suite that is being edited counts too.
    """
    home = folder.path.resolve()
    for place in {home, home.parent, Path.cwd()}:
        for path in place.glob("*.toml"):
            if place != home:
                yield os.fsencode(f"{home.name}/"), content_of(path)
            elif path.name not in folder.replaceable:
                yield b"", content_of(path)


# MERGED: Staging the pairs of a screen or a repair, with a suite that audits them.


def stage_suite(
    folder: OutputFolder, comment: str, shared: Mapping[str, Any], tables: Mapping[str, tuple[str, Examples]]
) -> tuple[str, list[dict[str, Any]]]:
    """Where the usual names are taken, the files become `suite-2.toml` and `pairs-2/`.

    Args:
        folder: Where they go.
        comment: The suite's first line.
        shared: The keys that all of its audits have.
        tables: Each audit's name and pairs, by the stem of its file.

    Returns:
        The suite's file name, and each audit's keys.
    """
    audits = []
    with folder.staging() as staged:
        pairs = staged / "pairs"
        pairs.mkdir()
        for stem, (name, examples) in tables.items():
            contents, keys = pairs_files(stem, examples)
            write_into(pairs, contents)
            audits.append({"name": name} | keys)
        files = [f"/{path.relative_to(pairs).as_posix()}" for path in pairs.rglob("*") if path.is_file()]
        home = free_name(folder, "pairs", files)
        pairs.rename(staged / home)
    for audit in audits:
        audit["data"] = f"{home}/{Path(audit['data']).name}"
    suite = f"{free_name(folder, 'suite', ['.toml'])}.toml"
    folder.write({suite: suite_text(comment, shared, audits)})
    return suite, audits
