"""`claimcard diff`."""

from claimcard.cli import options


def diff(before: options.Card, after: options.Card) -> None:
    """What changed between two cards, with intervals."""
    import claimcard as cc

    print(cc.diff(cc.load(before), cc.load(after)))
