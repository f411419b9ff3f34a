"""Faster ways to run edits. Each drives the model's own modules, and is checked against plain hooks before use."""
