"""Interpret a script's statements in order, and collect the flows that they write."""
