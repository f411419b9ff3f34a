"""The repair: remove a concept from a copy of a model, and certify the result."""
