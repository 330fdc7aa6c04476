"""Read BigQuery jobs and schemas from exported files or from the API."""
