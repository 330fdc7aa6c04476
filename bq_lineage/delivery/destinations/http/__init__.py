"""Delivery to any OpenLineage backend that accepts events over HTTP."""
