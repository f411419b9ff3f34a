"""The tests of a candidate subspace.

Each is one file with a function `run(trial) -> Finding`, an `ORDER` that places it on the card, and the least
`DECISION` that calls for it (None: every audit runs it). To add a test, add a file.
"""
