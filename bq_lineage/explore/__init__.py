"""Build a lineage graph from events, then query, compare, check and render it."""

FINDING_KINDS = ("invalid", "race", "untagged", "undeclared", "writers", "unresolved")
"""The kinds of finding that `check` reports, in order."""
