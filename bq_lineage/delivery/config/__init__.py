"""Resolve `--to` targets and the OpenLineage config into destinations."""
