"""Add the descriptions in DDL options to schemas and flows."""

from collections.abc import Iterable
from dataclasses import replace

from bq_lineage.model import Flow, Schema, SchemaField
from bq_lineage.sql.resolving.session import SqlSession


def copy_descriptions(
    schema: Schema | None, described_fields: Iterable[SchemaField], session: SqlSession
) -> Schema | None:
    """Return `schema` with the descriptions of the `described_fields` that have the same names."""
    if schema is None or not (described_fields := tuple(described_fields)):
        return schema
    fields = _copy_field_descriptions(schema.fields, described_fields)
    session.is_literal_dependent |= fields != schema.fields
    return schema._replace(fields=fields)


def _copy_field_descriptions(
    fields: tuple[SchemaField, ...], described_fields: tuple[SchemaField, ...]
) -> tuple[SchemaField, ...]:
    described_by_name = {field.name.lower(): field for field in described_fields}
    return tuple(
        field._replace(
            fields=_copy_field_descriptions(field.fields, described.fields),
            description=described.description or field.description,
        )
        if (described := described_by_name.get(field.name.lower()))
        else field
        for field in fields
    )


def set_descriptions(flow: Flow, descriptions: Iterable[tuple[str, str]], session: SqlSession) -> Flow:
    """Return `flow` with `descriptions`, each a column name and a text. The table's own has an empty name."""
    session.is_literal_dependent = True
    texts_by_name = dict(descriptions)
    description = texts_by_name.pop("", flow.description)
    fields = (SchemaField(name, description=text) for name, text in texts_by_name.items())
    return replace(flow, schema=copy_descriptions(flow.schema, fields, session), description=description)
