"""Removing a concept from a copy of a model, and certifying the result."""
