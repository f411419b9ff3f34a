"""Views and comparisons of the layers of a model."""
