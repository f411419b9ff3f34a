"""`claimcard diff`."""

from claimcard.cli import options


def diff(before: options.Card, after: options.Card) -> None:
    """Compare two saved audits. Each change has a confidence interval."""
    import claimcard as cc

    print(cc.diff(cc.load(before), cc.load(after)))
