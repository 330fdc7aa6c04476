"""Resolve a FROM clause to a scope."""

from __future__ import annotations

from bq_lineage import names
from bq_lineage.model import Dataset
from bq_lineage.sql.parsing.tree import (
    Constant,
    FromClause,
    FromItem,
    FunctionCall,
    Join,
    NamePath,
    NameRef,
    Operation,
    Query,
    Select,
    TableFunctionCall,
    TablePath,
    Unnest,
    walk_expression,
)
from bq_lineage.sql.published_schemas import get_published_schema
from bq_lineage.sql.resolving import builtins, expressions, queries, table_functions
from bq_lineage.sql.resolving.schemas import build_table_row
from bq_lineage.sql.resolving.scope import QueryScope, StatementContext, resolve_column
from bq_lineage.sql.resolving.session import is_template_path
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    SCALAR_TYPE,
    UNKNOWN_ROW,
    KnownColumn,
    Relation,
    SqlRow,
    SqlValue,
    expand_fields,
    get_all_sources,
    get_array_element,
    make_indirect_sources,
    make_struct,
    merge_values,
    transform_value,
)

_ORDERING_OPERATORS = frozenset(("<", ">", "<=", ">=", "LIKE", "BETWEEN"))


def create_table_scope(relation: Relation, alias: str | None, outer_scope: QueryScope) -> QueryScope:
    """Return a child of `outer_scope` whose only table is `relation`."""
    scope = outer_scope.create_child()
    scope.value = relation.value
    row = relation.row if relation.value is None else expand_fields(relation.value, alias)
    if relation.value and (relation.value.row or relation.value.type is None):
        row = SqlRow(
            entry._replace(value=entry.value._replace()) for entry in row.entries
        )  # Copies have their own ids.
        scope.value_tables.append((KnownColumn(alias, relation.value), row))
    scope.table_rows = [row]
    scope.row_sources = set(relation.row_sources)
    if alias is not None:
        scope.range_variables[alias.lower()] = relation.value or make_struct(relation.row)
    return scope


def create_subquery_scope(inner_scope: QueryScope, alias: str | None, outer_scope: QueryScope) -> QueryScope:
    """Return a child of `outer_scope` whose only table is the query that ends with `inner_scope`.

    Without an `alias`, the table aliases of a query in pipe syntax remain visible.
    """
    relation = Relation(inner_scope.row, frozenset(inner_scope.row_sources), inner_scope.value)
    if alias is not None and relation.value is not None:
        return create_table_scope(relation, alias, outer_scope)
    scope = create_table_scope(relation._replace(value=None), alias, outer_scope)
    scope.value = inner_scope.value
    scope.value_tables = inner_scope.value_tables
    if alias is None:
        scope.range_variables = inner_scope.range_variables
        scope.weak_aliases = inner_scope.weak_aliases
        scope.using_names = inner_scope.using_names
    return scope


def resolve_from_clause(
    clause: FromClause, outer_scope: QueryScope, left_scope: QueryScope | None = None, select: Select | None = None
) -> QueryScope:
    """Return the scope of `clause`.

    `left_scope` contains the preceding tables if `clause` is a parenthesized join. `select` is the enclosing query.
    """
    scope = _resolve_from_item(clause.joins[0].item, outer_scope, left_scope or outer_scope, select)
    for join in clause.joins[1:]:
        apply_join(join, scope, select)
    return scope


def apply_join(join: Join, scope: QueryScope, select: Select | None = None) -> None:
    """Add the right side of `join` and the sources of its condition to `scope`."""
    right_scope = _resolve_from_item(join.item, scope.parent or scope, scope, select)
    if join.using:
        _apply_using(join, scope, right_scope)
    else:
        scope.table_rows += right_scope.table_rows
    scope.add_aliases(right_scope)
    if join.using or scope.using_names:
        scope.using_names |= {name.lower() for name in join.using}
        scope.weak_aliases |= scope.using_names & scope.range_variables.keys()
    scope.row_sources |= right_scope.row_sources
    scope.value_tables += right_scope.value_tables
    scope.value = None
    scope.row_sources |= expressions.get_indirect_sources(join.on, scope, "JOIN")


def _apply_using(join: Join, scope: QueryScope, right_scope: QueryScope) -> None:
    """Merge the columns of both sides. Each USING column comes first, once, with the value of the preserved side."""
    context = scope.context
    using_columns = []
    for name in {name.lower(): name for name in join.using}.values():
        left_value = resolve_column(scope.row, name, context)
        right_value = resolve_column(right_scope.row, name, context)
        scope.row_sources |= make_indirect_sources(left_value, "JOIN")
        scope.row_sources |= make_indirect_sources(right_value, "JOIN")
        if join.join_type == "FULL":
            value = transform_value(merge_values([left_value, right_value]), "TRANSFORMATION")
        else:
            value = right_value if join.join_type == "RIGHT" else left_value
        using_columns.append(KnownColumn(name, value))
    context.session.consume_budget(len(scope.row.entries) // 3 + 2 * len(scope.row.unknown_columns))
    other_columns = scope.row.exclude_columns(join.using) + right_scope.row.exclude_columns(join.using)
    scope.table_rows = [SqlRow([*using_columns, *other_columns])]


def _resolve_from_item(
    item: FromItem, outer_scope: QueryScope, left_scope: QueryScope, select: Select | None
) -> QueryScope:
    """Return the scope of one FROM `item`.

    An array may reference the tables in `left_scope`. A subquery may reference only `outer_scope` unless it is LATERAL.
    """
    source = item.source
    alias = item.alias
    if isinstance(source, TablePath):
        alias = alias or source.path[-1]
        if _is_array_path(source, left_scope):
            source = Unnest(NameRef(source.path))
    if isinstance(source, FromClause):
        scope = resolve_from_clause(source, outer_scope, left_scope, select)
    elif isinstance(source, Unnest):
        element = get_array_element(expressions.evaluate_expression(source.array, left_scope))
        if element.type is None and alias and select and _is_used_as_scalar(alias, select):
            element = SqlValue(get_all_sources(element), type=SCALAR_TYPE)
        scope = create_table_scope(Relation(UNKNOWN_ROW, NO_SOURCES, element), alias, outer_scope)
        if item.offset:
            offset_value = SqlValue(make_indirect_sources(element, "SORT"), type="INT64")
            scope.table_rows.append(SqlRow([KnownColumn(item.offset, offset_value)]))
            scope.value = None
    elif isinstance(source, Query):
        scope = queries.resolve_subquery_scope(source, alias, left_scope if item.lateral else outer_scope)
    else:
        relation = resolve_table_source(source, left_scope if item.lateral else outer_scope)
        scope = create_table_scope(relation, alias, outer_scope)
        if item.alias is None and isinstance(source, TablePath) and source.is_quoted_as_whole:
            scope.weak_aliases.update(scope.range_variables)
    if item.as_of:
        scope.row_sources |= expressions.get_indirect_sources(item.as_of, outer_scope, "FILTER")
    for step in item.steps:
        scope.is_from_subquery = isinstance(source, Query)
        scope = queries.apply_step(step, scope)
    return scope


def _is_used_as_scalar(alias: str, select: Select) -> bool:
    """Return whether `select` uses the array element `alias` in a way that is invalid for a struct.

    If it does, no unqualified name can be a field of the element.
    """
    key = alias.lower()
    nodes = [node for expression in select.iter_expressions() for node in walk_expression(expression)]
    for node in nodes:
        match node:
            case FunctionCall(function, operands):
                is_scalar_cast = function.name in ("CAST", "SAFE_CAST") and function.type and not function.type.fields
                requires_scalar = is_scalar_cast or function.name in builtins.SCALAR_ARGUMENT_FUNCTIONS
            case Operation(kind, operands, operators):
                constants = (operand for operand in operands if isinstance(operand, Constant))
                requires_scalar = kind != "COMPARISON" or any(constant.type != "NULL" for constant in constants)
                requires_scalar |= not _ORDERING_OPERATORS.isdisjoint(operators)
            case _:
                continue
        paths = (operand.path for operand in operands if isinstance(operand, NameRef))
        if requires_scalar and any(len(path) == 1 and path[0].lower() == key for path in paths):
            return True
    return False


def _is_array_path(table: TablePath, scope: QueryScope) -> bool:
    """Return whether `table` is an array field of a table or struct column in `scope`, and not a table name."""
    if not table.may_be_array:
        return False
    key = table.path[0].lower()
    alias_scope = scope.find_alias_scope(key)
    parent = alias_scope.range_variables[key] if alias_scope and key not in alias_scope.weak_aliases else None
    if parent is None and (column := scope.find_known_column(key)) and column.row:
        parent = column
    if parent is None or parent.row is None:
        return parent is not None and parent.type is None
    if table.path[1].lower() in parent.row.values_by_name or parent.row.unknown_columns:
        return True
    # The path is a misspelled field, unless its first part is also the project or dataset of another input.
    return not any(table.path[0] in names.split_table_name(dataset)[:2] for dataset in scope.context.inputs)


def resolve_table_source(source: TablePath | Query | TableFunctionCall, scope: QueryScope) -> Relation:
    """Resolve a subquery, table function call, CTE name or table name."""
    if isinstance(source, Query):
        return queries.resolve_query(source, scope)
    if isinstance(source, TableFunctionCall):
        return table_functions.resolve_table_function(source, scope)
    context = scope.context
    if not source.may_be_array and (cte := scope.ctes.get(".".join(source.path).lower())):
        context.inputs |= cte.inputs
        context.unresolved.update(cte.unresolved)
        return cte.relation
    return read_table(source.path, context)


def read_table(path: NamePath, context: StatementContext) -> Relation:
    """Return the persistent or temporary table `path`, and add the datasets that it reads to `context.inputs`."""
    session = context.session
    if len(path) == 1 and path[0] not in session.state.temporary_tables:
        datasets = session.script_context.tables.get(path[0], ())
        if len(datasets) > 1 or (datasets and datasets[0].namespace != names.BIGQUERY_NAMESPACE):
            context.inputs.update(datasets)
            return Relation(UNKNOWN_ROW)
    table_ref = session.resolve_table_ref(path)
    if isinstance(table_ref, str) and table_ref not in session.state.temporary_tables:
        staging_table = Dataset(names.BIGQUERY_NAMESPACE, table_ref)
        if "." in table_ref and session.script_context.is_staging_table(staging_table):
            table_ref = staging_table  # Its sources are unknown, so it remains an input.
    if table_ref is None:
        report_unqualified_name(path, context)
    elif not isinstance(table_ref, str):
        context.inputs.add(table_ref)
        schema = session.get_schema(table_ref)
        if schema is None and (schema := get_published_schema(table_ref)):
            context.assumed_schemas[table_ref] = schema
        return Relation(build_table_row(table_ref, schema))
    elif table := session.state.temporary_tables.get(table_ref):
        context.inputs |= table.inputs
        return table.relation
    else:
        name = context.mask_name(path[-1])
        context.add_unresolved(f"The SQL that wrote the temporary table {name} is not available", affects_tables=True)
    return Relation(UNKNOWN_ROW)


def report_unqualified_name(path: NamePath, context: StatementContext) -> None:
    """Report why the table name `path` cannot be fully qualified."""
    name = context.mask_name(".".join(path))
    if is_template_path(path):
        message = f"{name} is not a valid table name: substitute its placeholder first"
    else:
        missing_part = "dataset" if len(path) == 1 else "project"
        message = f"The table name {name} has no {missing_part}, and no default {missing_part} is set"
    context.add_unresolved(message, affects_tables=True)
