"""The swap test, its confidence bounds, the verdict and the card."""
