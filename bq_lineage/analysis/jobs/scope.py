"""The state outside a job's record that its lineage depends on."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Dataset
from bq_lineage.sql.context import TableContents
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher

_SESSION_PREFIX_PATTERN = re.compile(r"_[0-9a-f]{8}(?:_[0-9a-f]{4}){3}_[0-9a-f]{12}_")
_ANONYMOUS_TABLE_PATTERN = re.compile(r"anon[0-9a-fv_]{16,}")


class JobScope(NamedTuple):
    """The temporary tables, variables and routines that are visible to one job."""

    matcher: TemporaryTableMatcher
    temporary_tables: Mapping[Dataset, TableContents]
    """The tables that earlier jobs wrote. A table whose writer is not available has itself as its input."""
    max_routine_time: float
    """A routine that was modified after this Unix time is treated as unknown."""
    variables: frozenset[str] = frozenset()
    """The variables of the enclosing script."""
    staging_tables: frozenset[Dataset] = frozenset()
    """The persistent tables that the enclosing script creates and then drops or renames."""

    def is_staging(self, table: Dataset) -> bool:
        return table in self.staging_tables or self.matcher.is_staging(table)

    def is_temporary(self, table: Dataset) -> bool:
        return table in self.staging_tables or self.matcher.is_temporary(table)

    def get_tables_by_key(self, sql: str) -> dict[str, TableContents]:
        """Return `temporary_tables` with the keys by which `sql` can refer to them."""
        contents_by_key = {}
        for table, contents in self.temporary_tables.items():
            session_name = get_session_table_name(table)
            if session_name:
                contents_by_key[session_name] = contents
            # A session's dataset has a random name, which would prevent cache hits.
            if not session_name or names.split_table_name(table)[1] in sql:
                contents_by_key[table.name] = contents
        return contents_by_key


def get_session_table_name(table: Dataset) -> str | None:
    """Return the unqualified name that SQL uses for `table`, or None if it is not a script's or a session's table."""
    _, dataset_id, table_id = names.split_table_name(table)
    if not (names.is_temporary_table(table) and dataset_id.startswith("_")) or _ANONYMOUS_TABLE_PATTERN.match(table_id):
        return None
    return _SESSION_PREFIX_PATTERN.sub("", table_id)
