"""Values, rows and relations that track their source columns."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from bq_lineage.model import ColumnSource, Dataset
from bq_lineage.sql.limits import MAX_COLUMNS, SqlAnalysisError

SourceSet = frozenset[ColumnSource]
NO_SOURCES: SourceSet = frozenset()
SCALAR_TYPE = ""
"""The type of a value that is not a struct, when its exact type is unknown."""
NUMERIC_TYPES = ("INT64", "NUMERIC", "BIGNUMERIC", "FLOAT64")
TEMPORAL_TYPES = ("DATE", "DATETIME", "TIME", "TIMESTAMP")

_DIRECT_SUBTYPES = ("IDENTITY", "TRANSFORMATION", "AGGREGATION")  # In ascending precedence.
_MAX_FIELD_DEPTH = 15  # BigQuery's limit on nested structs.


class SqlValue(NamedTuple):
    """The sources and type of an expression's result."""

    sources: SourceSet = NO_SOURCES
    """The sources of the whole value, which also apply to each of its fields."""
    untyped_sources: SourceSet = NO_SOURCES
    """Sources of unknown type that may be structs: field `f` of this value comes from field `f` of each of them."""
    type: str | None = None
    repeated: bool = False
    row: SqlRow | None = None
    """The fields, if the value is a struct."""


UNKNOWN_VALUE = SqlValue()
UNRESOLVED_DATASET = Dataset("", "")
"""The dataset of a marker source, which propagates like any other and shows that a value's sources are incomplete."""
UNRESOLVED_VALUE = SqlValue(frozenset([ColumnSource(UNRESOLVED_DATASET, "")]))
NULL_VALUE = SqlValue(type="NULL")


class KnownColumn(NamedTuple):
    """A single column or struct field. `name` is None if it is anonymous."""

    name: str | None
    value: SqlValue


class UnknownColumns(NamedTuple):
    """Any number of columns whose names are unknown: the fields of `value` except `excluded_names`."""

    value: SqlValue
    excluded_names: frozenset[str] = frozenset()
    is_interleaved: bool = False
    """These columns are interleaved with the row's known columns, so no position in the row is certain."""
    alias: str | None = None
    """The name of the single column that this entry represents if `value` is not a struct."""
    name_pattern: re.Pattern[str] | None = None
    """A pattern that all these columns' names match. A name that matches it resolves to this entry."""
    template_sources: SourceSet = NO_SOURCES
    """For an empty table, the table or struct that has the same columns in the same order."""


RowEntry = KnownColumn | UnknownColumns


class SqlRow:
    """An immutable, ordered list of columns."""

    __slots__ = ("_hash", "entries", "field_count", "unknown_columns", "values_by_name")

    def __init__(self, entries: Iterable[RowEntry]) -> None:
        self.entries = tuple(entries)
        self.values_by_name: dict[str, SqlValue | None] = {}
        """Keyed by lower-case name. The value is None if several columns have the name."""
        self.unknown_columns: list[UnknownColumns] = []
        self.field_count: int = len(self.entries)
        """The number of entries, including nested struct fields."""
        self._hash: int | None = None
        values_by_name = self.values_by_name
        for entry in self.entries:
            if isinstance(entry, UnknownColumns):
                self.unknown_columns.append(entry)
                continue
            name, value = entry
            if name is not None:
                key = name.lower()
                values_by_name[key] = None if key in values_by_name else value
            if value.row is not None:
                self.field_count += value.row.field_count
        if self.field_count > MAX_COLUMNS:
            raise SqlAnalysisError(f"A row has more than {MAX_COLUMNS:,} columns and fields")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SqlRow) and self.entries == other.entries

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(self.entries)
        return self._hash

    @property
    def known_columns(self) -> list[KnownColumn]:
        return [entry for entry in self.entries if isinstance(entry, KnownColumn)]

    def find_candidates(self, key: str) -> list[UnknownColumns]:
        """Return the `UnknownColumns` entries that may contain a column with the lower-case name `key`."""
        candidates = self.unknown_columns
        if len(candidates) == 1 and candidates[0].name_pattern is None:
            return [] if key in candidates[0].excluded_names else candidates
        candidates = [entry for entry in candidates if key not in entry.excluded_names]
        matches = [entry for entry in candidates if entry.name_pattern and entry.name_pattern.fullmatch(key)]
        return matches or [entry for entry in candidates if not entry.name_pattern]

    def exclude_columns(self, names: Iterable[str]) -> list[RowEntry]:
        """Return the row's entries without the columns in `names`."""
        keys = {name.lower() for name in names}
        return [
            entry._replace(excluded_names=entry.excluded_names | keys) if isinstance(entry, UnknownColumns) else entry
            for entry in self.entries
            if isinstance(entry, UnknownColumns) or entry.name is None or entry.name.lower() not in keys
        ]

    def replace_columns(self, replacements: dict[str, KnownColumn]) -> SqlRow:
        """Return a copy of the row with `replacements`, which is keyed by the old column's lower-case name."""
        appended = [
            column
            for key, column in replacements.items()
            if key not in self.values_by_name and self.find_candidates(key)
        ]
        entries: list[RowEntry] = []
        for entry in self.entries:
            if isinstance(entry, KnownColumn):
                entries.append(replacements.get((entry.name or "").lower(), entry))
            elif appended:
                excluded_names = entry.excluded_names | set(replacements)
                entries.append(entry._replace(excluded_names=excluded_names, is_interleaved=True))
            else:
                entries.append(entry)
        return SqlRow([*entries, *appended])


UNKNOWN_ROW = SqlRow([UnknownColumns(UNRESOLVED_VALUE)])
"""A row with unknown columns and unknown sources."""


class Relation(NamedTuple):
    """The result of a query or the content of a table."""

    row: SqlRow
    row_sources: SourceSet = NO_SOURCES
    """The INDIRECT sources that determine which rows the relation has."""
    value: SqlValue | None = None
    """The value of each row, if the relation is a value table."""


_build_value: Callable[[tuple[SourceSet, SourceSet, str | None, bool, SqlRow | None]], SqlValue] = partial(
    tuple.__new__, SqlValue
)
"""Builds a `SqlValue` from a tuple of all its fields, faster than the named tuple's constructor."""


def make_struct(row: SqlRow) -> SqlValue:
    return _build_value((NO_SOURCES, NO_SOURCES, "STRUCT", False, row))


def make_array(element: SqlValue) -> SqlValue:
    return SqlValue(element.sources, element.untyped_sources, element.type, True, element.row)


def get_array_element(array: SqlValue) -> SqlValue:
    return SqlValue(array.sources, array.untyped_sources, array.type, False, array.row)


@lru_cache(maxsize=1 << 16)
def _propagate_source(source: ColumnSource, subtype: str, masking: bool) -> ColumnSource:
    if subtype not in _DIRECT_SUBTYPES:
        return ColumnSource(source.dataset, source.field, "INDIRECT", subtype)
    if source.type == "INDIRECT":
        return source
    combined_subtype = max(subtype, source.subtype, key=_DIRECT_SUBTYPES.index)
    return ColumnSource(source.dataset, source.field, "DIRECT", combined_subtype, masking or source.masking)


def propagate_sources(sources: SourceSet, subtype: str, masking: bool = False) -> SourceSet:
    """Return `sources` after a transformation of the given `subtype`.

    An INDIRECT `subtype` replaces the source's subtype. Of two DIRECT subtypes, the higher precedence is kept.
    """
    if len(sources) == 1:
        (source,) = sources
        result = _propagate_source(source, subtype, masking)
        return sources if result == source else frozenset((result,))
    return frozenset([_propagate_source(source, subtype, masking) for source in sources]) if sources else sources


def get_all_sources(value: SqlValue) -> SourceSet:
    """Return the sources of `value` and of all its nested fields."""
    if value.row is not None:
        return value.sources.union(*[get_all_sources(entry.value) for entry in value.row.entries])
    if value.sources and value.untyped_sources:
        return value.sources | value.untyped_sources
    return value.sources or value.untyped_sources


def make_indirect_sources(value: SqlValue, subtype: str) -> SourceSet:
    """Return all sources of `value` as INDIRECT sources of the given `subtype`."""
    return propagate_sources(get_all_sources(value), subtype)


def derive_value(
    operands: Iterable[SqlValue], type_name: str | None, subtype: str = "TRANSFORMATION", masking: bool = False
) -> SqlValue:
    """Return a value that is computed from `operands` and has none of their fields."""
    return _build_value((derive_sources(operands, subtype, masking), NO_SOURCES, type_name, False, None))


def derive_sources(operands: Iterable[SqlValue], subtype: str, masking: bool) -> SourceSet:
    """Return the sources of all `operands` after a transformation of the given `subtype`."""
    source_sets = list(filter(None, map(get_all_sources, operands)))
    sources = source_sets[0] if len(source_sets) == 1 else NO_SOURCES.union(*source_sets)
    return sources and propagate_sources(sources, subtype, masking)


def transform_value(value: SqlValue, subtype: str) -> SqlValue:
    """Return `value` after a transformation of the DIRECT `subtype` that preserves its type and fields."""
    row = value.row and SqlRow(
        entry._replace(value=transform_value(entry.value, subtype)) for entry in value.row.entries
    )
    sources = value.sources and propagate_sources(value.sources, subtype)
    untyped_sources = value.untyped_sources and propagate_sources(value.untyped_sources, subtype)
    return _build_value((sources, untyped_sources, value.type, value.repeated, row))


def add_sources(value: SqlValue, sources: Iterable[ColumnSource]) -> SqlValue:
    """Return `value` with `sources` added to the sources of the whole value."""
    return _build_value((value.sources.union(sources), *value[1:])) if sources else value


def _append_field(sources: SourceSet, name: str) -> SourceSet:
    return frozenset(
        [
            source
            if source.field.count(".") >= _MAX_FIELD_DEPTH
            else ColumnSource(source.dataset, f"{source.field}.{name}" if source.field else name, *source[2:])
            for source in sources
        ]
    )


_append_field_cached = lru_cache(maxsize=1 << 10)(_append_field)


def get_untyped_field(value: SqlValue, name: str) -> SqlValue:
    """Return the field `name` of a `value` whose type is unknown."""
    sources = value.untyped_sources
    field_sources = _append_field_cached(sources, name) if len(sources) == 1 else _append_field(sources, name)
    return _build_value((value.sources, field_sources, None, False, None))


def expand_fields(value: SqlValue, alias: str | None = None) -> SqlRow:
    """Return the columns that `value` produces as the row of a value table, or when followed by `.*`."""
    if value.row is not None:
        if not value.sources:
            return value.row
        return SqlRow(entry._replace(value=add_sources(entry.value, value.sources)) for entry in value.row.entries)
    if value.type is None:
        return SqlRow([UnknownColumns(value, alias=alias and alias.lower())])
    return SqlRow([KnownColumn(alias, value)])


def _get_common_type(values: Sequence[SqlValue]) -> str | None:
    """Return the supertype of `values`, or `SCALAR_TYPE` if their types differ and it cannot be determined."""
    types = {value.type for value in values} - {"NULL"}
    if len(types) <= 1:
        return types.pop() if types else "NULL"
    if types.issubset(NUMERIC_TYPES):
        # A FLOAT64 literal is coerced to NUMERIC, and any other FLOAT64 value is not. A literal has no sources.
        is_undetermined = "FLOAT64" in types and not any(value.sources for value in values if value.type == "FLOAT64")
        if is_undetermined and types != {"INT64", "FLOAT64"}:
            return SCALAR_TYPE
        return next(name for name in reversed(NUMERIC_TYPES) if name in types)
    types.discard("STRING")  # A string literal is coerced to a date or a time.
    if types == {"DATE", "DATETIME"}:
        return "DATETIME"
    return types.pop() if len(types) == 1 and types.issubset(TEMPORAL_TYPES) else SCALAR_TYPE


def widen_value(value: SqlValue, others: Sequence[SqlValue]) -> SqlValue:
    """Return `value` with the supertype of itself and `others`, and with only its own sources."""
    if value.row is not None:
        return value._replace(row=widen_row(value.row, [other.row for other in others if other.row]))
    if value.type is None:
        return value
    if value.type == "NULL" and (struct := next((other for other in others if other.row), None)):
        return coerce_value(value, struct)
    return value._replace(type=_get_common_type([value, *others]), repeated=any(v.repeated for v in (value, *others)))


def widen_row(row: SqlRow, others: Sequence[SqlRow]) -> SqlRow:
    """Apply `widen_value` to each column of `row` and the columns at the same position in `others`."""
    values_by_index = [dict(match_positions(row, other)) for other in others]
    return SqlRow(
        entry._replace(value=widen_value(entry.value, [values.get(index, UNKNOWN_VALUE) for values in values_by_index]))
        for index, entry in enumerate(row.entries)
    )


def merge_values(values: Sequence[SqlValue]) -> SqlValue:
    """Return a value that may be any one of `values`."""
    if len(values) == 1:
        return values[0]
    sources = NO_SOURCES.union(*[value.sources for value in values])
    untyped_sources = NO_SOURCES.union(*[value.untyped_sources for value in values])
    if len(untyped_sources) > MAX_COLUMNS:
        raise SqlAnalysisError(f"A column has more than {MAX_COLUMNS:,} sources")
    is_array = any(value.repeated for value in values)
    if rows := [value.row for value in values if value.row is not None]:
        first_value = next(value for value in values if value.untyped_sources or value.row is not None)
        # The first value determines the field names. The others match it by position, which an untyped value hides.
        if first_value.untyped_sources:
            has_omitted_sources = any(get_all_sources(make_struct(row)) for row in rows)
            value = SqlValue(sources, untyped_sources, None, is_array)
            return add_sources(value, UNRESOLVED_VALUE.sources) if has_omitted_sources else value
        row, _ = merge_rows_by_position(rows)
        sources |= untyped_sources
        return SqlValue(sources, NO_SOURCES, "STRUCT", is_array, row)
    type_name = _get_common_type(values)
    if type_name is None:
        return _build_value((sources, untyped_sources, None, is_array, None))
    return _build_value((sources | untyped_sources, NO_SOURCES, type_name, is_array, None))


def merge_rows_by_position(rows: Sequence[SqlRow]) -> tuple[SqlRow, bool]:
    """Merge `rows` under the first row's column names. Return the result and whether every column was matched."""
    first_row = rows[0]
    values_by_index = [[entry.value] for entry in first_row.entries]
    all_matched = True
    for row in rows[1:]:
        matches = match_positions(first_row, row)
        all_matched = all_matched and len(matches) == len(values_by_index) == len(row.entries)
        for index, value in matches:
            values_by_index[index].append(value)
    merged_row = SqlRow(
        entry._replace(value=merge_values(values if len(values) == len(rows) else [*values, UNRESOLVED_VALUE]))
        for entry, values in zip(first_row.entries, values_by_index, strict=True)
    )
    return merged_row, all_matched


def _get_layout_key(row: SqlRow) -> list[object]:
    """Return a key that is equal for two rows only if their entries correspond by position."""
    is_interleaved = any(entry.is_interleaved for entry in row.unknown_columns)
    return [
        ({source[:2] for source in entry.value.untyped_sources or entry.template_sources} or object(), *entry[1:-1])
        if isinstance(entry, UnknownColumns)
        else is_interleaved and (entry.name or "").lower()
        for entry in row.entries
    ]


def match_positions(target: SqlRow, other: SqlRow) -> list[tuple[int, SqlValue]]:
    """Return `(index in target, value)` for each entry of `other` whose position in `target` is certain."""
    target_entries = target.entries
    other_entries = other.entries
    if not (target.unknown_columns or other.unknown_columns):
        if len(target_entries) != len(other_entries):
            return []
        return [(index, entry.value) for index, entry in enumerate(other_entries)]
    if _get_layout_key(target) == _get_layout_key(other):
        return [(index, entry.value) for index, entry in enumerate(other_entries)]
    if any(entry.is_interleaved for entry in target.unknown_columns + other.unknown_columns):
        return []
    # Match from the start and from the end, up to the nearest unknown columns.
    matches = {}
    common_length = min(len(target_entries), len(other_entries))
    for indexes in (range(common_length), range(-1, -common_length - 1, -1)):
        for index in indexes:
            if isinstance(target_entries[index], UnknownColumns) or isinstance(other_entries[index], UnknownColumns):
                break
            matches[index % len(target_entries)] = other_entries[index].value
    return list(matches.items())


def coerce_value(value: SqlValue, target: SqlValue, *, splits_untyped: bool = False) -> SqlValue:
    """Coerce `value` to the type of `target`. Struct fields are matched by position and take the names in `target`.

    An untyped value is returned unchanged or, with `splits_untyped`, becomes a source of every field of `target`.
    """
    if target.row is None:
        if not target.type or target.type == "NULL" or value.row is not None:
            return value
        return SqlValue(get_all_sources(value), NO_SOURCES, target.type, target.repeated)
    target_fields = target.row.known_columns
    if value.untyped_sources and splits_untyped:
        value = SqlValue(get_all_sources(value))
    if value.untyped_sources or target.row.unknown_columns:
        return value
    if value.row and (value.row.unknown_columns or len(value.row.entries) != len(target_fields)):
        return value
    fields = value.row.known_columns if value.row else [KnownColumn(None, UNKNOWN_VALUE)] * len(target_fields)
    row = SqlRow(
        KnownColumn(target_field.name, coerce_value(field.value, target_field.value, splits_untyped=splits_untyped))
        for field, target_field in zip(fields, target_fields, strict=True)
    )
    return SqlValue(value.sources, NO_SOURCES, "STRUCT", target.repeated, row)
