"""Evaluate an expression to its sources and type."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from bq_lineage.sql.parsing.tree import (
    CaseExpression,
    Constant,
    Expression,
    FunctionCall,
    Lambda,
    MemberKey,
    NameRef,
    Operation,
    QueryParameter,
    Subquery,
    Subscript,
    TupleExpression,
    split_subscript_key,
)
from bq_lineage.sql.resolving import calls, queries
from bq_lineage.sql.resolving.result_types import coerce_float_literals, infer_arithmetic_type
from bq_lineage.sql.resolving.scope import QueryScope, resolve_field
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    UNKNOWN_VALUE,
    KnownColumn,
    SourceSet,
    SqlRow,
    SqlValue,
    add_sources,
    derive_value,
    get_array_element,
    make_array,
    make_indirect_sources,
    make_struct,
    merge_values,
    transform_value,
)


def evaluate_expression(node: Expression, scope: QueryScope) -> SqlValue:
    if type(node) is NameRef:
        return scope.resolve_path(node.path, node.line)
    if type(node) is FunctionCall:
        return calls.evaluate_call(node.function, node.arguments, scope)
    return _EVALUATORS[type(node)](node, scope)


def get_indirect_sources(node: Expression | None, scope: QueryScope, subtype: str) -> SourceSet:
    """Evaluate `node` and return its sources as INDIRECT sources of the given `subtype`."""
    return NO_SOURCES if node is None else make_indirect_sources(evaluate_expression(node, scope), subtype)


def parse_integer_literal(node: Expression) -> int | None:
    """Return the value of `node` if it is a decimal integer literal of up to 8 digits."""
    if (
        isinstance(node, Constant)
        and node.type == "INT64"
        and node.token_texts[0].isdecimal()
        and len(node.token_texts[0]) < 9
    ):
        return int(node.token_texts[0])
    return None


@cache
def _get_constant_value(type_name: str) -> SqlValue:
    return SqlValue(type=type_name)


def _evaluate_parameter(parameter: QueryParameter, scope: QueryScope) -> SqlValue:
    variable = scope.context.variables.get(str(parameter.key))
    return scope.context.read_variable(variable) if variable else UNKNOWN_VALUE


def _evaluate_operation(operation: Operation, scope: QueryScope) -> SqlValue:
    kind = operation.kind
    operands = [evaluate_expression(operand, scope) for operand in operation.operands]
    if operation.operators == ["="]:
        left, right = operands if operands[0].untyped_sources else reversed(operands)
        if left.untyped_sources and right.type not in (None, "NULL", "STRUCT"):
            scope.context.scalar_sources.add(left.untyped_sources)
    if kind in ("LOGIC", "COMPARISON"):
        return derive_value(operands, "BOOL")
    if kind == "CONCATENATION" and all(operand.repeated or operand.type in (None, "NULL") for operand in operands):
        value = transform_value(merge_values(operands), "TRANSFORMATION")  # The operands may be arrays.
        return value if value.repeated or value.type is None else value._replace(type="STRING")
    return derive_value(operands, infer_arithmetic_type(operation, operands))


def _evaluate_case(case: CaseExpression, scope: QueryScope) -> SqlValue:
    condition_sources = NO_SOURCES.union(
        *[get_indirect_sources(condition, scope, "CONDITIONAL") for condition in case.conditions]
    )
    results = [evaluate_expression(result, scope) for result in case.results]
    value = merge_values(coerce_float_literals(case.results, results))
    return add_sources(transform_value(value, "TRANSFORMATION"), condition_sources)


def _evaluate_tuple(node: TupleExpression, scope: QueryScope) -> SqlValue:
    return make_struct(SqlRow(KnownColumn(None, evaluate_expression(value, scope)) for value in node.values))


def _evaluate_subscript(subscript: Subscript, scope: QueryScope) -> SqlValue:
    value = evaluate_expression(subscript.operand, scope)
    key = subscript.key
    if isinstance(key, MemberKey):
        return resolve_field(value, key.name, scope.context)
    key_value = evaluate_expression(key, scope)
    if value.row is not None and not value.repeated and not value.row.unknown_columns:
        scope.context.session.is_literal_dependent = True
        return _get_field_by_position(value, key)
    element = derive_value([value], "JSON") if key_value.type == "STRING" else transform_value(value, "TRANSFORMATION")
    return add_sources(get_array_element(element), make_indirect_sources(key_value, "CONDITIONAL"))


def _get_field_by_position(struct: SqlValue, key: Expression) -> SqlValue:
    """Return the field of `struct` that a subscript `key` such as `OFFSET(1)` selects."""
    base_index, index_expression = split_subscript_key(key)
    fields = struct.row.known_columns if struct.row else []
    index = parse_integer_literal(index_expression)
    if index is None or not 0 <= index - base_index < len(fields):
        return transform_value(struct, "TRANSFORMATION")
    return add_sources(fields[index - base_index].value, struct.sources)


def _evaluate_subquery(subquery: Subquery, scope: QueryScope) -> SqlValue:
    outer_aggregate_count = scope.context.aggregate_count
    relation = queries.resolve_query(subquery.query, scope)
    scope.context.aggregate_count = outer_aggregate_count
    if subquery.kind == "EXISTS":
        return SqlValue(relation.row_sources, NO_SOURCES, "BOOL")
    row = relation.row
    value = relation.value or (row.entries[0].value if len(row.entries) == 1 else make_struct(row))
    if relation.value is None and row.unknown_columns and len(row.entries) == 1 and not row.unknown_columns[0].alias:
        value = derive_value([value], None)
    if subquery.kind == "ARRAY":
        value = make_array(transform_value(value, "TRANSFORMATION"))
    return add_sources(value, relation.row_sources)


_EVALUATORS: dict[type, Callable[[Any, QueryScope], SqlValue]] = {
    Constant: lambda constant, _: _get_constant_value(constant.type),
    Lambda: lambda node, scope: calls.evaluate_lambda(node, UNKNOWN_VALUE, scope),
    TupleExpression: _evaluate_tuple,
    Operation: _evaluate_operation,
    CaseExpression: _evaluate_case,
    Subscript: _evaluate_subscript,
    Subquery: _evaluate_subquery,
    QueryParameter: _evaluate_parameter,
}
