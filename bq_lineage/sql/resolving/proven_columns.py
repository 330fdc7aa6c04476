"""Track the columns that tables of unknown schema must have, because a script reads them from those tables."""

from collections.abc import Callable

from bq_lineage.model import Dataset, Flow
from bq_lineage.sql.column_evidence import DEFINING_CHANGES, ColumnKey
from bq_lineage.sql.published_schemas import has_published_path
from bq_lineage.sql.resolving.values import SourceSet


class ProvenColumns:
    """A set of `(sources, lower-case name)` pairs. The sources are the tables or structs that have the column.

    `has_column` supplies the evidence from outside the script, or from an earlier pass over it.
    """

    def __init__(self, has_column: Callable[[ColumnKey], bool]) -> None:
        self._has_external_column = has_column
        self._pending: set[tuple[SourceSet, str]] = set()
        self.add = self._pending.add  # The resolver calls this for every name, so entries are indexed only on demand.
        self._paths_by_table: dict[Dataset, set[str]] = {}
        self.failed_lookups: set[ColumnKey] = set()
        self.redefined_tables: set[Dataset] = set()
        """The tables that the script creates twice, or creates after a star has copied their earlier columns."""
        self.unstable_tables: set[Dataset] = set()
        """The tables whose final columns are no evidence for an earlier statement."""
        self._queried_tables: set[Dataset] = set()
        self._defined_or_copied_tables: set[Dataset] = set()

    def __contains__(self, column: tuple[SourceSet, str]) -> bool:
        if column in self._pending:
            return True
        sources, name = column
        paths_by_table = self.get_paths_by_table() if self._pending else self._paths_by_table
        is_proven = bool(sources)
        for source in sources:  # The loop does not stop early, because every failed lookup must be recorded.
            path = _join_path(source.field, name)
            if path not in paths_by_table.get(source.dataset, ()):
                key = ColumnKey(source.dataset, path)
                if key in self.failed_lookups or not self._find_other_evidence(key):
                    is_proven = False
        return is_proven

    def _find_other_evidence(self, key: ColumnKey) -> bool:
        """Return whether a published schema or `has_column` has the column `key`. Record the lookup if not."""
        if has_published_path(*key):
            return True
        self._queried_tables.add(key.dataset)
        if key.dataset in self.unstable_tables:
            return False
        if self._has_external_column(key):
            return True
        self.failed_lookups.add(key)
        return False

    def get_paths_by_table(self) -> dict[Dataset, set[str]]:
        """Return the lower-case paths that the current version of each table is proven to have."""
        for sources, name in self._pending:
            for source in sources:
                self._paths_by_table.setdefault(source.dataset, set()).add(_join_path(source.field, name))
        self._pending.clear()
        return self._paths_by_table

    def record_write(self, flow: Flow) -> None:
        """Discard the evidence for the output of `flow` if `flow` may have changed its columns."""
        table = flow.output
        assert table is not None
        is_definition = flow.lifecycle_change in DEFINING_CHANGES
        if is_definition:
            if table in self._defined_or_copied_tables:
                self.redefined_tables.add(table)
            self._defined_or_copied_tables.add(table)
        self._defined_or_copied_tables.update(entry.source.dataset for entry in flow.pass_throughs)
        if is_definition or flow.lifecycle_change == "ALTER":
            self.get_paths_by_table().pop(table, None)
            if not is_definition or table in self.redefined_tables or table in self._queried_tables:
                self.unstable_tables.add(table)


def _join_path(struct_path: str, name: str) -> str:
    return f"{struct_path.lower()}.{name}" if struct_path else name
