"""Compute lineage from SQL text. This package does no I/O."""
