"""Combine what several statements or actions prove about the columns of tables whose schemas are unknown."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from bq_lineage.flows import get_altered_names, iter_flow_sources, map_to_source
from bq_lineage.model import ColumnLineage, ColumnSource, Dataset, Flow, PassThrough, Schema, SchemaField
from bq_lineage.sql.published_schemas import has_published_path

DEFINING_CHANGES = ("CREATE", "OVERWRITE", "RENAME")
"""The lifecycle changes after which a table has none of its earlier columns."""

_MAX_PATHS_PER_TABLE = 50_000  # Bounds the paths that a cycle of struct expansions generates.

_SpellingsByTable = dict[Dataset, dict[str, str]]
"""The spelling of each column path, by table and lower-case path."""


class ColumnKey(NamedTuple):
    """A column or nested field of a table. `path` is dotted and lower-case."""

    dataset: Dataset
    path: str


class ColumnEvidence:
    """The columns that tables must have, directly or because a star copies them to or from another table.

    Args:
        writes: The flows of all statements or actions.
        proven_paths: For each script, the lower-case paths that it reads from tables of unknown schema.
        named_sources: The columns that have edges to other tables, for which `expand_stars` adds edges.
        redefined_tables: The tables that have different columns at different times.
    """

    def __init__(
        self,
        writes: Iterable[Flow],
        proven_paths: Iterable[Mapping[Dataset, Collection[str]]],
        named_sources: Iterable[ColumnSource],
        redefined_tables: Set[Dataset],
    ) -> None:
        self._writes_by_table: dict[Dataset | None, list[Flow]] = {}
        for flow in writes:
            self._writes_by_table.setdefault(flow.output, []).append(flow)
        self._proven_paths = proven_paths
        self._named_sources = named_sources
        self._redefined_tables = redefined_tables
        self._lookup_results: dict[ColumnKey, bool] = {}
        self._altered_names = {table: get_altered_names(flows) for table, flows in self._writes_by_table.items()}

    @cached_property
    def _proven_columns(self) -> _SpellingsByTable:
        columns = (
            (table, path)
            for paths_by_table in self._proven_paths
            for table, paths in paths_by_table.items()
            for path in paths
        )
        return self._propagate_upstream(columns, use_evidence=False)

    @cached_property
    def _named_columns(self) -> _SpellingsByTable:
        columns = (source[:2] for source in self._named_sources if source.dataset in self._writes_by_table)
        return self._propagate_upstream(columns, use_evidence=True)

    def _propagate_upstream(self, columns: Iterable[tuple[Dataset, str]], *, use_evidence: bool) -> _SpellingsByTable:
        """Return `columns` and the columns from which stars copy them, transitively."""
        spellings_by_table: _SpellingsByTable = {}
        pending = list(dict.fromkeys(columns))
        for table, path in pending:
            spellings = spellings_by_table.setdefault(table, {})
            if path.lower() not in spellings and len(spellings) < _MAX_PATHS_PER_TABLE:
                spellings[path.lower()] = path
                for flow in self._writes_by_table.get(table, ()):
                    if flow.pass_throughs:
                        pending += [source[:2] for source in self._find_star_sources(flow, path, use_evidence)]
        return spellings_by_table

    def _find_star_sources(self, flow: Flow, path: str, use_evidence: bool = True) -> Iterator[ColumnSource]:
        """Yield the columns that the stars of `flow` copy to `path`. An ambiguous star needs evidence of the column."""
        if path.partition(".")[0].lower() in self._altered_names.get(flow.output, ()):
            return
        for entry in flow.pass_throughs:
            if source_path := map_to_source(entry, path):
                is_certain = not entry.is_ambiguous and flow.output not in self._redefined_tables
                if is_certain or (use_evidence and self.has_column(_get_star_column(entry, source_path))):
                    yield entry.source._replace(field=source_path)

    def has_column(self, key: ColumnKey) -> bool:
        """Return whether the column `key` is proven to exist, or is a copy of a column that is."""
        if key.dataset not in self._writes_by_table:  # Fast path: a source table is not a copy.
            return key.path in self._proven_columns.get(key.dataset, ()) or has_published_path(*key)
        if key not in self._lookup_results:
            visited = {key}
            pending = [key]
            is_found = False
            while pending and not is_found and len(visited) < _MAX_PATHS_PER_TABLE:
                candidate = pending.pop()
                if candidate.dataset in self._redefined_tables or self._altered_names.get(candidate.dataset):
                    continue
                is_found = (
                    self._lookup_results.get(candidate)
                    or candidate.path in self._proven_columns.get(candidate.dataset, ())
                    or has_published_path(*candidate)
                )
                if candidate not in self._lookup_results:
                    originals = set(self._find_originals(candidate)) - visited
                    visited |= originals
                    pending += originals
            self._lookup_results[key] = is_found
        return self._lookup_results[key]

    def _find_originals(self, key: ColumnKey) -> Iterator[ColumnKey]:
        """Yield the columns that would be copied to `key`: by a star, or as a field of a struct that is copied."""
        for flow in self._writes_by_table.get(key.dataset, ()):
            for entry in flow.pass_throughs:
                if source_path := map_to_source(entry, key.path):
                    yield ColumnKey(entry.source.dataset, source_path.lower())
            if "." in key.path and flow.lifecycle_change in DEFINING_CHANGES:
                root, _, field_path = key.path.partition(".")
                for name, sources in flow.columns:
                    if len(sources) == 1 and sources[0].subtype == "IDENTITY" and name.lower() == root:
                        yield ColumnKey(sources[0].dataset, f"{sources[0].field.lower()}.{field_path}")

    def expand_stars(self, flow: Flow) -> Flow:
        """Return `flow` with an edge for each named column that it fills through a star."""
        if not flow.pass_throughs or flow.output is None:
            return flow
        columns = {column.name.lower(): column for column in flow.columns}
        added_paths = []
        for key, path in sorted(self._named_columns.get(flow.output, {}).items()):
            if star_sources := set(self._find_star_sources(flow, path)):
                name, sources = columns.get(key) or (path, ())
                listed_sources = {(source.dataset, source.field.lower(), source.subtype) for source in sources}
                new_sources = [
                    source
                    for source in star_sources
                    if (source.dataset, source.field.lower(), source.subtype) not in listed_sources
                ]
                columns[key] = ColumnLineage(name, tuple(sorted([*sources, *new_sources])))
                added_paths.append(name)
        if not added_paths:
            return flow
        # A column is unresolved if the row or struct that contains it is.
        prefixes = tuple("" if name == "*" else f"{name.lower()}." for name in flow.unresolved_columns)
        unresolved_paths = (path for path in added_paths if path.lower().startswith(prefixes))
        unresolved_columns = tuple(dict.fromkeys((*flow.unresolved_columns, *unresolved_paths)))
        schema = _add_schema_fields(flow.schema, added_paths)
        return replace(flow, columns=tuple(columns.values()), schema=schema, unresolved_columns=unresolved_columns)


def expand_script_stars(
    flows: Sequence[Flow], reads: Iterable[Flow], proven_paths: Mapping[Dataset, Set[str]]
) -> tuple[Flow, ...]:
    """Return a script's `flows` with edges for the columns that its later statements read through stars."""
    if not any(flow.pass_throughs and flow.output in proven_paths for flow in flows):
        return tuple(flows)
    # A source that is not proven was read before the script created its table.
    named_sources = (
        source
        for flow in (*flows, *reads)
        for source in iter_flow_sources(flow)
        if source.field.lower() in proven_paths.get(source.dataset, ())
    )
    evidence = ColumnEvidence(flows, [proven_paths], named_sources, frozenset())
    return tuple(map(evidence.expand_stars, flows))


def _get_star_column(entry: PassThrough, source_path: str) -> ColumnKey:
    """Return the column or field, directly inside the source of `entry`, that contains `source_path`."""
    prefixes = list(accumulate(source_path.lower().split("."), "{}.{}".format))
    depth = entry.source.field.count(".") + 1 if entry.source.field else 0
    return ColumnKey(entry.source.dataset, prefixes[depth])


def _add_schema_fields(schema: Schema | None, paths: list[str]) -> Schema:
    """Return `schema` with the top-level columns of `paths`, whose types are unknown."""
    fields = {field.name.lower(): field for field in (schema.fields if schema else ())}
    for path in paths:
        name = path.partition(".")[0]
        fields.setdefault(name.lower(), SchemaField(name))
    return Schema(tuple(fields.values()), is_complete=bool(schema and schema.is_complete))
