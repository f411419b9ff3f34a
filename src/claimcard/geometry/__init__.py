"""Functions of activation matrices."""
