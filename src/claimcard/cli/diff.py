"""`claimcard diff`."""

from claimcard.cli import options


def diff(before: options.Card, after: options.Card) -> None:
    """What changed between two cards, with intervals."""
    import claimcard as cc

    found = cc.diff(cc.load(before), cc.load(after))

    from claimcard.report import terminal
    from claimcard.report.tables import Table, number

    console = terminal.console()
    if found.warnings:
        console.print(terminal.plain("Warning: the boundaries differ, so a change may come from any of these.", "bold"))
        console.print(*(terminal.plain(f"  {warning}") for warning in found.warnings), "", sep="\n")
    for name, (old, new) in found.findings.items():
        console.print(terminal.plain(f"{name}: {old} → {new}"))
    console.print("" if found.findings else "No verdict, action or rung changed.\n")
    rows = [
        [
            c.figure,
            *map(number, (c.before, c.after, c.after - c.before)),
            f"{number(c.low)} to {number(c.high)}",
            "yes" if c.is_clear else "no",
        ]
        for c in found.changes
    ]
    console.print(terminal.grid(Table(["Figure", "Before", "After", "Change", "95% interval", "Beyond chance?"], rows)))
    console.print("\nIntervals treat the audits as independent, and so are too wide where they share examples.")
