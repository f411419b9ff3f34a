"""Tracing a network's forward pass, and resolving a site to a hook point."""
