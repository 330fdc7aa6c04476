"""Recognize the temporary and staging tables that lineage passes through, and the jobs that use them."""
