"""Build OpenLineage events from runs. This package does no I/O."""
