"""Benchmarks that compare bq_lineage with similar tools (its peers)."""
