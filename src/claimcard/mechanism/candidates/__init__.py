"""Candidate subspaces that may carry a concept: their sources, and the experiment that tests them."""
