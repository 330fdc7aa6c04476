"""Interpret CREATE, LOAD DATA, EXPORT, ALTER, TRUNCATE and DROP statements."""

from bq_lineage import names
from bq_lineage.model import Dataset, LifecycleChange, Schema
from bq_lineage.sql.interpreting.descriptions import copy_descriptions, set_descriptions
from bq_lineage.sql.interpreting.empty_queries import is_empty_query
from bq_lineage.sql.interpreting.outputs import OutputCollector
from bq_lineage.sql.parsing.statements import (
    AlterStatement,
    CreateStatement,
    DropStatement,
    ExportStatement,
    RenameTableStatement,
    TruncateStatement,
)
from bq_lineage.sql.parsing.tokens import LITERAL_PLACEHOLDER, PLACEHOLDER
from bq_lineage.sql.parsing.tree import Expression, NamePath, Query
from bq_lineage.sql.resolving import expressions, queries, tables
from bq_lineage.sql.resolving.collector import ColumnCollector
from bq_lineage.sql.resolving.constant_folding import fold_expression
from bq_lineage.sql.resolving.schemas import build_table_row, build_typed_value, infer_schema
from bq_lineage.sql.resolving.scope import QueryScope, StatementContext, find_column
from bq_lineage.sql.resolving.session import TemporaryTable
from bq_lineage.sql.resolving.string_values import UNKNOWN_STRING, get_distinct_texts
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    UNKNOWN_ROW,
    UNKNOWN_VALUE,
    UNRESOLVED_VALUE,
    KnownColumn,
    Relation,
    SqlRow,
    UnknownColumns,
    coerce_value,
    match_positions,
)

_LIFECYCLE_CHANGES_BY_MODE: dict[str, LifecycleChange] = {
    "CREATE": "CREATE",
    "IF NOT EXISTS": "CREATE",
    "OVERWRITE": "OVERWRITE",
}


def resolve_target(path: NamePath, context: StatementContext, *, temporary: bool = False) -> Dataset | str | None:
    """Return the persistent table or temporary table key that `path` names. Report it if it cannot be qualified."""
    table_ref = context.session.resolve_table_ref(path, temporary=temporary)
    if table_ref is None:
        tables.report_unqualified_name(path, context)
    return table_ref


def map_to_target_columns(query_row: SqlRow, target_row: SqlRow, context: StatementContext) -> SqlRow:
    """Return the values of `query_row` with the names and types of `target_row`, matched by position."""
    values_by_index = dict(match_positions(target_row, query_row))
    if len(values_by_index) < len(target_row.entries):
        if target_row.unknown_columns:
            cause = "the table's columns are unknown"
        elif query_row.unknown_columns:
            cause = "some of the query's columns are unknown"
        else:
            cause = "the column counts differ"
        message = f"The query's columns cannot be matched with the table's by position: {cause}"
        context.add_unresolved(message, is_error=not (target_row.unknown_columns or query_row.unknown_columns))
    return SqlRow(
        entry._replace(value=coerce_value(values_by_index.get(index, UNRESOLVED_VALUE), entry.value))
        for index, entry in enumerate(target_row.entries)
    )


def clear_sources(row: SqlRow) -> SqlRow:
    """Return the columns of `row` without their sources."""
    return SqlRow(
        entry._replace(value=UNKNOWN_VALUE, template_sources=entry.value.untyped_sources or entry.template_sources)
        if isinstance(entry, UnknownColumns)
        else entry._replace(value=coerce_value(UNKNOWN_VALUE, entry.value))
        for entry in row.entries
    )


def _resolve_file_datasets(uris: Expression | None, context: StatementContext) -> list[Dataset]:
    """Return the file datasets for the constant URIs in `uris`, and report any other URI as unresolved."""
    session = context.session
    session.is_literal_dependent = True
    texts = get_distinct_texts(UNKNOWN_STRING if uris is None else fold_expression(uris, session))
    datasets = [names.make_file_dataset(text.replace(LITERAL_PLACEHOLDER, PLACEHOLDER)) for text in texts]
    known_datasets = [dataset for dataset in datasets if PLACEHOLDER not in dataset.namespace + dataset.name]
    if len(known_datasets) < len(datasets) or not datasets:
        context.add_unresolved("The URI of the files is not a constant", affects_tables=True)
    return known_datasets


def _resolve_created_table(statement: CreateStatement, context: StatementContext) -> tuple[Relation, bool]:
    """Return the table that `statement` creates, and whether it has column lineage."""
    declared_row = SqlRow(KnownColumn(field.name, build_typed_value(field)) for field in statement.columns)
    if statement.like:
        # LIKE copies no rows, so the original must not become an input of the readers of a temporary table.
        table_ref = context.session.resolve_table_ref(statement.path, temporary=statement.temporary)
        like_context = StatementContext(context.session) if isinstance(table_ref, str) else context
        declared_row = clear_sources(tables.read_table(statement.like, like_context).row)
    if statement.uris is not None:
        context.inputs.update(_resolve_file_datasets(statement.uris, context))
    if statement.copy:
        return tables.read_table(statement.copy, context), True
    relations = [queries.resolve_query(query, QueryScope(context)) for query in statement.queries]
    if statement.kind == "model":
        return Relation(UNKNOWN_ROW, NO_SOURCES.union(*(relation.row_sources for relation in relations))), False
    if not relations:
        if not declared_row.entries or statement.has_unlisted_columns:
            declared_row = SqlRow([*declared_row.entries, UnknownColumns(UNKNOWN_VALUE, is_interleaved=True)])
        return Relation(declared_row), False
    row, row_sources, _ = relations[0]
    if declared_row.entries:
        row = map_to_target_columns(row, declared_row, context)
    if statement.mode != "RESULT" and None in row.values_by_name.values():  # A job renames duplicate result columns.
        for name in (name for name, value in row.values_by_name.items() if value is None):
            message = f"The query has several columns named {context.mask_name(name)}"
            context.add_unresolved(message, is_error=not context.is_assumed_column(name))
    return Relation(row, row_sources), True


def run_create(statement: CreateStatement, context: StatementContext, outputs: OutputCollector) -> None:
    session = context.session
    relation, has_column_lineage = _resolve_created_table(statement, context)
    table_ref = resolve_target(statement.path, context, temporary=statement.temporary)
    keeps_existing_table = statement.mode in ("APPEND", "IF NOT EXISTS")
    if isinstance(table_ref, str):
        if statement.queries and is_empty_query(statement.queries[0], session):
            relation = Relation(clear_sources(relation.row))
            context.inputs.clear()
        existing_table = session.state.temporary_tables.get(table_ref) if keeps_existing_table else None
        if existing_table is None:
            outputs.write_temporary_table(table_ref, relation, context)
        elif statement.mode == "APPEND":
            outputs.write_temporary_table(table_ref, existing_table.relation, context, existing_table.inputs)
    elif table_ref is not None:
        schema = copy_descriptions(infer_schema(relation.row), statement.columns, session)
        session.is_literal_dependent |= statement.description is not None
        if statement.copy and isinstance(original := session.resolve_table_ref(statement.copy), Dataset):
            schema = session.get_schema(original)
        if keeps_existing_table:
            schema = session.get_schema(table_ref) or schema
        session.state.schemas[table_ref] = schema
        if statement.mode == "RESULT":  # If the job appends, the table may have more columns than the query.
            session.state.schemas[table_ref] = schema and Schema(schema.fields, is_complete=False)
        collector = ColumnCollector()
        if has_column_lineage:
            collector.add_row(relation.row)
        outputs.add_flow(
            table_ref,
            context,
            collector,
            relation.row_sources,
            schema=schema,
            kind=statement.kind,
            lifecycle_change=_LIFECYCLE_CHANGES_BY_MODE.get(statement.mode),
            description=statement.description,
        )


def run_export(statement: ExportStatement, context: StatementContext, outputs: OutputCollector) -> None:
    collector = ColumnCollector()
    relation = Relation(UNKNOWN_ROW)
    if isinstance(statement.source, Query):
        relation = queries.resolve_query(statement.source, QueryScope(context))
        collector.add_row(relation.row)
    else:
        tables.read_table(statement.source, context)
    uri_sources = expressions.get_indirect_sources(statement.uri, QueryScope(context), "CONDITIONAL")
    row_sources = relation.row_sources | uri_sources
    destinations = _resolve_file_datasets(statement.uri, context)
    outer_dependency = outputs.dependency
    if len(destinations) > 1:
        outputs.dependency = outer_dependency._replace(is_conditional=True)
    for destination in destinations:
        outputs.add_flow(destination, context, collector, row_sources, schema=infer_schema(relation.row), kind="file")
    outputs.dependency = outer_dependency


def run_truncate(statement: TruncateStatement, context: StatementContext, outputs: OutputCollector) -> None:
    session = context.session
    table_ref = resolve_target(statement.path, context)
    if isinstance(table_ref, str):
        table = session.state.temporary_tables.get(table_ref, TemporaryTable())
        outputs.write_temporary_table(table_ref, Relation(clear_sources(table.relation.row)), context)
    elif table_ref is not None:
        outputs.add_flow(table_ref, context, schema=session.get_schema(table_ref), lifecycle_change="TRUNCATE")


def run_drop(statement: DropStatement, context: StatementContext, outputs: OutputCollector) -> None:
    state = context.session.state
    table_ref = context.session.resolve_table_ref(statement.path)
    if isinstance(table_ref, str):
        state.temporary_tables.pop(table_ref, None)
    elif table_ref is not None:
        state.schemas[table_ref] = None
        outputs.add_flow(table_ref, context, kind=statement.kind, lifecycle_change="DROP")
    elif len(statement.path) > 1:  # Without a default dataset, an unqualified name can only be a temporary table.
        tables.report_unqualified_name(statement.path, context)


def run_rename(statement: RenameTableStatement, context: StatementContext, outputs: OutputCollector) -> None:
    session = context.session
    relation = tables.read_table(statement.path, context)
    old_ref = session.resolve_table_ref(statement.path)
    old_dataset = old_ref if isinstance(old_ref, Dataset) else None
    old_path = names.split_table_name(old_dataset) if old_dataset else statement.path
    is_temporary = isinstance(old_ref, str) and "." not in old_ref
    new_ref = session.resolve_table_ref((*old_path[: -len(statement.name)], *statement.name), temporary=is_temporary)
    if isinstance(old_ref, str):
        session.state.temporary_tables.pop(old_ref, None)
    if isinstance(new_ref, str):
        outputs.write_temporary_table(new_ref, relation, context)
    elif new_ref is not None:
        schema = session.get_schema(old_dataset) if old_dataset else infer_schema(relation.row)
        session.state.schemas[new_ref] = schema
        collector = ColumnCollector()
        collector.add_row(relation.row)
        outputs.add_flow(
            new_ref,
            context,
            collector,
            relation.row_sources,
            schema=schema,
            lifecycle_change="RENAME" if old_dataset else "CREATE",
            renamed_from=old_dataset,
        )
    if old_dataset:
        session.state.schemas[old_dataset] = None


def run_alter(statement: AlterStatement, context: StatementContext, outputs: OutputCollector) -> None:
    """Interpret an ALTER. A description alone is not a write, so it applies only to a table that the script writes."""
    session = context.session
    if statement.changes:
        _alter_columns(statement, context, outputs)
    table_ref = session.resolve_table_ref(statement.path)
    if statement.descriptions and isinstance(table_ref, Dataset) and (flows := outputs.flows.get(table_ref)):
        flows[-1] = set_descriptions(flows[-1], statement.descriptions, session)
        if session.state.schemas.get(table_ref) and flows[-1].lifecycle_change:
            session.state.schemas[table_ref] = flows[-1].schema


def _alter_columns(statement: AlterStatement, context: StatementContext, outputs: OutputCollector) -> None:
    session = context.session
    table_ref = resolve_target(statement.path, context)
    if isinstance(table_ref, str):
        table = session.state.temporary_tables.get(table_ref, TemporaryTable())
        row = _apply_column_changes(table.relation.row, statement, context)
        outputs.write_temporary_table(table_ref, table.relation._replace(row=row), context, table.inputs)
    elif table_ref is not None:
        old_schema = session.get_schema(table_ref)
        row = _apply_column_changes(build_table_row(table_ref, old_schema), statement, context)
        added_fields = (field for old_name, field in statement.changes if field and old_name is None)
        described_fields = (*(old_schema.fields if old_schema else ()), *added_fields)
        session.state.schemas[table_ref] = schema = copy_descriptions(infer_schema(row), described_fields, session)
        outputs.add_flow(table_ref, context, schema=schema, lifecycle_change="ALTER")


def _apply_column_changes(row: SqlRow, statement: AlterStatement, context: StatementContext) -> SqlRow:
    replacements: dict[str, KnownColumn] = {}  # Renames are applied together, so that two columns can swap names.
    for old_name, new_field in statement.changes:
        context.session.consume_budget(len(row.entries) // 100)
        if new_field is None:
            row = SqlRow(row.exclude_columns([old_name or ""]))
        elif old_name is not None:
            value = coerce_value(find_column(row, old_name, context) or UNKNOWN_VALUE, build_typed_value(new_field))
            replacements[old_name.lower()] = KnownColumn(new_field.name, value)
        elif new_field.name.lower() not in row.values_by_name:
            row = SqlRow([*row.entries, KnownColumn(new_field.name, build_typed_value(new_field))])
    return row.replace_columns(replacements)


def run_dynamic_alter(path: NamePath, context: StatementContext) -> None:
    """Mark the schema of the table `path` as incomplete after an ALTER whose changes are known only at run time."""
    session = context.session
    table_ref = session.resolve_table_ref(path)
    if isinstance(table_ref, Dataset):
        schema = session.get_schema(table_ref)
        session.state.schemas[table_ref] = schema and Schema(schema.fields, is_complete=False)
    elif table_ref is not None and (table := session.state.temporary_tables.get(table_ref)):
        relation = table.relation._replace(row=UNKNOWN_ROW)
        session.state.temporary_tables[table_ref] = TemporaryTable(relation, table.inputs)
