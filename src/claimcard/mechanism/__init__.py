"""Locating a concept's effect inside a network: sites, candidate subspaces and their checks."""
