"""Differential testing against the GoogleSQL analyzer: its lineage, a statement generator and the comparison."""
