"""Find the tables that a script creates and then drops or renames. Lineage passes through them."""

from collections.abc import Mapping, Sequence

from bq_lineage.model import Dataset, Flow


def find_staging_candidates(writes_by_table: Mapping[Dataset, Sequence[Flow]]) -> frozenset[Dataset]:
    """Return the tables that the script fills and also drops or renames. `writes_by_table` is in execution order.

    A table is excluded if a wildcard table may read it, because the wildcard cannot be replaced by its sources.
    """
    flows = [flow for writes in writes_by_table.values() for flow in writes]
    renamed_tables = {flow.renamed_from for flow in flows}
    candidates = [
        table
        for table, writes in writes_by_table.items()
        if (writes[-1].lifecycle_change == "DROP" or table in renamed_tables) and _is_filled_by_script(writes)
    ]
    if not candidates:
        return frozenset()
    prefixes = tuple({source.name[:-1] for flow in flows for source in flow.inputs if source.name.endswith("*")})
    return frozenset(table for table in candidates if not table.name.startswith(prefixes))


def _is_filled_by_script(writes: Sequence[Flow]) -> bool:
    """Return whether `writes` create their table and add rows, so that it contains no data from before the script."""
    first_write = next((flow for flow in writes if flow.lifecycle_change != "DROP"), None)
    return (
        first_write is not None
        and first_write.lifecycle_change in ("CREATE", "OVERWRITE", "RENAME")
        and first_write.kind != "model"
        and first_write.output not in first_write.inputs
        and any(flow.inputs or flow.columns for flow in writes)
    )
