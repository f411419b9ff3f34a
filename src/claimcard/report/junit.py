"""A run's outcomes as JUnit XML, which CI servers show as test results. It holds no time, so equal runs are equal."""

from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from claimcard.core.text import printable, printable_lines
from claimcard.gate.outcomes import Outcome

ELEMENTS = {"failed": "failure", "error": "error", "no gate": "skipped"}


def junit_xml(suite_name: str, source: str, outcomes: Sequence[Outcome]) -> bytes:
    """One test case for each audit. CI servers tell cases apart by name and class name, so `source` goes in the second.

    XML cannot hold most control characters even escaped, so they are spelled out.
    """
    statuses = Counter(outcome.status for outcome in outcomes)
    counts = {"tests": str(len(outcomes)), "failures": str(statuses["failed"]), "errors": str(statuses["error"])}
    root = Element("testsuites", counts, name="claimcard")
    suite = SubElement(root, "testsuite", counts, name=printable(suite_name), skipped=str(statuses["no gate"]))
    for outcome in outcomes:
        case = SubElement(suite, "testcase", name=printable(outcome.name), classname=f"claimcard.{printable(source)}")
        details = printable_lines(_details(outcome))
        if outcome.status == "passed":
            SubElement(case, "system-out").text = details
        else:
            last_line = outcome.reason.rpartition("\n")[2]  # That of a crash says whose error it is.
            SubElement(case, ELEMENTS[outcome.status], message=printable(last_line)).text = details
    indent(root)
    return tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _details(outcome: Outcome) -> str:
    lines = [outcome.reason]
    if card := outcome.card:
        lines += [f"Verdict: {card.verdict.value}", card.summary, card.next_step, f"Report: {outcome.report}"]
    return "\n".join(filter(None, lines))
