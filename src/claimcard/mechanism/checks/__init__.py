"""The checks of a candidate subspace. Each file defines one `check(runner, experiment)`."""
