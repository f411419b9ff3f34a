"""Activation patching of each position or attention head, drawn as a map."""
