"""Derive the flows of a run from its SQL, job statistics and declared dependencies."""
