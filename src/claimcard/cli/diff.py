"""`claimcard diff`."""

from claimcard.cli import options


def diff(before: options.Card, after: options.Card) -> None:
    """Compare two saved audits, with confidence intervals on the changes."""
    import claimcard as cc

    print(cc.diff(cc.load(before), cc.load(after)))
