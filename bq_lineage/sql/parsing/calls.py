"""Parse the arguments, modifiers and window of a function call."""

from __future__ import annotations

from bq_lineage.model import SchemaField
from bq_lineage.sql.parsing import expressions
from bq_lineage.sql.parsing.tokens import TokenCursor, is_name, split_path
from bq_lineage.sql.parsing.tree import (
    NULL,
    Expression,
    FromClause,
    FromItem,
    FunctionCall,
    FunctionSpec,
    Join,
    Lambda,
    Query,
    Subquery,
    TablePath,
    TupleExpression,
    WindowSpec,
)
from bq_lineage.sql.parsing.types import parse_type


def build_function_spec(path: list[str]) -> FunctionSpec:
    """Return the `FunctionSpec` for the function name `path`, without any `SAFE.` prefix."""
    if len(path) == 1 and "." not in path[0]:
        return FunctionSpec(path[0].upper(), (path[0],))
    name = ".".join(path[1:] if len(path) > 1 and path[0].upper() == "SAFE" else path)
    return FunctionSpec(name.upper(), split_path(name) if "." in name else (name,))


def parse_call(cursor: TokenCursor, function: FunctionSpec, arguments: list[Expression]) -> FunctionCall:
    """Parse a call from its opening parenthesis. For a chained call, `arguments` already has the first argument."""
    words = cursor.words
    if words[cursor.index] != "(":
        raise cursor.build_syntax_error("(")
    cursor.index += 1
    cursor.increase_depth()
    if function.name == "EXTRACT":
        function.type = SchemaField("", cursor.word if cursor.word in ("DATE", "TIME", "DATETIME") else "INT64")
        cursor.skip_to("FROM")
        cursor.expect("FROM")
    cursor.index += words[cursor.index] in ("DISTINCT", "ALL")
    while arguments and _match_modifier(cursor, function, arguments):
        pass
    while words[cursor.index] != ")":
        arguments.append(_parse_argument(cursor, function, len(arguments)))
        while words[cursor.index] not in (",", ")"):
            if not _match_modifier(cursor, function, arguments):
                raise cursor.build_syntax_error(")")
        cursor.index += words[cursor.index] == ","
    cursor.index += 1
    if words[cursor.index] == "OVER":
        cursor.index += 1
        function.window = parse_window(cursor)
    cursor.depth -= 1
    return tuple.__new__(FunctionCall, (function, arguments))


def _parse_argument(cursor: TokenCursor, function: FunctionSpec, argument_index: int) -> Expression:
    words = cursor.words
    word = words[cursor.index]
    next_word = words[cursor.index + 1]
    if word == "*":
        cursor.index += 1
        return NULL
    if next_word == "=>" or (next_word == "AS" and function.name == "WITH"):
        function.aliases[argument_index] = cursor.parse_name()
        cursor.index += 1
    if words[cursor.index] in ("TABLE", "MODEL") and is_name(cursor.peek()) and cursor.peek() != "FORMAT":
        cursor.index += 1  # The table is an input, but none of its columns is a known source of the result.
        item = FromItem(TablePath(cursor.parse_path()), None, None, [])
        return Subquery(Query(None, FromClause([Join(item)]), []), "EXISTS")
    argument = expressions.parse_expression(cursor)
    if words[cursor.index] != "->":
        return argument
    cursor.index += 1
    return Lambda(
        argument.values if isinstance(argument, TupleExpression) else [argument], expressions.parse_expression(cursor)
    )


def _match_modifier(cursor: TokenCursor, function: FunctionSpec, arguments: list[Expression]) -> bool:
    """Parse a clause such as ORDER BY into `function` or `arguments`, and return whether there was one."""
    if cursor.match("AS"):
        if function.name in ("CAST", "SAFE_CAST"):
            function.type = parse_type(cursor)
        else:
            function.aliases[len(arguments) - 1] = cursor.parse_name()
    elif (function.type and cursor.match("FORMAT")) or cursor.match("AT", "TIME", "ZONE"):
        arguments.append(expressions.parse_expression(cursor))
    elif cursor.match("ORDER", "BY"):
        function.modifier_keys += [("SORT", key) for key in parse_sort_keys(cursor)]
    elif cursor.match("GROUP", "BY"):
        function.modifier_keys += [("GROUP_BY", key) for key in cursor.parse_list(expressions.parse_expression)]
    elif cursor.match("HAVING", "MAX") or cursor.match("HAVING", "MIN"):
        function.modifier_keys.append(("SORT", expressions.parse_expression(cursor)))
    elif cursor.match_any("WHERE", "HAVING", "LIMIT"):
        function.modifier_keys.append(("FILTER", expressions.parse_expression(cursor)))
    else:
        return cursor.match("IGNORE", "NULLS") or cursor.match("RESPECT", "NULLS")
    return True


def parse_sort_keys(cursor: TokenCursor) -> list[Expression]:
    return cursor.parse_list(_parse_sort_key)


def _parse_sort_key(cursor: TokenCursor) -> Expression:
    key = expressions.parse_expression(cursor)
    skip_sort_direction(cursor)
    return key


def skip_sort_direction(cursor: TokenCursor) -> None:
    cursor.match_any("ASC", "DESC")
    if cursor.match("NULLS"):
        cursor.parse_name()


def parse_window(cursor: TokenCursor) -> WindowSpec:
    """Parse a window name or a parenthesized window specification."""
    if not cursor.match("("):
        return WindowSpec(cursor.parse_name().lower(), [])
    base = cursor.parse_name().lower() if is_name(cursor.word) else None
    keys = cursor.parse_list(expressions.parse_expression) if cursor.match("PARTITION", "BY") else []
    if cursor.match("ORDER", "BY"):
        keys += parse_sort_keys(cursor)
    if cursor.match_any("ROWS", "RANGE"):
        cursor.skip_to(")")
    cursor.expect(")")
    return WindowSpec(base, keys)
