"""The destination for Google's Data Lineage API."""
