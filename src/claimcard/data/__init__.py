"""Examples, and the files they come from."""
