"""Staging the pairs of a screen or a repair, with a suite that audits them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from claimcard.card.suite_files import free_name
from claimcard.core.folders import OutputFolder
from claimcard.data.examples import Examples
from claimcard.data.writing import write_into
from claimcard.gate.writing import pairs_files, suite_text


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
