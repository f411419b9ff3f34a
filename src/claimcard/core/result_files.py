"""The names of each result's files, and how to recognise those files in a folder that has no manifest.

Earlier releases wrote no manifest, and a copy of a folder may leave out the hidden file.
"""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors

from claimcard.core.files import content_of, is_file
from claimcard.core.folders import Kind

CARD, PAGE, MARKDOWN = "card.json", "report.html", "report.md"
SUBSPACE, DATE, ROWS = "card.subspace.safetensors", "card.date.json", "card.rows.json.gz"
TABLES = {name: f"card.{name}.csv" for name in ("values", "pairs", "groups", "sites", "tests", "proxies")}
INDEX = "index.html"
SECONDS_OF_ONE_SAVE = 2

_PAGE_START = b'<!doctype html>\n<html lang="en">\n<head>'
_PAGE_END = re.compile(rb"</main>\s*</body>\s*</html>\s*\Z")
_MARKDOWN_START = re.compile(rb"(\*\*Out of date: [^\n]*\n\n)?## Audit of ")
_LINKED_FOLDER = re.compile(rb'<a href="(\d+-[a-z0-9-]*)/report\.html">')


def json_object(content: bytes) -> dict[str, Any]:
    """Empty if the content is anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(stored := json.loads(content), dict):
            return stored
    return {}


def has_keys(path: Path, *keys: str) -> bool:
    """Whether this is a JSON file with a format number and these keys."""
    return json_object(content_of(path)).keys() >= {"format", *keys}


def is_our_page(path: Path) -> bool:
    page = content_of(path)
    return page.startswith(_PAGE_START) and b'<main class="claimcard">' in page and bool(_PAGE_END.search(page[-99:]))


def is_not_newer(path: Path, than: Path) -> bool:
    """A file that was written before the last file of its result, and is newer now, has been changed."""
    return is_file(path) and is_file(than) and path.stat().st_mtime_ns <= than.stat().st_mtime_ns


def _was_saved_with(path: Path, *others: Path) -> bool:
    """False for a file that is clearly newer than the others, and so was edited after they were saved."""
    times = [other.stat().st_mtime for other in others if is_file(other)]
    return not times or path.stat().st_mtime <= max(times) + SECONDS_OF_ONE_SAVE


def tensor_file_kind(path: Path) -> str | None:
    """What a safetensors file of claimcard's holds, such as `subspace`. None for any other file."""
    if is_file(path):
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, framework="np") as file:
            return (file.metadata() or {}).get("claimcard")
    return None


def card_files(folder: Path) -> Iterator[str]:
    """A card's files, except its tables."""
    if has_keys(folder / CARD, "verdict", "boundary"):
        yield CARD
    page, markdown = folder / PAGE, folder / MARKDOWN
    is_marked = b"<title>Out of date: " in content_of(page, 999)  # An earlier release did that as a run began.
    if is_our_page(page) and (is_marked or _was_saved_with(page, folder / CARD, markdown)):
        yield PAGE
    if _MARKDOWN_START.match(content_of(markdown, 999)) and _was_saved_with(markdown, page):
        yield MARKDOWN
    if tensor_file_kind(folder / SUBSPACE) == "subspace":
        yield SUBSPACE
    if has_keys(folder / DATE, "date", "card"):
        yield DATE
    with suppress(OSError, EOFError, zlib.error):
        if json_object(gzip.decompress(content_of(folder / ROWS))).keys() >= {"format", "card", "rows"}:
            yield ROWS


def suite_files(folder: Path) -> Iterator[str]:
    """A suite's index, and the folders that it links to. After a failed run, an earlier release kept it aside."""
    for name in (INDEX, "index-earlier.html"):
        page = content_of(folder / name)
        linked = _LINKED_FOLDER.findall(page)
        if linked and is_our_page(folder / name):
            yield from (name, *(f"{each.decode()}/" for each in linked))
        elif page.startswith(_PAGE_START) and b'<a href="index-earlier.html">results of the earlier suite' in page:
            yield name


def report_files(folder: Path, kind: str) -> Iterator[str]:
    """`KIND.json` and `KIND.html`."""
    stored = json_object(content_of(folder / f"{kind}.json"))
    if "format" in stored and stored.get("kind") == kind:
        yield f"{kind}.json"
    if is_our_page(page := folder / f"{kind}.html") and _was_saved_with(page, folder / f"{kind}.json"):
        yield f"{kind}.html"


def report_kind(kind: str) -> Kind:
    """A result that is one JSON file and one page."""
    return Kind(kind, (f"{kind}.json", f"{kind}.html"), lambda folder: report_files(folder, kind))


_DATA_LINE = re.compile(rb'^data = "(pairs(?:-\d+)?/[a-z0-9-]+\.[a-z]+)"\r?$', re.MULTILINE)


def written_suite(folder: Path, comment: str, report: str) -> Iterator[str]:
    """In a folder without a manifest: the unchanged suite that was saved just before this report, and its pairs."""
    for suite in sorted(folder.glob("suite*.toml")):
        text = content_of(suite)
        is_named_by_us = re.fullmatch(r"suite(-\d+)?", suite.stem)
        if is_named_by_us and text.startswith(f"# {comment}".encode()) and is_not_newer(suite, folder / report):
            yield suite.name
            tables = [folder / name.decode() for name in _DATA_LINE.findall(text)]
            files = [*tables, *(image for table in tables for image in table.parent.glob(f"{table.stem}-images/*.png"))]
            if all(is_not_newer(path, folder / report) for path in files):
                yield from (path.relative_to(folder).as_posix() for path in files)
