"""What an earlier audit left in a folder must not pass for the result of a later one."""

import re
from collections.abc import Collection
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from claimcard.core.errors import InputError
from claimcard.core.files import write_files

CARD, PAGE, MARKDOWN = "card.json", "report.html", "report.md"
SUBSPACE, DATE = "card.subspace.safetensors", "card.date.json"
ROWS = "card.rows.json.gz"
TABLES = {name: f"card.{name}.csv" for name in ("values", "pairs", "groups", "sites", "tests", "proxies")}
BESIDE_A_CARD = [SUBSPACE, DATE, ROWS, *TABLES.values()]
OF_A_CARD = [CARD, PAGE, *BESIDE_A_CARD]
INDEX, EARLIER_INDEX = "index.html", "index-earlier.html"
WARNING = b"Out of date: this is from an earlier run. A later run into this folder began, and has not replaced it."

_OUR_PAGE = b'<main class="claimcard">'
_OUR_MARKDOWN = b"## Audit of "
_MARKDOWN_WARNING = b"**" + WARNING + b"**\n\n"
_BANNER = b'<p style="margin: 0; padding: 1em; background: #b91c1c; color: white; font: bold 1.2em sans-serif">%s</p>'
_LINKED_FOLDER = re.compile(rb'<a href="(\d+-[a-z0-9-]*)/report\.html">')
_NO_RESULT = f"""<!doctype html>
<html lang="en">
<head><meta charset="utf-8"><title>No current result</title></head>
<body>
<h1>No current result</h1>
<p>The latest run into this folder did not finish a suite. It failed, is still running, or was a single audit.</p>
<p>The <a href="{EARLIER_INDEX}">results of the earlier suite</a> are kept, and are out of date.</p>
</body>
</html>
""".encode()


def has_markdown(folder: Path) -> bool:
    """Whether the folder has a `report.md` that was made from a card. Any other is the user's own."""
    return _content(folder / MARKDOWN).removeprefix(_MARKDOWN_WARNING).startswith(_OUR_MARKDOWN)


def mark_out_of_date(out: Path) -> None:
    """Put a warning on every earlier page. It is done before a run, since one that is killed can do nothing after."""
    for folder in (out, *suite_folders(out)):
        files = {}
        if (page := _with_warning(_content(folder / PAGE))) is not None:
            files[PAGE] = page
        if (markdown := _content(folder / MARKDOWN)).startswith(_OUR_MARKDOWN):
            files[MARKDOWN] = _MARKDOWN_WARNING + markdown
        if (index := _with_warning(_content(folder / INDEX))) is not None:
            files |= {EARLIER_INDEX: index, INDEX: _NO_RESULT}
        if files:
            # On a full disk the run goes on, as there may be room again by its end.
            with suppress(InputError):
                write_files(folder, files)


def suite_folders(out: Path) -> list[Path]:
    """The audits' folders that an earlier suite's page links to."""
    pages = _content(out / INDEX) + _content(out / EARLIER_INDEX)
    return [out / name.decode() for name in _LINKED_FOLDER.findall(pages)]


def remove_audit(folder: Path) -> None:
    """Remove a saved audit's own files, and its folder unless the user keeps something else there."""
    remove(folder, [*OF_A_CARD, MARKDOWN] if has_markdown(folder) else OF_A_CARD)
    with suppress(OSError):
        folder.rmdir()


def remove_leftovers(folder: Path, written: Collection[str]) -> None:
    """Remove what an earlier card kept beside it, and the card that was just written does not have."""
    remove(folder, [name for name in BESIDE_A_CARD if name not in written])


def remove_written_suite(path: Path, comment: str) -> None:
    """Remove a suite that still opens with our comment. Any other of that name is the user's own."""
    if _content(path).startswith(f"# {comment}".encode()):
        remove(path.parent, [path.name])


def free_name(folder: Path, name: str) -> str:
    """The name, or if a file has it, the same with a number."""
    numbered = (f"{Path(name).stem}-{number}{Path(name).suffix}" for number in count(2))
    return next(each for each in chain([name], numbered) if not (folder / each).exists())


def remove(folder: Path, names: list[str]) -> None:
    for name in names:
        try:
            (folder / name).unlink(missing_ok=True)
        except OSError as error:
            raise InputError(
                f"Cannot remove {str(folder / name)!r}, which is out of date: {error.strerror}. Remove it yourself."
            ) from error


def _with_warning(page: bytes) -> bytes | None:
    """None if the page is not ours, or has its warning."""
    if _OUR_PAGE not in page or _BANNER % WARNING in page:
        return None
    titled = page.replace(b"<title>", b"<title>Out of date: ", 1)
    return titled.replace(_OUR_PAGE, _BANNER % WARNING + _OUR_PAGE, 1)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
