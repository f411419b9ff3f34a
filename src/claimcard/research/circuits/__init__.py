"""Circuits: subgraphs of a transformer that reproduce its behaviour on a task."""
