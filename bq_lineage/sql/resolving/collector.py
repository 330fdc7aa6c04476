"""Flatten rows and values to the column lineage of a flow."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from bq_lineage.model import ColumnLineage, ColumnSource, Dataset, PassThrough
from bq_lineage.sql.resolving.schemas import assign_default_names
from bq_lineage.sql.resolving.values import NO_SOURCES, UNRESOLVED_DATASET, SourceSet, SqlRow, SqlValue

# A source that is repeated for every column makes an event quadratic in the size of its SQL. In a flow with more
# column edges than the limit for its type, a source of more than `_MAX_COLUMNS_PER_SOURCE` columns is listed once.
_MAX_EDGE_COUNTS = {"INDIRECT": 2_000, "DIRECT": 20_000}
_MAX_COLUMNS_PER_SOURCE = 16


class ColumnCollector:
    """Flattens values to the leaf columns of a flow."""

    def __init__(self) -> None:
        self.pass_throughs: set[PassThrough] = set()
        self.unexpanded_sources: set[ColumnSource] = set()
        """The tables and structs whose unknown columns are omitted from the result and from `pass_throughs`."""
        self.unresolved_columns: dict[str, None] = {}
        self.has_computed_unknown_columns = False
        """Some columns of unknown name have DIRECT sources that are not passed through by name."""
        self.shared_sources: set[ColumnSource] = set()
        """The sources that are listed once for the whole output, and not for each column that they affect."""
        self._spellings: dict[tuple[Dataset, str], str] = {}
        self._columns: dict[str, tuple[str, set[ColumnSource]]] = {}

    def add_row(self, row: SqlRow) -> None:
        self._add_unknown_columns(row, "")
        for name, value in assign_default_names(row):
            self.add_column(name, value)

    def add_column(self, path: str, value: SqlValue, parent_sources: SourceSet = NO_SOURCES) -> None:
        """Add `value` as the column `path`. A struct adds one column per leaf field."""
        sources = value.sources | value.untyped_sources | parent_sources
        if value.row is not None:
            self._add_unknown_columns(value.row, path)
            for name, field_value in assign_default_names(value.row, is_struct=True):
                self.add_column(f"{path}.{name}", field_value, sources)
            if value.row.entries and not value.row.unknown_columns:
                return
            sources = sources.union(
                source
                for entry in value.row.unknown_columns
                if not entry.excluded_names
                for source in entry.value.untyped_sources
                if source.field
            )
        self._columns.setdefault(path.lower(), (path, set()))[1].update(sources)

    def _add_unknown_columns(self, row: SqlRow, output_path: str) -> None:
        """Record the unknown columns of `row`, which is the output's row or its struct column `output_path`."""
        for entry in row.unknown_columns:
            excluded_names = tuple(sorted({*entry.excluded_names, *row.values_by_name, *filter(None, [entry.alias])}))
            self.pass_throughs.update(
                PassThrough(source, output_path, excluded_names, is_ambiguous=len(row.unknown_columns) > 1)
                for source in entry.value.untyped_sources
            )
            other_sources = entry.value.sources
            if entry.alias or any(source.type == "DIRECT" or not source.field for source in other_sources):
                self.unresolved_columns[output_path or "*"] = None
            self.has_computed_unknown_columns |= any(
                source.type == "DIRECT" and source.field for source in other_sources
            )
            self.shared_sources.update(source for source in other_sources if source.type == "INDIRECT")

    def build_columns(self) -> tuple[ColumnLineage, ...]:
        """Return the columns, and complete `shared_sources` and `unresolved_columns`."""
        self._extract_shared_sources()
        columns = []
        for name, sources in self._columns.values():
            normalized_sources = self.normalize_sources(sources)
            if len(normalized_sources) < len(sources) and not all(source.field for source in sources):
                self.unresolved_columns[name] = None
            columns.append(ColumnLineage(name, normalized_sources))
        return tuple(columns)

    def _extract_shared_sources(self) -> None:
        """Move the sources that many columns repeat to `shared_sources`, if the flow exceeds `_MAX_EDGE_COUNTS`."""
        source_sets = [sources for _, sources in self._columns.values()]
        if sum(map(len, source_sets)) <= min(_MAX_EDGE_COUNTS.values()):
            return
        column_counts = Counter(chain.from_iterable(source_sets))
        for source_type, max_edge_count in _MAX_EDGE_COUNTS.items():
            repeated_sources = {
                source
                for source, column_count in column_counts.items()
                if source.type == source_type and source.field and column_count > _MAX_COLUMNS_PER_SOURCE
            }
            if sum(column_counts[source] for source in repeated_sources) > max_edge_count:
                self.shared_sources |= repeated_sources
                for name, sources in self._columns.values():
                    if source_type == "DIRECT" and not sources.isdisjoint(repeated_sources):
                        self.unresolved_columns[name] = None
                    sources -= sources & repeated_sources

    def normalize_sources(self, sources: Iterable[ColumnSource]) -> tuple[ColumnSource, ...]:
        """Sort `sources` and use one spelling per column, since a query may write an unknown column in any case."""
        normalized = []
        has_respelled_source = False
        for source in sorted(sources):
            field = source.field
            if not field:
                if source.dataset != UNRESOLVED_DATASET:
                    self.unexpanded_sources.add(source)
            elif (spelling := self._spellings.setdefault((source.dataset, field.lower()), field)) == field:
                normalized.append(source)
            else:
                normalized.append(source._replace(field=spelling))
                has_respelled_source = True
        return tuple(sorted(set(normalized)) if has_respelled_source else normalized)
