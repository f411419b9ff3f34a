"""Proposing suspects on one part of the data, and confirming each by intervention on another."""
