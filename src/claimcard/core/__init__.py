"""Errors, stored files, progress and other helpers that every layer shares."""
