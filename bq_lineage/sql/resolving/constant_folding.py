"""Fold an expression to the constant strings that it may produce, for dynamic SQL, URIs and default datasets."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from bq_lineage.sql.limits import MAX_ARRAY_ELEMENTS, MAX_SCRIPT_CHARACTERS
from bq_lineage.sql.parsing.string_literals import decode_literal
from bq_lineage.sql.parsing.tokens import LITERAL_PLACEHOLDER, PLACEHOLDER, has_placeholder
from bq_lineage.sql.parsing.tree import (
    CaseExpression,
    Constant,
    Expression,
    FromClause,
    FromItem,
    FunctionCall,
    FunctionSpec,
    Join,
    MemberKey,
    NameRef,
    Operation,
    Query,
    QueryParameter,
    Select,
    SelectItem,
    SetOperation,
    Subquery,
    Subscript,
    TupleExpression,
    Unnest,
    find_name_refs,
    split_subscript_key,
    walk_expression,
)
from bq_lineage.sql.resolving.session import ScriptVariable, SqlSession
from bq_lineage.sql.resolving.string_values import (
    MAX_STRING_ALTERNATIVES,
    UNKNOWN_STRING,
    StringValue,
    StringValues,
    apply_function,
    assign_field_names,
    build_array,
    build_struct,
    get_distinct_texts,
    get_elements,
    get_field,
    merge_strings,
    select_element,
)
from bq_lineage.sql.resolving.values import NUMERIC_TYPES

_FORMAT_SPECIFIER_PATTERN = re.compile(r"%([-+ #'.*0-9]*)([A-Za-z%])")
_ZERO_PADDING_PATTERN = re.compile("(0[0-9])?")


def _format_text(template: str, *arguments: str) -> str:
    """Emulate FORMAT. A specifier whose output cannot be computed produces a placeholder."""
    remaining_arguments = iter(arguments)

    def expand_specifier(specifier: re.Match[str]) -> str:
        flags, conversion = specifier.groups()
        if conversion == "%":
            return "%"
        argument = next(remaining_arguments, PLACEHOLDER)
        if conversion in "st":
            return PLACEHOLDER if flags else argument
        is_known_integer = conversion in "di" and argument.isdigit() and _ZERO_PADDING_PATTERN.fullmatch(flags)
        return argument.zfill(int(flags or 0)) if is_known_integer else LITERAL_PLACEHOLDER

    estimated_length = template.count("%") * max(map(len, arguments), default=0)
    if PLACEHOLDER in template or estimated_length > MAX_SCRIPT_CHARACTERS * MAX_STRING_ALTERNATIVES:
        return PLACEHOLDER
    return _FORMAT_SPECIFIER_PATTERN.sub(expand_specifier, template)


def _replace_text(text: str, old: str = PLACEHOLDER, new: str = PLACEHOLDER, *_: str) -> str:
    if has_placeholder(old) or text.count(old) * len(new) > MAX_SCRIPT_CHARACTERS:
        return PLACEHOLDER
    return text.replace(old, new) if old else text


def _join_texts(separator: str, texts: Sequence[str]) -> str:
    is_too_long = sum(map(len, texts)) + len(separator) * len(texts) > MAX_SCRIPT_CHARACTERS
    return PLACEHOLDER if is_too_long else separator.join(texts)


def _cast_to_string(text: str) -> str:
    return text if text.isdigit() or text == LITERAL_PLACEHOLDER else PLACEHOLDER


_STRING_FUNCTIONS: dict[str, Callable[..., str]] = {
    "CONCAT": lambda *texts: _join_texts("", texts),
    "FORMAT": _format_text,
    "REPLACE": _replace_text,
    "LOWER": lambda text, *_: text.lower(),
    "UPPER": lambda text, *_: text.upper(),
    "TRIM": lambda text, *characters: PLACEHOLDER if characters else text.strip(),
}


def fold_expression(expression: Expression, session: SqlSession) -> StringValues:
    """Return each string that `expression` may produce or, if it is an array or struct, contain."""
    strings = _fold_node(expression, session)
    cost = sum(1 + len(string.path) + len(string.choices) for string in strings)
    # A variable costs less because its strings are already computed.
    session.consume_budget(cost // (10 if isinstance(expression, NameRef) else 3))
    return strings


def _fold_node(expression: Expression, session: SqlSession) -> StringValues:
    variables = session.state.variables
    match expression:
        case Constant("NULL"):
            return frozenset()
        case Constant("STRING" | "INT64") as constant:
            return frozenset([StringValue(decode_literal(constant))])
        case NameRef((name, *field_names)) if name.lower() in variables:
            return reduce(get_field, field_names, _fold_variable(variables[name.lower()], session))
        case QueryParameter(key) if key in variables:
            return _fold_variable(variables[str(key)], session)
        case QueryParameter("@@project_id") if session.script_context.project:
            return frozenset([StringValue(session.script_context.project)])
        case Subquery(query, "SCALAR") if isinstance(select := query.first, Select):
            item = select.items[0]
            if not (query.steps or select.source or select.select_as) and isinstance(item, SelectItem):
                return fold_expression(item.expression, session)
        case Operation("CONCATENATION", operands):
            return _fold_string_function(_STRING_FUNCTIONS["CONCAT"], operands, session)
        case TupleExpression(values):
            return build_struct(fold_expression(value, session) for value in values)
        case Subscript(struct, MemberKey(name)):
            return get_field(fold_expression(struct, session), name)
        case Subscript(array, key):
            return _fold_subscript(fold_expression(array, session), key, session)
        case CaseExpression(_, results):
            return _fold_alternatives(results, session)
        case FunctionCall(function, arguments):
            return _fold_call(function, arguments, session)
    return UNKNOWN_STRING


def _fold_string_function(
    function: Callable[..., str], arguments: Iterable[Expression], session: SqlSession
) -> StringValues:
    strings = apply_function(function, [fold_expression(argument, session) for argument in arguments])
    session.consume_budget(sum(len(string.text) for string in strings) // 1000)
    return strings


def _fold_alternatives(alternatives: Iterable[Expression], session: SqlSession) -> StringValues:
    folded = (fold_expression(alternative, session) for alternative in alternatives)
    return reduce(lambda first, second: merge_strings(first, second, branch_point=object()), folded)


def _fold_variable(variable: ScriptVariable, session: SqlSession) -> StringValues:
    session.consume_budget(len(variable.strings) // 20)
    if variable.value.row:
        return assign_field_names(variable.strings, variable.value.row)
    is_number = variable.value.type in NUMERIC_TYPES and not variable.value.repeated
    if is_number and variable.strings == UNKNOWN_STRING:
        return frozenset([StringValue(LITERAL_PLACEHOLDER)])
    return variable.strings


def _fold_subscript(array: StringValues, key: Expression, session: SqlSession) -> StringValues:
    base_index, index_expression = split_subscript_key(key)
    index, *other_indexes = get_distinct_texts(fold_expression(index_expression, session)) or [PLACEHOLDER]
    if not other_indexes and index.isdecimal() and len(index) < 9:
        return get_elements(array).get(int(index) - base_index, UNKNOWN_STRING)
    # A loop counter may select any element. Subscripts with equal `counter_names` and `offsets` select the same one.
    counter_names = tuple(name.path[0].lower() for name in find_name_refs(index_expression))
    if not counter_names:
        return UNKNOWN_STRING
    offsets = tuple(node for node in walk_expression(index_expression) if isinstance(node, Constant))
    return select_element(array, (counter_names, offsets), session.unrolled_loops, base_index)


def fold_query_rows(query: Query, session: SqlSession) -> StringValues:
    """Return the rows of `query` as an array of structs.

    Only two forms are folded: `SELECT *` or `SELECT x` from `UNNEST(array) AS x`, and a UNION of constant rows.
    """
    if query.ctes or not all(isinstance(step, SetOperation) and step[:2] == ("UNION", None) for step in query.steps):
        return UNKNOWN_STRING
    match query.first, query.steps:
        case Select([item], None, FromClause([Join(FromItem(Unnest(array), alias, None, []))]), None, filters=[]), []:
            elements = get_elements(fold_expression(array, session)).values()
            is_star = item[:3] == (None, [], [])
            if is_star and any(string.path for element in elements for string in element):
                return build_array(elements)
            if is_star or (isinstance(item[0], NameRef) and item[0].path == (alias,) and isinstance(item, SelectItem)):
                return build_array(build_struct([element]) for element in elements) or UNKNOWN_STRING
    other_selects = [other.first for step in query.steps if isinstance(step, SetOperation) for other in step.queries]
    if not other_selects:
        return UNKNOWN_STRING
    return build_array(_fold_constant_row(select, session) for select in (query.first, *other_selects))


def _fold_constant_row(select: Select | FromClause | Query, session: SqlSession) -> StringValues:
    if not isinstance(select, Select) or select.source or select.where:
        return UNKNOWN_STRING
    expressions = [item.expression for item in select.items if isinstance(item, SelectItem)]
    if len(expressions) != len(select.items):
        return UNKNOWN_STRING
    return build_struct(fold_expression(expression, session) for expression in expressions)


def _fold_array_to_string(array: Expression, separator: Expression, session: SqlSession) -> StringValues:
    array_strings = fold_expression(array, session)
    elements = get_elements(array_strings).values()
    if not elements or any(string.choices for string in array_strings):
        return UNKNOWN_STRING
    arguments = [fold_expression(separator, session), *elements]
    return apply_function(lambda *texts: _join_texts(texts[0], texts[1:]), arguments)


def _fold_call(function: FunctionSpec, arguments: list[Expression], session: SqlSession) -> StringValues:
    match function.name, arguments:
        case name, _ if name in _STRING_FUNCTIONS:
            return _fold_string_function(_STRING_FUNCTIONS[name], arguments, session)
        case "[", _ if len(arguments) <= MAX_ARRAY_ELEMENTS:
            return build_array(fold_expression(argument, session) for argument in arguments)
        case "STRUCT", _:
            return build_struct(fold_expression(argument, session) for argument in arguments)
        case "IF", [_, *results] if results:
            return _fold_alternatives(results, session)
        case "ARRAY_TO_STRING", [array, separator]:
            return _fold_array_to_string(array, separator, session)
        case "CAST", [_] if function.type and function.type.type == "STRING":
            return _fold_string_function(_cast_to_string, arguments, session)
    return UNKNOWN_STRING
