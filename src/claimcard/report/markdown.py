"""A document as Markdown, in which users' text stays text."""

import re
from collections import Counter
from collections.abc import Iterator
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from claimcard.core.errors import printable, printable_lines
from claimcard.report.document import (
    Blocks,
    Bullets,
    Columns,
    Document,
    Example,
    Facts,
    Paragraph,
    Section,
    Table,
    with_short_names,
)

_ACTIVE = re.compile(r"[\\`*\[\]<>|$~&@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=.)])")


def markdown(document: Document) -> str:
    parts = [f"## {_escaped(document.title)}"]
    if page := document.first_page:
        parts += [f"**{_escaped(with_short_names(page.headline))}**", *_blocks(page.blocks()), "---"]
    return "\n\n".join([*parts, *_blocks(document.body())]) + "\n"


def _escaped(text: str) -> str:
    """One line, with everything that could start markup, a link or a mention made plain."""
    return _ACTIVE.sub(r"\\\g<0>", printable(text))


def _line(text: str) -> str:
    """The same at the start of a line, where text could also open a list or a block."""
    return _BLOCK_START.sub(r"\1\\\2", _escaped(text).lstrip())


def _blocks(blocks: Blocks) -> Iterator[str]:
    for block in blocks:
        match block:
            case Paragraph(text, "caption"):
                yield f"**{_escaped(text)}**"
            case Paragraph(text, "quote"):
                yield f"> {_line(text)}"
            case Paragraph(text, "verbatim"):
                yield from map(_line, text.splitlines())
            case str(text) | Paragraph(text):
                yield _line(text)
            case Bullets(items):
                yield "\n".join(f"- {_line(item)}" for item in items)
            case Facts(facts, "terms"):
                yield "*Terms. " + " ".join(_escaped(f"{name}: {meaning}.") for name, meaning in facts) + "*"
            case Facts(facts):
                yield "\n".join(f"- **{_escaped(name)}:** {_escaped(value)}" for name, value in facts)
            case Table(header, rows):
                yield from ([f"**{_escaped(block.caption)}**"] if block.caption else [])
                cells = [list(map(_escaped, row)) for row in (header, ["---"] * len(header), *rows)]
                yield "\n".join(f"| {' | '.join(row)} |" for row in cells)
            case Example():
                yield from _example(block)
            case Section(title, inner):
                yield from (f"### {_escaped(title)}", *_blocks(inner))
            case Columns(left, right):
                yield from _blocks([*left, *right])


def _example(example: Example) -> Iterator[str]:
    """Brackets mark the change. Asterisks would not, next to a space or to punctuation."""
    lines = []
    for version in example.versions:
        text = "".join(f"[{piece}]" if differs else piece for piece, differs in version.text)
        reply = version.reply and f"Reply: “{version.reply.strip()}”"
        lines.append(" ".join(filter(None, [text and f"“{text}”", version.caption and f"({version.caption})", reply])))
    return _blocks([example.title or None, Bullets(list(filter(None, lines))) if any(lines) else None])


# MERGED: A document's test cases as JUnit XML. The file holds no times, so equal runs write equal files.


def junit_xml(document: Document, suite_name: str, source: str) -> bytes:
    """CI servers tell cases apart by name and class name, so `source` goes in the class name.

    XML cannot hold most control characters even when they are escaped, so they are spelled out.
    """
    statuses = Counter(case.status for case in document.cases)
    counts = {"tests": str(len(document.cases)), "failures": str(statuses["failure"]), "errors": str(statuses["error"])}
    root = Element("testsuites", counts, name="claimcard")
    suite = SubElement(root, "testsuite", counts, name=printable(suite_name), skipped=str(statuses["skipped"]))
    for case in document.cases:
        element = SubElement(suite, "testcase", name=printable(case.name), classname=f"claimcard.{printable(source)}")
        details = printable_lines(case.details)
        if case.status == "passed":
            SubElement(element, "system-out").text = details
        else:
            SubElement(element, case.status, message=printable(case.message)).text = details
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"
