"""Causal abstraction: interchange interventions against an account of the task, and alignment search."""
