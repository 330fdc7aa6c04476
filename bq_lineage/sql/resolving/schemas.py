"""Convert schemas to rows, and rows to schemas."""

from functools import lru_cache

from bq_lineage.model import ColumnSource, Dataset, Schema, SchemaField
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    KnownColumn,
    RowEntry,
    SqlRow,
    SqlValue,
    UnknownColumns,
)


@lru_cache(maxsize=512)
def build_table_row(dataset: Dataset, schema: Schema | None) -> SqlRow:
    """Return the columns of `dataset`, each with itself as its source.

    Unless `schema` is complete, a source with an empty field name represents all the unknown columns.
    """
    fields = schema.fields if schema else ()
    entries: list[RowEntry] = [KnownColumn(field.name, build_typed_value(field, dataset)) for field in fields]
    if schema is None or not schema.is_complete:
        known_names = frozenset(field.name.lower() for field in fields)
        table_value = SqlValue(untyped_sources=frozenset([ColumnSource(dataset, "")]))
        entries.append(UnknownColumns(table_value, known_names, is_interleaved=bool(fields)))
    return SqlRow(entries)


def build_typed_value(field: SchemaField, dataset: Dataset | None = None, prefix: str = "") -> SqlValue:
    """Return a value of the type of `field`. If `dataset` is given, the value's source is that column of it."""
    path = prefix + field.name
    if field.fields:
        row = SqlRow(
            KnownColumn(subfield.name or None, build_typed_value(subfield, dataset, f"{path}."))
            for subfield in field.fields
        )
        return SqlValue(NO_SOURCES, NO_SOURCES, "STRUCT", field.repeated, row)
    sources = frozenset([ColumnSource(dataset, path)]) if dataset else NO_SOURCES
    if field.type in (None, "STRUCT"):
        return SqlValue(NO_SOURCES, sources, None, field.repeated)
    return SqlValue(sources, NO_SOURCES, field.type, field.repeated)


def assign_default_names(row: SqlRow, *, is_struct: bool = False) -> list[tuple[str, SqlValue]]:
    """Return the known columns of `row`, with BigQuery's generated names for the anonymous ones.

    A struct field is numbered by its position, and a top-level column by the anonymous columns before it.
    """
    columns = []
    anonymous_count = 0
    for position, (name, value) in enumerate(row.known_columns, 1):
        columns.append((name or (f"_field_{position}" if is_struct else f"f{anonymous_count}_"), value))
        anonymous_count += name is None
    return columns


def infer_schema(row: SqlRow) -> Schema | None:
    """Return the schema of `row`, or None if it has no known column."""
    fields = tuple(_infer_field(name, value) for name, value in assign_default_names(row))
    return Schema(fields, is_complete=not row.unknown_columns) if fields else None


def _infer_field(name: str, value: SqlValue) -> SchemaField:
    if value.row is None:
        return SchemaField(name, "INT64" if value.type == "NULL" else value.type or None, (), value.repeated)
    if value.row.unknown_columns:
        return SchemaField(name, "STRUCT", (), value.repeated)
    subfields = tuple(_infer_field(*subfield) for subfield in assign_default_names(value.row, is_struct=True))
    return SchemaField(name, "STRUCT", subfields, value.repeated)
