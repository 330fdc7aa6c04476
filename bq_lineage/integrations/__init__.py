"""Integrations with Airflow and datapipelab."""
