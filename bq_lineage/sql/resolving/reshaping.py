"""Resolve the operators that reshape whole tables: set operations, PIVOT, UNPIVOT and MATCH_RECOGNIZE."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Context, Decimal

from bq_lineage.sql.parsing.string_literals import decode_literal
from bq_lineage.sql.parsing.tokens import has_placeholder
from bq_lineage.sql.parsing.tree import (
    ZERO,
    Constant,
    Expression,
    MatchRecognizeStep,
    NameRef,
    Operation,
    PivotStep,
    SelectItem,
    SetOperation,
    Subquery,
    UnpivotStep,
    walk_expression,
)
from bq_lineage.sql.resolving import expressions, queries
from bq_lineage.sql.resolving.scope import QueryScope, StatementContext, find_column
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    NULL_VALUE,
    UNKNOWN_ROW,
    UNKNOWN_VALUE,
    UNRESOLVED_VALUE,
    KnownColumn,
    Relation,
    RowEntry,
    SqlRow,
    SqlValue,
    UnknownColumns,
    add_sources,
    expand_fields,
    get_all_sources,
    make_indirect_sources,
    make_struct,
    merge_rows_by_position,
    merge_values,
    widen_row,
    widen_value,
)

_NO_NAME_PATTERN = re.compile("(?!)")
_DATE_PATTERN = re.compile(r"([0-9]{1,4})-([0-9]{1,2})-([0-9]{1,2})")
_HEX_PATTERN = re.compile(r"-?0[xX][0-9a-fA-F]{1,16}")
_DECIMAL_PATTERN = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?")


def resolve_set_operation(
    operation: SetOperation, first: Relation, others: list[Relation], context: StatementContext
) -> Relation:
    """Return the UNION, INTERSECT or EXCEPT of `first` and `others`."""
    _check_set_operation_columns(operation, [first, *others], context)
    row_sources = first.row_sources.union(*(other.row_sources for other in others))
    if operation.operator == "EXCEPT":  # The other queries only remove rows.
        row_sources = row_sources.union(*(make_indirect_sources(make_struct(other.row), "FILTER") for other in others))
        if operation.column_matching is None:
            if first.value is None:
                return Relation(widen_row(first.row, [other.row for other in others]), row_sources)
            other_values = [_get_row_value(other) or other.row.entries[0].value for other in others]
            first_value = widen_value(first.value, other_values)
            return Relation(expand_fields(first_value), row_sources, first_value)
    relations = [first, *others]
    rows = [relation.row for relation in relations]
    if operation.column_matching is not None:
        return Relation(_merge_rows_by_name(operation, rows, context), row_sources)
    values = [value for relation in relations if (value := _get_row_value(relation)) is not None]
    if len(values) == len(relations) and any(relation.value for relation in relations):
        value = merge_values(values)
        if first.value is None:  # The first query determines whether the result is a value table.
            return Relation(SqlRow([first.row.entries[0]._replace(value=value)]), row_sources)
        return Relation(expand_fields(value), row_sources, value)
    merged_row, all_matched = merge_rows_by_position(rows)
    if not all_matched and any(row.unknown_columns for row in rows):
        context.add_unresolved(
            f"The columns of {operation.operator} cannot be matched by position: some columns are unknown"
        )
    return Relation(merged_row, row_sources)


def _check_set_operation_columns(operation: SetOperation, relations: list[Relation], context: StatementContext) -> None:
    """Report an error if the known columns of `relations` do not match as `operation` requires."""
    known_relations = [relation for relation in relations if relation.value or not relation.row.unknown_columns]
    if operation.column_matching is None:
        if len({1 if relation.value else len(relation.row.entries) for relation in known_relations}) > 1:
            message = f"The columns of {operation.operator} cannot be matched by position: the column counts differ"
            context.add_unresolved(message, is_error=True)
    elif operation.column_matching == "STRICT" or (operation.column_matching == "INNER" and operation.names):
        rows = [relation.row for relation in known_relations if not relation.row.unknown_columns]
        names = operation.names or [name for row in rows for name, _ in row.known_columns if name]
        for name in dict.fromkeys(names):
            if not all(name.lower() in row.values_by_name for row in rows):
                context.add_missing_column(name, f"A query of {operation.operator} has no column")


def _get_row_value(relation: Relation) -> SqlValue | None:
    """Return the value of each row of `relation` when it is combined with a value table.

    A relation whose only column is a struct is treated as a value table of that struct.
    """
    entries = relation.row.entries
    column = entries[0].value if len(entries) == 1 and isinstance(entries[0], KnownColumn) else None
    return relation.value or (column if column and column.row and not column.repeated else None)


def _merge_rows_by_name(operation: SetOperation, rows: list[SqlRow], context: StatementContext) -> SqlRow:
    """Return the result row of a set operation with BY NAME or CORRESPONDING."""
    mode = operation.column_matching
    # Under STRICT, every query has every column. Otherwise a query with unknown columns may or may not have a column.
    all_have_columns = mode == "STRICT" or (mode == "INNER" and bool(operation.names))
    if not all_have_columns and any(row.unknown_columns for row in rows):
        context.add_unresolved(f"The columns of {operation.operator} cannot be matched by name: some are unknown")
    name_rows = rows if mode == "FULL" or (mode == "STRICT" and rows[0].unknown_columns) else rows[:1]
    names = operation.names or [name for row in name_rows for name, _ in row.known_columns if name]
    spellings = {name.lower(): name for name in reversed(names)}
    source_rows = rows[:1] if operation.operator == "EXCEPT" else rows
    entries: list[RowEntry] = []
    for key in dict.fromkeys(name.lower() for name in names):
        if mode == "INNER" and not all_have_columns and not all(key in row.values_by_name for row in rows):
            continue
        values = [
            find_column(row, spellings[key], context) or NULL_VALUE
            for row in source_rows
            if all_have_columns or key in row.values_by_name
        ]
        value = merge_values(values or [NULL_VALUE])
        if other_rows := rows[len(source_rows) :]:
            value = widen_value(value, [row.values_by_name.get(key) or _get_absent_value(row) for row in other_rows])
        if any(row.unknown_columns and key not in row.values_by_name for row in rows) and not all_have_columns:
            value = merge_values([value, UNRESOLVED_VALUE])
        entries.append(KnownColumn(spellings[key], value))
    if not operation.names and any(row.unknown_columns for row in (name_rows if mode != "INNER" else rows)):
        if all_have_columns and not all(row.unknown_columns for row in rows):
            # The names are all known, but their order is that of the first query.
            order_marker = UnknownColumns(UNKNOWN_VALUE, is_interleaved=True, name_pattern=_NO_NAME_PATTERN)
            return SqlRow([*entries, order_marker] if rows[0].unknown_columns else entries)
        unknown_values = [
            row.unknown_columns[0].value for row in source_rows if all_have_columns and len(row.unknown_columns) == 1
        ]
        unknown_value = merge_values(
            unknown_values if len(unknown_values) == len(source_rows) else [*unknown_values, UNRESOLVED_VALUE]
        )
        entries.append(UnknownColumns(unknown_value, frozenset(spellings), is_interleaved=True))
    return SqlRow(entries)


def _get_absent_value(row: SqlRow) -> SqlValue:
    """Return the value that a set operation uses for a name that is not a known column of `row`."""
    return UNKNOWN_VALUE if row.unknown_columns else NULL_VALUE


def build_grouped_relation(keys: Sequence[RowEntry], aggregates: Sequence[RowEntry], scope: QueryScope) -> Relation:
    """Return the relation that results from grouping the rows of `scope` by `keys`."""
    key_sources = (make_indirect_sources(key.value, "GROUP_BY") for key in keys)
    return Relation(SqlRow([*keys, *aggregates]), frozenset(scope.row_sources).union(*key_sources))


def resolve_pivot(step: PivotStep, scope: QueryScope) -> Relation:
    """Resolve a PIVOT, which groups by every input column that its key and aggregates do not reference."""
    scope.context.session.is_literal_dependent = True
    key_value = expressions.evaluate_expression(step.key, scope)
    key_sources = make_indirect_sources(key_value, "CONDITIONAL")
    aggregates = [
        (item.alias, add_sources(queries.resolve_select_item(item, scope)[0].value, key_sources))
        for item in step.aggregates
    ]
    columns: list[RowEntry] = []
    for item in step.values:
        for prefix, value in aggregates:
            name = _get_pivot_column_name(item, prefix, key_value.type)
            if name is None or has_placeholder(name):
                name = None
                scope.context.add_unresolved("No column name can be derived from a PIVOT value: add an alias")
            columns.append(KnownColumn(name, value) if name else UnknownColumns(UNRESOLVED_VALUE))
    return build_grouped_relation(_find_pivot_group_keys(step, scope), columns, scope)


def _find_pivot_group_keys(step: PivotStep, scope: QueryScope) -> list[RowEntry]:
    """Return the columns of `scope` that the key and the aggregates of `step` do not reference."""
    roots = (step.key, *(aggregate.expression for aggregate in step.aggregates))
    nodes = [node for root in roots for node in walk_expression(root)]
    if any(isinstance(node, Subquery) for node in nodes):
        scope.context.add_unresolved("The grouping columns of a PIVOT that contains a subquery are not known")
        return list(UNKNOWN_ROW.entries)
    aliases = scope.range_variables.keys() - scope.weak_aliases
    paths = [node.path[node.path[0].lower() in aliases :] for node in nodes if isinstance(node, NameRef)]
    if not all(paths):  # An empty path is the whole row.
        return []
    names = [path[0] for path in paths]
    return scope.row.exclude_columns(names) if scope.is_from_subquery else _exclude_columns_and_copies(names, scope)


def _exclude_columns_and_copies(names: list[str], scope: QueryScope) -> list[RowEntry]:
    """Return the columns of `scope` without `names`, and report each remaining column that is a copy of one of them.

    PIVOT and UNPIVOT also remove such a copy, depending on how the query that made it is planned.
    """
    values = [value for name in names if (value := find_column(scope.row, name, scope.context))]
    entries = scope.row.exclude_columns(names)
    certain_entries = [entry for entry in entries if not any(_is_copy(entry.value, value) for value in values)]
    if len(certain_entries) == len(entries):
        return entries
    scope.context.add_unresolved("PIVOT or UNPIVOT may remove a column that is a copy of one that it reads")
    return [*certain_entries, UnknownColumns(UNRESOLVED_VALUE, is_interleaved=True)]


def _is_copy(value: SqlValue, original: SqlValue) -> bool:
    sources = get_all_sources(original) if value == original else NO_SOURCES
    is_unchanged = value is original or all(source.subtype == "IDENTITY" for source in sources)
    return is_unchanged and any(source.field for source in sources)


def _get_pivot_column_name(item: SelectItem, prefix: str | None, key_type: str | None) -> str | None:
    """Return BigQuery's column name for the pivot value `item`. `prefix` is the aggregate's alias."""
    name = item.alias or _format_pivot_value(item.expression, key_type, has_prefix=bool(prefix))
    return f"{prefix}_{name}" if prefix and name else name


def _format_pivot_value(node: Expression, key_type: str | None, *, has_prefix: bool) -> str | None:
    """Return the part of a column name for the constant `node`, coerced to `key_type`, or None if it is not known."""
    sign = ""
    if isinstance(node, Operation) and node.operands[:-1] == [ZERO]:
        node = node.operands[-1]
        sign = "-"
    if not isinstance(node, Constant):
        return None
    if node.type in ("NULL", "BOOL"):
        return "NULL" if node.type == "NULL" else "TRUE" if node.token_texts else "FALSE"
    text = sign + decode_literal(node)
    date_match = _DATE_PATTERN.fullmatch(text)
    if date_match and "DATE" in (node.type, key_type):
        name = "{:0>4}_{:0>2}_{:0>2}".format(*date_match.groups())
    elif node.type == "STRING":
        if date_match and not key_type:  # The name depends on whether the key is a date or a string.
            return None
        return text or "_" * has_prefix + "empty_string_value"
    elif _HEX_PATTERN.fullmatch(text):
        name = str(int(text, 16))
    elif _DECIMAL_PATTERN.fullmatch(text):
        name = format(Decimal(text).normalize(Context(prec=len(text))), "f")
    else:
        return None
    name = name.replace("-", "minus_").replace(".", "_point_")
    return f"_{name}" if name[0].isdigit() and not has_prefix else name


def resolve_unpivot(step: UnpivotStep, scope: QueryScope) -> Relation:
    values_by_column = zip(*([scope.resolve_path(path) for path in group] for group in step.groups), strict=True)
    value_columns = [
        KnownColumn(name, merge_values(values)) for name, values in zip(step.values, values_by_column, strict=False)
    ]
    other_columns = _exclude_columns_and_copies([path[-1] for group in step.groups for path in group], scope)
    label_column = KnownColumn(step.label, SqlValue(type=step.label_type))
    return Relation(SqlRow([*other_columns, *value_columns, label_column]), frozenset(scope.row_sources))


def resolve_match_recognize(step: MatchRecognizeStep, scope: QueryScope) -> Relation:
    keys = queries.resolve_select_items(step.partitions, scope)
    scope.range_variables.update({name.lower(): make_struct(scope.row) for name, _ in step.definitions})
    scope.row_sources |= NO_SOURCES.union(
        *(expressions.get_indirect_sources(key, scope, "SORT") for key in step.order),
        *(expressions.get_indirect_sources(condition, scope, "FILTER") for _, condition in step.definitions),
    )
    return build_grouped_relation(keys, queries.resolve_select_items(step.measures, scope), scope)
