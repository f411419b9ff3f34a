"""What is said of a candidate's profile on its own, and of the difference between two cards."""

from claimcard.card.findings import Profile
from claimcard.gate.comparing import Difference
from claimcard.report import gallery
from claimcard.report.sheet import Sheet
from claimcard.report.tables import Table, number, profile_line, profile_table


def profile(found: Profile) -> Sheet:
    tests = profile_table(found)
    notes = [f"{name.capitalize()}. {meaning}" for name, meaning in found.patterns.items()]
    skipped = [finding.test.replace("_", " ") for finding in found.findings if "needs" in finding.figures]
    if skipped:
        notes.append(f"Not run: {', '.join(skipped)}.")
    return Sheet(
        title=f"Tests of a candidate at {found.site}",
        lead=f"The candidate: {profile_line(found)}",
        limit="These tests describe one subspace. Whether the model uses the concept takes an audit.",
        tables=[("Tests", Table(tests.header, tests.rows, 3))],
        panels=lambda: gallery.profile_panels(found),
        notes=notes,
    )


def difference(found: Difference) -> Sheet:
    lead = "No verdict, action or rung changed."
    if found.findings:
        lead = "These findings changed. " + " ".join(
            f"{name}: {old} → {new}." for name, (old, new) in found.findings.items()
        )
    if found.warnings:
        lead += " Warning: the audits differ in other ways too, listed below, so a change may come from any of those."

    rows = []
    for change in found.changes:
        values = map(number, (change.before, change.after, change.after - change.before))
        interval = f"{number(change.low)} to {number(change.high)}"
        rows.append(
            [
                f"{change.figure} (paired)" if change.is_paired else change.figure,
                *values,
                interval,
                "yes" if change.is_clear else "no",
            ]
        )
    header = ["Figure", "Before", "After", "Change", "95% interval", "Beyond chance?"]
    return Sheet(
        title="What changed between two cards",
        lead=lead,
        limit="A paired interval compares each example with itself. Any other treats the audits as independent, and "
        "so is too wide where they share examples.",
        tables=[("Figures", Table(header, rows))],
        notes=found.warnings,
    )
