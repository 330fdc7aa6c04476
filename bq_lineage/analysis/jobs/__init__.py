"""Analyze BigQuery jobs from their SQL and statistics."""
