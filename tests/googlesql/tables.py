"""The tables that generated statements read.

Column names repeat across tables and struct fields, and some equal a table name, so that name resolution matters.
"""

from functools import cache
from typing import NamedTuple

from bq_lineage.sql.parsing.types import parse_field

ADDRESS = "STRUCT<city STRING, zip INT64>"
ITEM = "STRUCT<sku STRING, qty INT64, amount NUMERIC>"
SCALAR_TYPES = (
    *("INT64", "STRING") * 4,
    *("FLOAT64", "NUMERIC", "BOOL", "DATE", "TIMESTAMP") * 2,
    *("BIGNUMERIC", "BYTES", "DATETIME", "TIME"),
)
"""The orderable types. The common ones are repeated, so that they are chosen more often."""
ARRAY_TYPES = ("ARRAY<STRING>", "ARRAY<INT64>", f"ARRAY<{ITEM}>")
ALL_TYPES = (*SCALAR_TYPES, *ARRAY_TYPES, ADDRESS, ITEM, "JSON", "GEOGRAPHY", "INTERVAL", "RANGE<DATE>")

SCHEMAS = {
    "acme.ds.orders": {
        "id": "INT64", "cust_id": "INT64", "amount": "NUMERIC", "status": "STRING", "day": "DATE", "ts": "TIMESTAMP",
        "tags": "ARRAY<STRING>", "items": f"ARRAY<{ITEM}>",
    },
    "acme.ds.customers": {
        "cust_id": "INT64", "name": "STRING", "addr": ADDRESS, "active": "BOOL", "doc": "JSON", "orders": "INT64",
    },
    "acme.ds.refunds": {"id": "INT64", "amount": "NUMERIC", "reason": "STRING", "rate": "FLOAT64", "day": "DATE"},
    "acme.ds.archive": {"ref": "INT64", "total": "NUMERIC", "note": "STRING", "score": "FLOAT64", "closed": "DATE"},
    "acme.ds.metrics": {
        "id": "INT64", "metrics": "STRUCT<clicks INT64, rate FLOAT64, addr STRUCT<city STRING, zip INT64>>",
        "counts": "ARRAY<INT64>", "params": "ARRAY<STRUCT<key STRING, value STRUCT<text STRING, number INT64>>>",
    },
    "acme.raw.readings": {
        "sku": "STRING", "big": "BIGNUMERIC", "payload": "BYTES", "seen": "DATETIME", "clock": "TIME",
        "point": "GEOGRAPHY", "span": "INTERVAL", "period": "RANGE<DATE>", "order": "INT64", "readings": "FLOAT64",
    },
}  # fmt: skip


class TypedSql(NamedTuple):
    """A column name or an expression, with its type."""

    sql: str
    type: str


def quote_name(name: str) -> str:
    return "`order`" if name == "order" else name


def get_element_type(type_name: str) -> str | None:
    return type_name[len("ARRAY<") : -1] if type_name.startswith("ARRAY<") else None


def _format_field_type(field) -> str:
    subfields = ", ".join(f"{quote_name(subfield.name)} {_format_field_type(subfield)}" for subfield in field.fields)
    element = f"STRUCT<{subfields}>" if subfields else field.type.replace("RANGE", "RANGE<DATE>")
    return f"ARRAY<{element}>" if field.repeated else element


@cache
def get_fields(type_name: str) -> list[TypedSql]:
    """Return the fields of the struct type `type_name`. Any other type has none."""
    fields = parse_field("", type_name).fields if type_name.startswith("STRUCT<") else ()
    return [TypedSql(quote_name(field.name), _format_field_type(field)) for field in fields]


def format_struct_type(columns: list[TypedSql]) -> str:
    return f"STRUCT<{', '.join(f'{name} {type_name}' for name, type_name in columns)}>"


def get_columns(table: str) -> list[TypedSql]:
    return [TypedSql(quote_name(name), type_name) for name, type_name in SCHEMAS[table].items()]
