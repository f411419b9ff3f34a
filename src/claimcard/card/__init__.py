"""The claim card and its parts, as plain data."""
