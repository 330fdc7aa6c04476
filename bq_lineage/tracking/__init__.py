"""`track()`: report Python code and its BigQuery jobs while they run."""
