"""Resolve a query to a relation: CTEs, SELECT, set operations and pipe operators."""

from __future__ import annotations

from collections.abc import Sequence

from bq_lineage.sql.parsing import tree
from bq_lineage.sql.parsing.tokens import PLACEHOLDER
from bq_lineage.sql.parsing.tree import Query, Select, SelectItem, Star
from bq_lineage.sql.resolving import correlation, expressions, reshaping, table_functions, tables
from bq_lineage.sql.resolving.result_types import coerce_literal_columns
from bq_lineage.sql.resolving.scope import DerivedTable, QueryScope
from bq_lineage.sql.resolving.values import (
    UNKNOWN_ROW,
    KnownColumn,
    Relation,
    RowEntry,
    SqlRow,
    SqlValue,
    expand_fields,
    make_indirect_sources,
    make_struct,
)


def resolve_query(query: Query, outer_scope: QueryScope) -> Relation:
    """Resolve `query`. `outer_scope` contains the visible CTEs and the tables that correlated names may refer to."""
    result = _resolve_query_steps(query, outer_scope)
    return result if isinstance(result, Relation) else result.relation


def resolve_subquery_scope(query: Query, alias: str | None, outer_scope: QueryScope) -> QueryScope:
    """Return a child of `outer_scope` whose only table is `query`."""
    result = _resolve_query_steps(query, outer_scope)
    if isinstance(result, Relation):
        return tables.create_table_scope(result, alias, outer_scope)
    return tables.create_subquery_scope(result, alias, outer_scope)


def _resolve_query_steps(query: Query, outer_scope: QueryScope) -> Relation | QueryScope:
    """Return the result of `query` if it is a plain SELECT, and otherwise the scope after its last step."""
    if query.ctes:
        outer_scope = _resolve_with_clause(query.ctes, outer_scope)
    first = query.first
    if isinstance(first, tree.FromClause):
        scope = tables.resolve_from_clause(first, outer_scope)
    elif isinstance(first, Query):
        if not query.steps:
            return _resolve_query_steps(first, outer_scope)
        scope = resolve_subquery_scope(first, None, outer_scope)
    else:
        if first.source:
            relation = _resolve_select(first, tables.resolve_from_clause(first.source, outer_scope, select=first))
        else:
            relation = _resolve_select(first, outer_scope.create_child())
        if not query.steps:
            return relation
        scope = tables.create_table_scope(relation, None, outer_scope)
    for index, step in enumerate(query.steps):
        if isinstance(step, tree.SetOperation):
            scope = _apply_set_operation(step, None if index else first, scope)
        else:
            scope = apply_step(step, scope)
    return scope


def _apply_set_operation(
    operation: tree.SetOperation, first_query: Query | Select | tree.FromClause | None, scope: QueryScope
) -> QueryScope:
    """Apply `operation` to `scope`, which is the result of `first_query` or, if that is None, of an earlier step."""
    outer_scope = scope.parent or scope
    relations = [scope.relation, *(resolve_query(query, outer_scope) for query in operation.queries)]
    if operation.column_matching is None:
        relations = coerce_literal_columns([first_query, *operation.queries], relations)
    relation = reshaping.resolve_set_operation(operation, relations[0], relations[1:], scope.context)
    return tables.create_table_scope(relation, None, outer_scope)


def _resolve_with_clause(clause: tree.WithClause, outer_scope: QueryScope) -> QueryScope:
    """Return a child of `outer_scope` in which the CTEs of `clause` are visible."""
    scope = outer_scope.create_child()
    scope.ctes = dict(outer_scope.ctes)
    if clause.recursive:
        for cte in _sort_ctes(clause):
            scope.ctes[cte.name] = _resolve_recursive_cte(cte, scope)
    else:
        for cte in clause.ctes:
            scope.ctes[cte.name] = _resolve_derived_table(cte.query, scope)
    for cte in clause.ctes:
        for reference, line in scope.ctes[cte.name].unresolved:
            if reference.is_error:
                scope.context.unresolved.setdefault(reference._replace(is_unreferenced=True), line)
    return scope


def _resolve_derived_table(query: Query, scope: QueryScope) -> DerivedTable:
    """Resolve `query` without adding its inputs and unresolved references to the statement."""
    context = scope.context
    outer_inputs = context.inputs
    outer_unresolved = context.unresolved
    context.inputs = set()
    context.unresolved = {}
    table = DerivedTable(resolve_query(query, scope), frozenset(context.inputs), tuple(context.unresolved.items()))
    context.inputs = outer_inputs
    context.unresolved = outer_unresolved
    return table


def _sort_ctes(clause: tree.WithClause) -> list[tree.Cte]:
    """Sort the CTEs of `clause` in dependency order, since under RECURSIVE a CTE may reference a later one."""
    unvisited = {cte.name: cte for cte in clause.ctes}
    sorted_ctes = []
    for root in clause.ctes:
        stack = [unvisited.pop(root.name)] if root.name in unvisited else []
        while stack:
            dependency = next((name for name in stack[-1].table_names if name in unvisited), None)
            if dependency is None:
                sorted_ctes.append(stack.pop())
            else:
                stack.append(unvisited.pop(dependency))
    return sorted_ctes


def _resolve_recursive_cte(cte: tree.Cte, scope: QueryScope) -> DerivedTable:
    """Resolve the base term of `cte`, then iterate until its sources reach a fixed point."""
    if cte.name not in cte.table_names:
        return _resolve_derived_table(cte.query, scope)
    base_query = cte.query
    while isinstance(base_query.first, Query) and not base_query.steps and not base_query.ctes:
        base_query = base_query.first
    scope.ctes[cte.name] = DerivedTable(Relation(UNKNOWN_ROW))
    result = _resolve_derived_table(base_query._replace(steps=[]), scope)
    while True:
        scope.context.session.consume_budget(cte.token_count)
        scope.ctes[cte.name] = previous = DerivedTable(result.relation)
        result = _resolve_derived_table(cte.query, scope)
        if result.relation == previous.relation:
            return result


def _resolve_select(select: Select, scope: QueryScope) -> Relation:
    """Resolve `select` in `scope`, which contains the tables of its FROM clause."""
    context = scope.context
    row_sources = scope.row_sources
    scope.windows = select.windows
    scope.unscanned_select = select
    scope.is_map_lookup = correlation.is_map_lookup(select)
    row_sources |= expressions.get_indirect_sources(select.where, scope, "FILTER")
    scope.active_select = select
    entries: list[RowEntry] = []
    for item in select.items:
        previous_aggregate_count = context.aggregate_count
        item_entries = resolve_select_item(item, scope)
        entries += item_entries
        if select.group_all and context.aggregate_count == previous_aggregate_count:
            for entry in item_entries:
                row_sources |= make_indirect_sources(entry.value, "GROUP_BY")
    scope.active_select = None
    row = SqlRow(entries)
    if select.groups or select.filters or select.order:
        if any(isinstance(item, Star) and item.operand == tree.QueryParameter(PLACEHOLDER) for item in select.items):
            scope.table_rows.append(UNKNOWN_ROW)  # Any name may be an alias in a select list built at run time.
        scope.select_aliases = {key: value for key, value in row.values_by_name.items() if value is not None}
        for group_key in select.groups:
            _add_key_sources(group_key.expression, row, scope, "GROUP_BY")
        for condition in select.filters:
            row_sources |= expressions.get_indirect_sources(condition, scope, "FILTER")
        for sort_key in select.order:
            _add_key_sources(sort_key, row, scope, "SORT")
    if select.select_as is None:
        return Relation(row, frozenset(row_sources))
    value = make_struct(row) if select.select_as == "STRUCT" or len(entries) != 1 else entries[0].value
    return Relation(expand_fields(value), frozenset(row_sources), value)


def _add_key_sources(key: tree.Expression, row: SqlRow, scope: QueryScope, subtype: str) -> None:
    """Add the sources of `key` to `scope.row_sources`. A grouping or sort key may be an ordinal into `row`."""
    column = _find_column_by_ordinal(key, row) if subtype != "FILTER" else None
    if column:
        scope.row_sources |= make_indirect_sources(column.value, subtype)
    else:
        scope.row_sources |= expressions.get_indirect_sources(key, scope, subtype)


def _find_column_by_ordinal(key: tree.Expression, row: SqlRow) -> RowEntry | None:
    """Return the column of `row` at the 1-based position `key`, or None if `key` is not a certain position."""
    position = expressions.parse_integer_literal(key) or 0
    if not 0 < position <= len(row.entries):
        return None
    if any(entry.is_interleaved or entry in row.entries[:position] for entry in row.unknown_columns):
        return None
    return row.entries[position - 1]


def _resolve_group_keys(keys: list[SelectItem], scope: QueryScope) -> list[RowEntry]:
    """Return the grouping columns of the pipe operator AGGREGATE.

    An ordinal refers to an input column.
    """
    columns: list[RowEntry] = []
    for key in keys:
        column = _find_column_by_ordinal(key.expression, scope.row)
        if column is None:
            column = resolve_select_item(key, scope)[0]
        elif key.alias:
            column = KnownColumn(key.alias, column.value)
        columns.append(column)
    return columns


def resolve_select_item(item: SelectItem | Star, scope: QueryScope) -> Sequence[RowEntry]:
    """Return the columns that `item` produces."""
    context = scope.context
    if isinstance(item, SelectItem):
        scope.current_expression = item.expression
        name = item.alias or tree.get_implicit_name(item.expression)
        value = context.add_marker(item, expressions.evaluate_expression(item.expression, scope))
        return [tuple.__new__(KnownColumn, (name, value))]
    if item.operand is None:
        row = scope.row
    else:
        if isinstance(item.operand, tree.NameRef):
            value = scope.resolve_star_operand(item.operand.path, item.operand.line)
        else:
            value = expressions.evaluate_expression(item.operand, scope)
        row = expand_fields(value if value.row or value.type is None else SqlValue(value.sources))
    context.session.consume_budget(len(row.entries) // 100 + len(row.unknown_columns) // 2)
    for name in (*item.except_names, *(replacement.alias or "" for replacement in item.replacements)):
        if name.lower() not in row.values_by_name and not row.unknown_columns:
            context.add_missing_column(name, line=item.line)
    if not context.in_external_routine:
        context.star_lines.update(
            (source[:2], item.line) for entry in row.unknown_columns for source in entry.value.untyped_sources
        )
    if item.except_names:
        row = SqlRow(row.exclude_columns(item.except_names))
    if item.replacements:
        replacements = [
            KnownColumn(
                entry.alias, context.add_marker(entry, expressions.evaluate_expression(entry.expression, scope))
            )
            for entry in item.replacements
        ]
        row = row.replace_columns({(column.name or "").lower(): column for column in replacements})
    return row.entries


def resolve_select_items(items: Sequence[SelectItem | Star], scope: QueryScope) -> list[RowEntry]:
    return [entry for item in items for entry in resolve_select_item(item, scope)]


def apply_step(step: tree.QueryStep, scope: QueryScope) -> QueryScope:
    """Apply a pipe operator or table operator to `scope`, and return the resulting scope."""
    outer_scope = scope.parent or scope
    match step:
        case tree.FilterOrSortStep(subtype, keys):
            for key in keys:
                _add_key_sources(key, scope.row, scope, subtype)
        case tree.Join():
            tables.apply_join(step, scope)
        case tree.ExtendStep(items, windows):
            scope.windows = windows
            scope.table_rows = [SqlRow([*scope.row.entries, *resolve_select_items(items, scope)])]
            scope.value = None
        case tree.SetOrDropStep(star):
            changed_names = {name.lower() for name in star.except_names} | {
                (item.alias or "").lower() for item in star.replacements
            }
            if any((column.name or "").lower() in changed_names for column, _ in scope.value_tables):
                scope.value = None
                scope.table_rows = [scope.relation.row]
            scope.table_rows = [SqlRow(resolve_select_item(star, scope))]
            scope.value = None
            for name in changed_names:
                scope.range_variables.pop(name, None)
        case tree.RenameStep(names):
            replacements = {
                old_name.lower(): KnownColumn(new_name, scope.resolve_path((old_name,)))
                for old_name, new_name in names.items()
            }
            scope.table_rows = [scope.row.replace_columns(replacements)]
            scope.value = None
        case tree.WithClause():
            scope.parent = _resolve_with_clause(step, outer_scope)
            scope.ctes = scope.parent.ctes
        case tree.AliasStep(name):
            return tables.create_subquery_scope(scope, name, outer_scope)
        case _:
            return tables.create_table_scope(_resolve_step_relation(step, scope, outer_scope), None, outer_scope)
    return scope


def _resolve_step_relation(step: tree.QueryStep, scope: QueryScope, outer_scope: QueryScope) -> Relation:
    """Resolve a `step` that produces a new table, in which the earlier table aliases are not visible."""
    match step:
        case Select():
            return _resolve_select(step, scope)
        case tree.AggregateStep(items, groups, has_grouping_sets):
            keys = _resolve_group_keys(groups, scope)
            if has_grouping_sets:  # A key that is in several sets produces one column.
                keys = list(dict.fromkeys(keys))
            return reshaping.build_grouped_relation(keys, resolve_select_items(items, scope), scope)
        case tree.PivotStep():
            return reshaping.resolve_pivot(step, scope)
        case tree.UnpivotStep():
            return reshaping.resolve_unpivot(step, scope)
        case tree.MatchRecognizeStep():
            return reshaping.resolve_match_recognize(step, scope)
        case tree.TableFunctionCall():
            return table_functions.resolve_table_function(step, outer_scope, scope.relation)
    raise AssertionError(step)
