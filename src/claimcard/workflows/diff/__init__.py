"""Comparing two cards, screens or suites."""
