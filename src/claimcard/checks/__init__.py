"""The checks of a candidate. Each file has one, `check(runner, experiment) -> Finding`; `catalogue.py` lists them."""
