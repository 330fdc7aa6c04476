"""Decide whether a name in a subquery belongs to its own table, of unknown schema, or to an outer table."""

from bq_lineage.sql.parsing.tree import (
    Constant,
    Expression,
    FunctionCall,
    NamePath,
    NameRef,
    Operation,
    Select,
    SelectItem,
    Unnest,
    find_name_refs,
    walk_expression,
)
from bq_lineage.sql.resolving.builtins import AGGREGATE_FUNCTIONS


def find_outer_references(item: Expression, select: Select) -> set[int]:
    """Return the `id` of the path of each name in `item`, a select item of `select`, that must be an outer reference.

    In an item that has an aggregate and no GROUP BY, a column of the query's own table is valid only in an aggregate.
    """
    if select.groups or select.group_all:
        return set()
    calls = [node for node in walk_expression(item) if isinstance(node, FunctionCall) and not node.function.window]
    if not any(call.function.name in AGGREGATE_FUNCTIONS for call in calls):
        return set()
    # A function with a qualified name may be a user-defined aggregate.
    aggregates = (call for call in calls if call.function.name in AGGREGATE_FUNCTIONS or call.function.path[1:])
    aggregated_ids = {id(name.path) for call in aggregates for name in find_name_refs(call)}
    return {id(name.path) for name in find_name_refs(item)} - aggregated_ids


def find_aggregated_paths(select: Select) -> set[NamePath]:
    """Return each name that is the only argument of an aggregate in the select list of `select`."""
    return {
        node.arguments[0].path
        for item in select.items
        if isinstance(item, SelectItem)
        for node in walk_expression(item.expression)
        if isinstance(node, FunctionCall) and node.function.name in AGGREGATE_FUNCTIONS
        if len(node.arguments) == 1 and isinstance(node.arguments[0], NameRef)
    }


def is_map_lookup(select: Select) -> bool:
    """Return whether `select` has the form `... FROM UNNEST(array) WHERE key = 'constant'`.

    BigQuery represents a map as an array of structs with the fields `key` and `value`.
    """
    joins = select.source.joins if select.source else []
    if len(joins) != 1 or not isinstance(joins[0].item.source, Unnest) or select.where is None:
        return False
    for node in walk_expression(select.where):
        match node:
            case Operation("COMPARISON", [NameRef((name,)), Constant("STRING"), *_]) if name.lower() == "key":
                return True
    return False
