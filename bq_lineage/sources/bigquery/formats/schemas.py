"""Convert between schemas and the TableSchema JSON of Table resources."""

from typing import Any, NotRequired

from pydantic import TypeAdapter
from typing_extensions import TypedDict

from bq_lineage import names
from bq_lineage.model import Dataset, Schema, SchemaField

MAX_FIELD_DEPTH = 15
"""BigQuery's nesting limit for RECORD fields."""

_GOOGLESQL_TYPES = {"INTEGER": "INT64", "FLOAT": "FLOAT64", "BOOLEAN": "BOOL", "RECORD": "STRUCT"}


class _TableFieldSchema(TypedDict):
    name: str
    type: NotRequired[str | None]
    mode: NotRequired[str | None]
    description: NotRequired[str | None]
    fields: NotRequired[list["_TableFieldSchema"] | None]


class _TableSchema(TypedDict, total=False):
    fields: list[_TableFieldSchema]


_SCHEMA_ADAPTER = TypeAdapter(_TableSchema)


def parse_schema(schema: Any) -> Schema | None:
    """Parse a TableSchema, or its JSON text from an audit log.

    Returns None if `schema` has no fields. Raises ValueError if it is malformed.
    """
    if isinstance(schema, str):
        table_schema = _SCHEMA_ADAPTER.validate_json(schema)
    else:
        table_schema = _SCHEMA_ADAPTER.validate_python(schema)
    fields = _convert_fields(table_schema.get("fields"), 0)
    return Schema(fields) if fields else None


def _convert_fields(fields: list[_TableFieldSchema] | None, depth: int) -> tuple[SchemaField, ...]:
    if fields and depth > MAX_FIELD_DEPTH:
        raise ValueError(f"the schema nests records deeper than BigQuery's limit of {MAX_FIELD_DEPTH}")
    converted_fields = []
    for field in fields or ():
        type_name = (field.get("type") or "").upper()
        converted_fields.append(
            SchemaField(
                name=field["name"],
                type=_GOOGLESQL_TYPES.get(type_name, type_name) or None,
                fields=_convert_fields(field.get("fields"), depth + 1),
                repeated=(field.get("mode") or "").upper() == "REPEATED",
                description=field.get("description") or None,
            )
        )
    return tuple(converted_fields)


def build_table_resource(table: Dataset, schema: Schema) -> dict[str, Any]:
    """Return the Table resource of `table` with only its reference and `schema`."""
    reference = dict(zip(("projectId", "datasetId", "tableId"), names.split_table_name(table), strict=True))
    return {"tableReference": reference, "schema": {"fields": [_build_field(field) for field in schema.fields]}}


def _build_field(field: SchemaField) -> dict[str, Any]:
    members = {
        "name": field.name,
        "type": field.type,
        "mode": field.repeated and "REPEATED",
        "description": field.description,
        "fields": [_build_field(subfield) for subfield in field.fields],
    }
    return {name: value for name, value in members.items() if value}
