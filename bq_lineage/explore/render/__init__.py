"""Render graphs, traces, diffs and findings as text, diagrams, JSON and HTML."""
