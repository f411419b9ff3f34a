"""Making inputs ready for one model: tokens, images, positions and batches."""
