"""Measuring how often the audit is wrong, on models whose truth is known."""
