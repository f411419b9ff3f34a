"""Preparing inputs for one network: tokens, images, positions and batches."""
