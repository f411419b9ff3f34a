"""The checks of a candidate subspace. Each is a function of `(runner, experiment)`, listed in `catalogue.py`."""
