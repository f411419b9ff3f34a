"""Sparse autoencoders: loading, training, and ranking their features."""
