"""Descriptive geometry of activations: similarity, dimension, manifolds and projections."""
