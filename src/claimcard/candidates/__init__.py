"""Subspaces that may carry a concept: where they come from, and patching them on held-out examples."""
