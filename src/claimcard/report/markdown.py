"""Rendering a document as Markdown, and its test cases as JUnit XML. User text is always escaped."""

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

_MARKUP = re.compile(r"[\\`*\[\]<>|$~&@#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_BLOCK_START = re.compile(r"^(\d*)([-+=.)])")


def markdown(document: Document) -> str:
    parts = [f"## {_escape(document.title)}"]
    if page := document.first_page:
        parts += [f"**{_escape(with_short_names(page.headline))}**", *_blocks(page.blocks()), "---"]
    return "\n\n".join([*parts, *_blocks(document.body())]) + "\n"


def _escape(text: str) -> str:
    """Return the text as one line, escaping everything that could start markup, a link or a mention."""
    return _MARKUP.sub(r"\\\g<0>", printable(text))


def _escape_line(text: str) -> str:
    """Like `_escape`, for text at the start of a line, where it could also open a list or a block."""
    return _BLOCK_START.sub(r"\1\\\2", _escape(text).lstrip())


def _blocks(blocks: Blocks) -> Iterator[str]:
    for block in blocks:
        match block:
            case Paragraph(text, "caption"):
                yield f"**{_escape(text)}**"
            case Paragraph(text, "quote"):
                yield f"> {_escape_line(text)}"
            case Paragraph(text, "verbatim"):
                yield from map(_escape_line, text.splitlines())
            case str(text) | Paragraph(text):
                yield _escape_line(text)
            case Bullets(items):
                yield "\n".join(f"- {_escape_line(item)}" for item in items)
            case Facts(facts, "terms"):
                yield "*Terms. " + " ".join(_escape(f"{name}: {meaning}.") for name, meaning in facts) + "*"
            case Facts(facts):
                yield "\n".join(f"- **{_escape(name)}:** {_escape(value)}" for name, value in facts)
            case Table(header, rows):
                yield from ([f"**{_escape(block.caption)}**"] if block.caption else [])
                cells = [list(map(_escape, row)) for row in (header, ["---"] * len(header), *rows)]
                yield "\n".join(f"| {' | '.join(row)} |" for row in cells)
            case Example():
                yield from _example(block)
            case Section(title, inner):
                yield from (f"### {_escape(title)}", *_blocks(inner))
            case Columns(left, right):
                yield from _blocks([*left, *right])


def _example(example: Example) -> Iterator[str]:
    """Render an example. Brackets mark the change, since asterisks do not work next to spaces or punctuation."""
    lines = []
    for version in example.versions:
        text = "".join(f"[{piece}]" if differs else piece for piece, differs in version.text)
        reply = version.reply and f"Reply: “{version.reply.strip()}”"
        lines.append(" ".join(filter(None, [text and f"“{text}”", version.caption and f"({version.caption})", reply])))
    return _blocks([example.title or None, Bullets(list(filter(None, lines))) if any(lines) else None])


def junit_xml(document: Document, suite_name: str, source: str) -> bytes:
    """Render the document's test cases as JUnit XML. It has no timestamps, so identical runs write identical files.

    CI servers identify a case by name and class name, so `source` goes in the class name. XML forbids most control
    characters even as entities, so they are written as backslash escapes.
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
