"""Parse the record formats in which BigQuery jobs and schemas are stored."""
