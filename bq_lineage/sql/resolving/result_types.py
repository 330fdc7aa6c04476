"""Infer the result types of operators and built-in functions. The SQL is assumed to be valid."""

from collections.abc import Sequence
from functools import lru_cache

from bq_lineage.sql.parsing.operators import UNARY_OPERATOR
from bq_lineage.sql.parsing.tree import (
    Constant,
    Expression,
    FromClause,
    FunctionCall,
    Operation,
    Query,
    Select,
    SelectItem,
    walk_expression,
)
from bq_lineage.sql.resolving import builtins
from bq_lineage.sql.resolving.values import NUMERIC_TYPES, SCALAR_TYPE, TEMPORAL_TYPES, Relation, SqlRow, SqlValue

_FLOAT_LITERAL = "FLOAT64 literal"
_DECIMAL_TYPES = frozenset(("NUMERIC", "BIGNUMERIC"))


def _is_float_literal(node: Expression) -> bool:
    if isinstance(node, Operation) and node.operators == [UNARY_OPERATOR]:
        node = node.operands[1]
    return isinstance(node, Constant) and node.type == "FLOAT64"


def coerce_float_literals(nodes: Sequence[Expression], values: list[SqlValue]) -> list[SqlValue]:
    """Return `values`, the results of `nodes`, with each FLOAT64 literal as NUMERIC if any value is a decimal."""
    types = [value.type for value in values]
    if "FLOAT64" not in types or _DECIMAL_TYPES.isdisjoint(types):
        return values
    return [
        value._replace(type="NUMERIC") if _is_float_literal(node) else value
        for node, value in zip(nodes, values, strict=True)
    ]


def coerce_literal_columns(
    queries: Sequence[Query | Select | FromClause | None], relations: Sequence[Relation]
) -> list[Relation]:
    """Apply `coerce_float_literals` to each column of `relations`, the operands of a set operation by position.

    `queries` has the syntax node of each operand. Only the items of a `Select` can be literals.
    """
    decimal_indexes = {
        index
        for relation in relations
        for index, entry in enumerate(relation.row.entries)
        if entry.value.type in _DECIMAL_TYPES and not relation.row.unknown_columns
    }
    if not decimal_indexes:
        return list(relations)
    results = []
    for query, relation in zip(queries, relations, strict=True):
        entries = list(relation.row.entries)
        for index in decimal_indexes.intersection(_find_float_literal_columns(query)):
            entries[index] = entries[index]._replace(value=SqlValue(type="NUMERIC"))
        results.append(relation._replace(row=SqlRow(entries)))
    return results


def _find_float_literal_columns(query: Query | Select | FromClause | None) -> list[int]:
    """Return the indexes of the columns of `query` that are FLOAT64 literals and are certain to be coercible.

    A literal is no longer coercible once a clause has processed the select list.
    """
    while isinstance(query, Query) and not (query.steps or query.ctes):
        query = query.first
    if not isinstance(query, Select) or query.select_as or query.is_distinct:
        return []
    if query.groups or query.group_all or query.filters or query.order:
        return []
    items = [item.expression for item in query.items if isinstance(item, SelectItem)]
    indexes = [index for index, item in enumerate(items) if _is_float_literal(item)]
    nodes = (node for item in items for node in walk_expression(item))
    if not indexes or any(isinstance(node, FunctionCall) and node.function.window for node in nodes):
        return []
    return indexes if len(items) == len(query.items) else []  # A star shifts the later columns.


@lru_cache(maxsize=1024)
def _get_numeric_supertype(types: tuple[str | None, ...]) -> str:
    """Return the widest of the numeric `types`, or `SCALAR_TYPE` if one of them is unknown or not numeric."""
    distinct_types = {"INT64" if name == "NULL" else name for name in types}
    if _FLOAT_LITERAL in distinct_types:
        distinct_types.remove(_FLOAT_LITERAL)
        distinct_types.add("FLOAT64" if distinct_types.isdisjoint(_DECIMAL_TYPES) else "NUMERIC")
    if not distinct_types or not distinct_types.issubset(NUMERIC_TYPES):
        return SCALAR_TYPE
    return next(name for name in reversed(NUMERIC_TYPES) if name in distinct_types)


def infer_string_type(types: Sequence[str | None]) -> str:
    """Return BYTES or STRING for an operation that converts operands of the given `types` to one of those two."""
    if "BYTES" in types:
        return "BYTES"
    return "STRING" if all(types) or any(name and name != "NULL" for name in types) else SCALAR_TYPE


@lru_cache(maxsize=1024)
def _infer_binary_type(left: str | None, operator: str, right: str | None) -> str:
    types = (left, right)
    if operator == "||":
        return infer_string_type(types)
    if numeric_type := _get_numeric_supertype(types):
        return "FLOAT64" if operator == "/" and numeric_type == "INT64" else numeric_type
    if not (left and right) or "NULL" in types or "STRING" in types:
        return SCALAR_TYPE
    temporal_types = [name for name in types if name in TEMPORAL_TYPES]
    if len(temporal_types) != 1:
        return "INTERVAL"
    return "DATETIME" if temporal_types == ["DATE"] and "INTERVAL" in types else temporal_types[0] or SCALAR_TYPE


def infer_arithmetic_type(operation: Operation, operands: Sequence[SqlValue]) -> str:
    """Return the type of `operation`, a chain of arithmetic, bitwise and concatenation operators on `operands`."""
    if len(operands) == 2 and operation.operators[0] in ("+", "-", "*", "/", "||"):  # Fast path for one operator.
        left_type, right_type = operands[0].type, operands[1].type
        if "FLOAT64" not in (left_type, right_type):
            return _infer_binary_type(left_type, operation.operators[0], right_type)
    sum_type = product_type = None
    sum_operator = product_operator = ""
    for node, operand, next_operator in zip(operation.operands, operands, [*operation.operators, ""], strict=True):
        if next_operator == UNARY_OPERATOR:  # The operand is the placeholder before a prefix operator.
            continue
        type_name = _FLOAT_LITERAL if operand.type == "FLOAT64" and _is_float_literal(node) else operand.type
        product_type = _infer_binary_type(product_type, product_operator, type_name) if product_operator else type_name
        product_operator = next_operator if next_operator in ("*", "/", "||") else ""
        if not product_operator:
            sum_type = _infer_binary_type(sum_type, sum_operator, product_type) if sum_operator else product_type
            if next_operator not in ("+", "-"):  # A bitwise operator returns the type of its left operand.
                break
            sum_operator = next_operator
    if sum_type == "NULL":
        return "INT64" if operation.operators == [UNARY_OPERATOR] else SCALAR_TYPE
    return "FLOAT64" if sum_type == _FLOAT_LITERAL else sum_type or SCALAR_TYPE


def infer_return_type(name: str, nodes: Sequence[Expression], arguments: list[SqlValue]) -> str | None:
    """Return the type, or the element type, of the built-in function `name` whose type depends on its `arguments`.

    Return None if the result may be a struct.
    """
    rule = builtins.RETURN_TYPE_RULES.get(name)
    if rule is None or not arguments:
        return (
            None
            if name.startswith(("ML.", "AI.", "OBJ.")) or name in builtins.UNTYPED_STRUCT_FUNCTIONS
            else SCALAR_TYPE
        )
    first_type = arguments[0].type or SCALAR_TYPE
    if rule == "string":
        if first_type == "STRING":
            return first_type
        types = [argument.type for argument in arguments]
        return infer_string_type(
            types if name == "CONCAT" else [first_type, *(t for t in types if t in ("STRING", "BYTES"))]
        )
    if rule == "json":
        return "STRING" if first_type == "NULL" else first_type
    if rule == "temporal":
        function_type = name.partition("_")[0]
        if first_type in ("STRING", "NULL"):
            return function_type
        return "DATETIME" if first_type == "DATE" != function_type and not name.endswith("BUCKET") else first_type
    if first_type in ("INTERVAL", "BYTES"):
        return first_type
    if name == "PERCENTILE_CONT" and first_type and not all(argument.type in _DECIMAL_TYPES for argument in arguments):
        return "FLOAT64" if all(argument.type for argument in arguments) else SCALAR_TYPE
    operands = arguments[:1] if name in ("ROUND", "TRUNC") else coerce_float_literals(nodes, arguments)
    numeric_type = _get_numeric_supertype(tuple([operand.type for operand in operands]))
    if rule == "fractional" and numeric_type == "INT64":
        return "NUMERIC" if name == "ROUND" and arguments[2:] else "FLOAT64"
    return numeric_type
