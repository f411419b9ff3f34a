"""The audit. Start at `procedure.py`."""
