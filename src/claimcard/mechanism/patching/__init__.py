"""Activation, attribution and path patching of positions, attention heads and MLPs."""
