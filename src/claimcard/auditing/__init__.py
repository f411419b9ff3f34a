"""The audit's procedure, and the steps that belong to it alone. Start at `procedure.py`."""
