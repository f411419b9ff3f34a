"""Audits in a CI pipeline: suites, expected verdicts, and the comparison of two cards."""
