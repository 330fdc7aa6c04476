"""Build a lineage graph from events and traverse it."""
