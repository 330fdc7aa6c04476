"""Deliver events to their destinations at least once, with the same ids on every attempt."""
