"""Audits in a pipeline: suites, expected verdicts, and comparing cards."""
