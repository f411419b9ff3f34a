"""Recognising claimcard's files by their content, in a folder that has no manifest.

Earlier releases wrote no manifest, and a copy of a folder may omit that hidden file.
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

CARD, PAGE, MARKDOWN = "card.json", "report.html", "report.md"
SUBSPACE, DATE, ROWS = "card.subspace.safetensors", "card.date.json", "card.rows.json.gz"
TABLES = {name: f"card.{name}.csv" for name in ("values", "selection", "pairs", "groups", "sites", "tests", "proxies")}
INDEX = "index.html"
MAX_SAVE_SECONDS = 2
_PAGE_START = b'<!doctype html>\n<html lang="en">\n<head>'
_PAGE_END = re.compile(rb"</main>\s*</body>\s*</html>\s*\Z")
_MARKDOWN_START = re.compile(rb"(\*\*Out of date: [^\n]*\n\n)?## Audit of ")
_LINKED_FOLDER = re.compile(rb'<a href="(\d+-[a-z0-9-]*)/(?:report|monitor)\.html">')
_DATA_LINE = re.compile(rb'^data = "(pairs(?:-\d+)?/[a-z0-9-]+\.[a-z]+)"\r?$', re.MULTILINE)


def json_object(content: bytes) -> dict[str, Any]:
    """Parse a JSON object. Return an empty dict for any other content."""
    with suppress(ValueError, RecursionError):
        if isinstance(stored := json.loads(content), dict):
            return stored
    return {}


def has_keys(path: Path, *keys: str) -> bool:
    """Whether this is a JSON file with a format number and these keys."""
    return json_object(content_of(path)).keys() >= {"format", *keys}


def is_claimcard_page(path: Path) -> bool:
    page = content_of(path)
    return page.startswith(_PAGE_START) and b'<main class="claimcard">' in page and bool(_PAGE_END.search(page[-99:]))


def is_not_newer(path: Path, than: Path) -> bool:
    """Whether `path` is no newer than `than`, the last file that its result wrote. A newer file has been edited."""
    return is_file(path) and is_file(than) and path.stat().st_mtime_ns <= than.stat().st_mtime_ns


def _was_saved_with(path: Path, *others: Path) -> bool:
    """Return False if the file is clearly newer than the others, and so was edited after they were saved."""
    times = [other.stat().st_mtime for other in others if is_file(other)]
    return not times or path.stat().st_mtime <= max(times) + MAX_SAVE_SECONDS


def tensor_file_kind(path: Path) -> str | None:
    """Return the kind of a safetensors file that claimcard wrote, such as `subspace`, or None for any other file."""
    if is_file(path):
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, framework="np") as file:
            return (file.metadata() or {}).get("claimcard")
    return None


def card_files(folder: Path) -> Iterator[str]:
    """Yield the names of a card's files, except its tables."""
    if has_keys(folder / CARD, "verdict", "boundary"):
        yield CARD
    page, markdown = folder / PAGE, folder / MARKDOWN
    is_marked = b"<title>Out of date: " in content_of(page, 999)  # Earlier releases added this when a run began.
    if is_claimcard_page(page) and (is_marked or _was_saved_with(page, folder / CARD, markdown)):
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
    """Yield a suite's index and the folders that it links to. Earlier releases renamed the index after a failure."""
    for name in (INDEX, "index-earlier.html"):
        page = content_of(folder / name)
        linked = _LINKED_FOLDER.findall(page)
        if linked and is_claimcard_page(folder / name):
            yield from (name, *(f"{link.decode()}/" for link in linked))
        elif page.startswith(_PAGE_START) and b'<a href="index-earlier.html">results of the earlier suite' in page:
            yield name


def report_files(folder: Path, kind: str) -> Iterator[str]:
    """Yield `KIND.json` and `KIND.html`, if claimcard wrote them."""
    stored = json_object(content_of(folder / f"{kind}.json"))
    if "format" in stored and stored.get("kind") == kind:
        yield f"{kind}.json"
    if is_claimcard_page(page := folder / f"{kind}.html") and _was_saved_with(page, folder / f"{kind}.json"):
        yield f"{kind}.html"


def written_suite(folder: Path, comment: str, report: str) -> Iterator[str]:
    """Yield the unedited suite file that was saved just before this report, and the files of its pairs."""
    for suite in sorted(folder.glob("suite*.toml")):
        text = content_of(suite)
        has_generated_name = re.fullmatch(r"suite(-\d+)?", suite.stem)
        if has_generated_name and text.startswith(f"# {comment}".encode()) and is_not_newer(suite, folder / report):
            yield suite.name
            tables = [folder / name.decode() for name in _DATA_LINE.findall(text)]
            files = [*tables, *(image for table in tables for image in table.parent.glob(f"{table.stem}-images/*.png"))]
            if all(is_not_newer(path, folder / report) for path in files):
                yield from (path.relative_to(folder).as_posix() for path in files)
