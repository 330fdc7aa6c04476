"""Compare bq_lineage's tables, column names, types and DIRECT edges with the analyzer's."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Dataset, Flow, Schema, SchemaField
from bq_lineage.sql.context import ScriptContext, ScriptLineage
from bq_lineage.sql.parsing.types import parse_field
from bq_lineage.sql.script import analyze_script
from tests.googlesql.scripts import ScriptCase
from tests.googlesql.values import StatementLineage, format_type

QUERY_DESTINATION = "acme.results.query"
_DML_KINDS = ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")


class ExpectedLineage(NamedTuple):
    """The analyzer's result as plain data. Column paths are in lower case."""

    target: str
    tables: frozenset[str]
    sources_by_column: Mapping[str, frozenset[tuple[str, str]]]
    """The DIRECT `(table, column)` sources of each leaf column."""
    column_types: tuple[tuple[str, str], ...]
    """The name and type of each column of a query or a created table, in order. Empty for DML."""


class Comparison(NamedTuple):
    """The result of one case."""

    errors: list[str]
    """Each false table, column, edge or type, and each omission that has no warning."""
    counts: Counter[str]
    warnings: list[str]


def summarize_lineage(lineage: StatementLineage) -> ExpectedLineage:
    """Return `lineage` as plain data, with BigQuery's names for anonymous columns."""
    columns = []
    anonymous_count = 0
    for column in lineage.columns:
        is_anonymous = not column.name or column.name.startswith("$")
        columns.append(column._replace(name=f"f{anonymous_count}_") if is_anonymous else column)
        anonymous_count += is_anonymous
    sources_by_column: dict[str, frozenset[tuple[str, str]]] = {}
    for leaf in (leaf for column in columns for leaf in column.iter_leaves()):
        sources = {(table, path.lower()) for table, path in (source.split(":") for source in leaf.direct_sources)}
        sources_by_column[leaf.name.lower()] = sources_by_column.get(leaf.name.lower(), frozenset()) | sources
    types = tuple((column.name, format_type(column.type)) for column in columns if lineage.kind not in _DML_KINDS)
    return ExpectedLineage(lineage.target or QUERY_DESTINATION, lineage.tables, sources_by_column, types)


_parse_field = cache(parse_field)


def analyze_case(case: ScriptCase, *, with_schemas: bool) -> ScriptLineage:
    """Return bq_lineage's result for `case`. A query writes `QUERY_DESTINATION`."""

    def get_schema(dataset: Dataset) -> Schema | None:
        columns = case.schemas.get(dataset.name) if with_schemas else None
        return Schema(tuple(_parse_field(*column) for column in columns.items())) if columns else None

    destination = names.make_table_dataset(*QUERY_DESTINATION.split("."))
    return analyze_script(case.sql, ScriptContext("acme", ("acme", "ds"), get_schema, destination=destination))


def compare_case(case: ScriptCase, expected: ExpectedLineage, *, with_schemas: bool) -> Comparison:
    script = analyze_case(case, with_schemas=with_schemas)
    flow = next((flow for flow in script.flows if flow.output.name == expected.target), Flow(None))
    counts = Counter(statements=1, warned_statements=int(bool(script.unresolved)))
    tables = {dataset.name for dataset in flow.inputs}
    errors = [f"false table {table}" for table in sorted(tables - expected.tables)]
    if not any(item.level == "statement" for item in script.unresolved):
        errors += [f"missing table {table}" for table in sorted(expected.tables - tables)]
        errors += [f"missing output {expected.target}"] if flow.output is None else []
    differences = [
        *_compare_columns(flow, expected, counts, is_exact=with_schemas and not case.hidden_functions),
        *_compare_types(flow, expected, counts),
    ]
    errors += [text for is_omission, text in differences if not (is_omission and script.unresolved)]
    return Comparison(errors, counts, [item.message for item in script.unresolved])


def _is_same_branch(first_path: str, second_path: str) -> bool:
    """Return whether one of the dotted paths contains the other."""
    return f"{first_path}.".startswith(f"{second_path}.") or second_path.startswith(f"{first_path}.")


def _compare_columns(
    flow: Flow, expected: ExpectedLineage, counts: Counter[str], *, is_exact: bool
) -> Iterator[tuple[bool, str]]:
    """Yield `(is_omission, description)` for each difference in the leaf columns and their edges.

    Without a schema, a struct cannot be told from a scalar, nor a JSON member from a field. Unless `is_exact` is set,
    a path therefore also matches the paths above and below it.
    """
    is_match = str.__eq__ if is_exact else _is_same_branch
    is_complete = flow.schema is not None and flow.schema.is_complete
    columns = {name.lower() for name, _ in flow.columns}
    for name in sorted(columns ^ expected.sources_by_column.keys()):
        if name not in columns and not (expected.sources_by_column[name] or is_complete):
            continue  # The column is a constant, and the flow does not claim to list every column.
        if not any(is_match(name, other) for other in (expected.sources_by_column if name in columns else columns)):
            yield name not in columns, f"{'false' if name in columns else 'missing'} column {name}"
    edges = {
        (name.lower(), source.dataset.name, source.field.lower())
        for name, sources in flow.columns
        for source in sources
        if source.type == "DIRECT"
    }
    expected_edges = {(name, *source) for name, sources in expected.sources_by_column.items() for source in sources}
    counts.update(reported_edges=len(edges), expected_edges=len(expected_edges))
    for kind, own_edges, other_edges in (("false", edges, expected_edges), ("missing", expected_edges, edges)):
        for name, table, path in sorted(own_edges - other_edges):
            if not any(
                table == edge[1] and is_match(name, edge[0]) and is_match(path, edge[2]) for edge in other_edges
            ):
                counts[f"{kind}_edges"] += 1
                yield kind == "missing", f"{kind} edge {name} <- {table}.{path}"


def _compare_types(flow: Flow, expected: ExpectedLineage, counts: Counter[str]) -> Iterator[tuple[bool, str]]:
    """Yield `(False, description)` for a wrong column order and for each wrong type."""
    counts["columns"] += len(expected.column_types)
    if not (flow.schema and expected.column_types):
        return
    actual_names = [field.name.lower() for field in flow.schema.fields]
    expected_names = [name.lower() for name, _ in expected.column_types]
    if actual_names == expected_names:
        pairs = list(zip(flow.schema.fields, expected.column_types, strict=True))
    else:
        if flow.schema.is_complete and expected.target != QUERY_DESTINATION:
            yield False, f"columns {actual_names}, expected {expected_names}"
        pairs = [
            (field, expected.column_types[expected_names.index(field.name.lower())])
            for field in flow.schema.fields
            if expected_names.count(field.name.lower()) == 1
        ]
    for field, (name, type_name) in pairs:
        if _contradicts_type(field, _parse_field(name, type_name)):
            counts["wrong_types"] += 1
            yield False, f"wrong type {field}, expected {type_name}"
        else:
            counts["typed_columns"] += _is_typed(field)


def _is_typed(field: SchemaField) -> bool:
    return all(map(_is_typed, field.fields)) if field.fields else field.type is not None


def _contradicts_type(field: SchemaField, expected: SchemaField) -> bool:
    if field.type is None:
        return field.repeated and not expected.repeated
    if (field.type, field.repeated) != (expected.type, expected.repeated):
        return True
    return bool(field.fields) and (
        len(field.fields) != len(expected.fields) or any(map(_contradicts_type, field.fields, expected.fields))
    )
