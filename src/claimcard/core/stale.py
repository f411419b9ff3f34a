"""Only for `card/frames.py`, until it imports these names from `core/result_files.py`."""

from claimcard.core.result_files import ROWS, TABLES

__all__ = ["ROWS", "TABLES"]
