"""Look up schemas and routines during analysis, and record each lookup so that results can be cached."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from bq_lineage.model import Dataset, RoutineDefinition, Schema
from bq_lineage.sql.column_evidence import ColumnKey
from bq_lineage.sql.context import ScriptContext, ScriptLineage, StoredRoutine

CatalogKey = Dataset | str
CatalogEntry = Schema | StoredRoutine | bool | None
CatalogEntries = dict[CatalogKey | ColumnKey, CatalogEntry]
"""Schemas by table, routines by name, and True for each column that a table of unknown schema is proven to have."""


class Catalog:
    """A view of `entries` that records lookups and buffers updates.

    Analysis is a pure function of its SQL and of `lookups`, so a result stays valid while those entries are unchanged.
    """

    def __init__(
        self,
        entries: Mapping[Any, CatalogEntry],
        fetched_routines: Mapping[str, RoutineDefinition] | None = None,
    ) -> None:
        self._entries = entries
        self.fetched_routines = dict(fetched_routines or {})
        """The current definitions in BigQuery, which apply to the routines that `entries` lacks."""
        self.lookups: CatalogEntries = {}
        """Each key that was looked up in `entries`, with the value that was found."""
        self.updates: CatalogEntries = {}
        """The entries that the scripts passed to `apply_updates` created, changed or dropped."""

    def get_schema(self, table: Dataset) -> Schema | None:
        return cast("Schema | None", self._get_entry(table))

    def get_routine(self, name: str, max_time: float = math.inf) -> StoredRoutine | None:
        """Return the routine `name`. A fetched one is omitted if it was modified after the Unix time `max_time`."""
        routine = cast("StoredRoutine | None", self._get_entry(name))
        definition = None if routine or name in self.updates else self.fetched_routines.get(name)
        if definition and definition.modified_time <= max_time:
            return StoredRoutine(definition.sql, definition.project)
        return routine

    def has_column(self, key: ColumnKey) -> bool:
        return bool(self._get_entry(key))

    def _get_entry(self, key: CatalogKey | ColumnKey) -> CatalogEntry:
        if key in self.updates:
            return self.updates[key]
        entry = self.lookups[key] = self._entries.get(key)
        return entry

    def analyze_sql(self, sql: str, max_routine_time: float = math.inf, **context: Any) -> ScriptLineage:
        """Analyze `sql` against this catalog. `context` sets the other fields of `ScriptContext`."""
        # sqlglot is slow to import, and load and copy jobs do not need it.
        from bq_lineage.sql.script import analyze_script

        get_routine = partial(self.get_routine, max_time=max_routine_time)
        context.update(get_schema=self.get_schema, get_routine=get_routine, has_column=self.has_column)
        return analyze_script(sql, ScriptContext(**context))

    def apply_updates(self, script: ScriptLineage) -> None:
        """Make the schemas and routines that `script` changed visible to later lookups."""
        self.updates.update(script.schemas.items())
        self.updates.update(script.routines.items())


def is_cache_valid(lookups: CatalogEntries, entries: CatalogEntries) -> bool:
    """Return whether each of `lookups` would find the same value in `entries`."""
    return all(entries.get(key) == value for key, value in lookups.items())


def find_missing_keys(lookups: CatalogEntries) -> set[CatalogKey]:
    """Return the tables and routine names in `lookups` for which nothing was found."""
    return {key for key, value in lookups.items() if value is None and not isinstance(key, ColumnKey)}


def find_missing_tables(lookups: CatalogEntries) -> set[Dataset]:
    """Return the tables in `lookups` for which no schema was found."""
    return {key for key, value in lookups.items() if value is None and isinstance(key, Dataset)}
