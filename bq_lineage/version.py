"""The package version."""

__version__ = "0.1.0"
PRODUCER = f"urn:bq-lineage:{__version__}"
"""The `producer` of events and the `_producer` of facets."""
