"""Monitors: linear probes that raise an alarm, with a guaranteed false-alarm rate."""
