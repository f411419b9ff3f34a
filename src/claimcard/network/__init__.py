"""Everything that needs PyTorch to run a model. This is the only layer that sets hooks."""
