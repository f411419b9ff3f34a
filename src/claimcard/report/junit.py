"""A document's test cases as JUnit XML. The file holds no times, so equal runs write equal files."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from claimcard.core.text import printable, printable_lines
from claimcard.report.document import Document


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
