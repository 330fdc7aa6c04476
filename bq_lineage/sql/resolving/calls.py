"""Evaluate a call to a constructor, a built-in function or a user-defined function."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from bq_lineage.model import ColumnSource
from bq_lineage.sql.limits import SqlAnalysisError
from bq_lineage.sql.parsing.statements import Statement
from bq_lineage.sql.parsing.tree import (
    Expression,
    FunctionSpec,
    Lambda,
    Query,
    WindowSpec,
    find_name_refs,
    get_field_names,
)
from bq_lineage.sql.parsing.types import parse_field
from bq_lineage.sql.resolving import builtins, expressions
from bq_lineage.sql.resolving.result_types import coerce_float_literals, infer_return_type
from bq_lineage.sql.resolving.schemas import build_typed_value
from bq_lineage.sql.resolving.scope import QueryScope, StatementContext
from bq_lineage.sql.resolving.session import ResolvedRoutine
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    NULL_VALUE,
    UNKNOWN_VALUE,
    KnownColumn,
    SqlRow,
    SqlValue,
    add_sources,
    coerce_value,
    derive_sources,
    derive_value,
    get_array_element,
    make_array,
    make_indirect_sources,
    make_struct,
    merge_values,
    transform_value,
    widen_value,
)


def evaluate_call(function: FunctionSpec, argument_nodes: list[Expression], scope: QueryScope) -> SqlValue:
    context = scope.context
    name = function.name
    if name == "WITH":
        return _evaluate_with_expression(function, argument_nodes, scope)
    keyword_index = builtins.KEYWORD_ARGUMENT_INDEXES.get(name)
    arguments: list[SqlValue] = []
    for index, node in enumerate(argument_nodes):
        if isinstance(node, Lambda):
            arguments.append(evaluate_lambda(node, arguments[0] if arguments else UNKNOWN_VALUE, scope))
        elif index != keyword_index:
            arguments.append(expressions.evaluate_expression(node, scope))
    path = function.path
    is_builtin = len(path) < 2 or (len(path) == 2 and path[0].upper() in builtins.NAMESPACES)
    routine = None
    routines = context.session.state.routines
    if len(path) > 1 or (routines and name.lower() in routines):
        routine = context.session.find_routine(path, is_builtin=is_builtin)
    if routine or not is_builtin:
        value = _evaluate_user_function(routine, function, arguments, context)
    elif name == "STRUCT":
        value = make_struct(SqlRow(map(KnownColumn, get_field_names(function, argument_nodes), arguments)))
    elif name == "ARRAY_ZIP" and not any(isinstance(node, Lambda) for node in argument_nodes):
        value = _evaluate_array_zip(function, argument_nodes, arguments)
    else:
        value = _evaluate_builtin(name, argument_nodes, arguments, context)
    if function.type is not None:
        value = coerce_value(value, build_typed_value(function.type), splits_untyped=True)
    for subtype, key in function.modifier_keys:
        value = add_sources(value, expressions.get_indirect_sources(key, scope, subtype))
    if function.window is None:
        return value
    context.aggregate_count += 1
    return add_sources(value, _get_window_sources(function.window, scope))


def _evaluate_array_zip(
    function: FunctionSpec, argument_nodes: list[Expression], arguments: list[SqlValue]
) -> SqlValue:
    row = SqlRow(
        KnownColumn(name, get_array_element(array))
        for name, array in zip(get_field_names(function, argument_nodes), arguments, strict=True)
        if array.repeated or array.untyped_sources
    )
    return make_array(transform_value(make_struct(row), "TRANSFORMATION"))


def _evaluate_builtin(
    name: str, nodes: list[Expression], arguments: list[SqlValue], context: StatementContext
) -> SqlValue:
    subtype = "TRANSFORMATION"
    if name in builtins.AGGREGATE_FUNCTIONS:
        subtype = "AGGREGATION"
        context.aggregate_count += 1
    if name in builtins.SELECTOR_FUNCTIONS:
        value = _evaluate_selector(name, nodes, arguments, subtype)
    elif name in ("APPROX_TOP_COUNT", "APPROX_TOP_SUM") and arguments[1:]:
        measure = KnownColumn("count", derive_value(arguments[:1], "INT64", subtype, masking=True))
        if name == "APPROX_TOP_SUM":
            sum_type = infer_return_type("SUM", nodes[1:2], arguments[1:2])
            measure = KnownColumn("sum", derive_value(arguments[1:2], sum_type, subtype))
        value = make_struct(SqlRow([KnownColumn("value", transform_value(arguments[0], subtype)), measure]))
    elif name in ("CAST", "SAFE_CAST") and arguments and arguments[0].row is not None:
        return transform_value(arguments[0], subtype)
    else:
        masking = name in builtins.MASKING_FUNCTIONS
        if name in builtins.RETURN_TYPES:
            template = _build_result_template(builtins.RETURN_TYPES[name])
            return tuple.__new__(SqlValue, (derive_sources(arguments, subtype, masking), *template[1:]))
        value = derive_value(arguments, infer_return_type(name, nodes, arguments), subtype, masking)
    if name in builtins.ARRAY_RESULT_FUNCTIONS:
        return make_array(value)
    if name in builtins.ELEMENT_RESULT_FUNCTIONS:
        return get_array_element(value)
    return value


@cache
def _build_result_template(type_name: str) -> SqlValue:
    return build_typed_value(parse_field("", type_name))


def _evaluate_selector(name: str, nodes: list[Expression], arguments: list[SqlValue], subtype: str) -> SqlValue:
    """Evaluate the function `name`, which returns one of its `arguments`."""
    result_slice, indirect_subtype = builtins.SELECTOR_FUNCTIONS[name]
    results = arguments[result_slice]
    if len(results) > 1:
        results = coerce_float_literals(nodes[result_slice], results)
    value = transform_value(merge_values(results or [NULL_VALUE]), subtype)
    if name == "NULLIF" and arguments:
        first_argument, *other_arguments = coerce_float_literals(nodes, arguments)
        value = transform_value(widen_value(first_argument, other_arguments), subtype)
    if indirect_subtype:
        other_arguments = arguments.copy()
        del other_arguments[result_slice]
        indirect_sources = [
            source for argument in other_arguments for source in make_indirect_sources(argument, indirect_subtype)
        ]
        value = add_sources(value, indirect_sources)
    return value._replace(type=builtins.RETURN_TYPES[name]) if name in builtins.RETURN_TYPES else value


def _get_window_sources(window: WindowSpec, scope: QueryScope) -> set[ColumnSource]:
    """Return the sources of the keys of `window` and of the named windows that it extends."""
    sources = set[ColumnSource]()
    visited_names = set[str]()
    while True:
        # A named window is resolved once per select list, because every column may use it.
        cache = scope.context.function_results if visited_names and scope.active_select else {}
        if (scope, id(window)) not in cache:
            key_sources = (expressions.get_indirect_sources(key, scope, "WINDOW") for key in window.keys)
            cache[scope, id(window)] = SqlValue(NO_SOURCES.union(*key_sources)), set()
        sources |= cache[scope, id(window)][0].sources
        if window.base is None or window.base in visited_names or window.base not in scope.windows:
            return sources
        visited_names.add(window.base)
        window = scope.windows[window.base]


def _evaluate_with_expression(function: FunctionSpec, argument_nodes: list[Expression], scope: QueryScope) -> SqlValue:
    """Evaluate `WITH(a AS x, b AS y, result)`."""
    inner_scope = scope.create_child()
    inner_scope.windows = scope.windows
    value = UNKNOWN_VALUE
    for index, node in enumerate(argument_nodes):
        value = expressions.evaluate_expression(node, inner_scope)
        inner_scope.range_variables[function.aliases.get(index, "").lower()] = value
    return value


def evaluate_lambda(node: Lambda, array: SqlValue, scope: QueryScope) -> SqlValue:
    """Evaluate the lambda `node` with its parameters bound to an element of `array` and to the element's index."""
    inner_scope = scope.create_child()
    parameter_names = [name.path[0].lower() for parameter in node.parameters for name in find_name_refs(parameter)]
    arguments = (get_array_element(array), SqlValue(type="INT64"))
    inner_scope.range_variables = dict(zip(parameter_names, arguments, strict=False))
    return expressions.evaluate_expression(node.body, inner_scope)


@contextmanager
def enter_function_body(routine: ResolvedRoutine, context: StatementContext) -> Iterator[QueryScope]:
    """Yield a scope for the body of `routine`, in which the caller's tables and variables are not visible."""
    outer_variables = context.variables
    was_in_external_routine = context.in_external_routine
    context.variables = {}
    context.in_external_routine = not routine.is_local
    try:
        with context.session.enter_routine(routine):
            yield QueryScope(context)
    finally:
        context.variables = outer_variables
        context.in_external_routine = was_in_external_routine


def _evaluate_user_function(
    routine: ResolvedRoutine | None, function: FunctionSpec, arguments: list[SqlValue], context: StatementContext
) -> SqlValue:
    """Evaluate a user-defined function. If it is unknown, recursive or not SQL, all `arguments` are sources."""
    if routine is None or context.session.count_active_calls(routine):
        return derive_value(arguments, None)
    definition = routine.definition
    if definition.body is None or isinstance(definition.body, Statement | Query):
        value = derive_value(arguments, None)
    else:
        keys = (function.aliases.get(index, "").lower() or index for index in range(len(arguments)))
        value = _evaluate_function_body(routine, definition.body, tuple(zip(keys, arguments, strict=True)), context)
    context.aggregate_count += definition.kind == "aggregate"
    return coerce_value(value, build_typed_value(definition.returns)) if definition.returns else value


def _evaluate_function_body(
    routine: ResolvedRoutine,
    body: Expression,
    arguments: tuple[tuple[str | int, SqlValue], ...],
    context: StatementContext,
) -> SqlValue:
    """Evaluate the `body` of a SQL function, once per statement for each distinct call.

    `arguments` pairs each value with its parameter name or position.
    """
    cache_key = (id(routine.definition), arguments)
    if cache_key not in context.function_results:
        arguments_by_key = dict(arguments)
        outer_inputs = context.inputs
        context.inputs = set()
        try:
            with enter_function_body(routine, context) as scope:
                for index, parameter in enumerate(routine.definition.parameters):
                    argument = arguments_by_key.get(parameter.name) or arguments_by_key.get(index) or UNKNOWN_VALUE
                    if parameter.type:
                        argument = coerce_value(argument, build_typed_value(parameter.type))
                    scope.range_variables[parameter.name] = argument
                value = expressions.evaluate_expression(body, scope)
        except SqlAnalysisError as error:
            context.add_unresolved(str(error), affects_tables=True)
            value = UNKNOWN_VALUE
        context.function_results[cache_key] = (value, context.inputs)
        context.inputs = outer_inputs
    value, inputs = context.function_results[cache_key]
    context.inputs |= inputs
    return value
