"""Causal abstraction: interchange interventions against a high-level causal model."""
