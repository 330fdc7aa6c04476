"""Resolve a query's syntax tree to its output columns and their sources, in one pass."""
