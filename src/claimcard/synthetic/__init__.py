"""Models whose truth is known by construction."""
