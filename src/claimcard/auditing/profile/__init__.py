"""The tests of a candidate subspace. Each is one file with a function `run(trial) -> Finding`."""
