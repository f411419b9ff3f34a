"""Putting a table's rows in the form that one model takes."""
