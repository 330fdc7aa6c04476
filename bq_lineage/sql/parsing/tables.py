"""Parse FROM clauses: tables, joins, table functions, PIVOT, UNPIVOT and MATCH_RECOGNIZE."""

from __future__ import annotations

from bq_lineage.sql.limits import MAX_JOINS, SqlAnalysisError
from bq_lineage.sql.parsing import calls, expressions, queries
from bq_lineage.sql.parsing.tokens import NUMBER, PLACEHOLDER, QUOTED_NAME, TokenCursor, is_name
from bq_lineage.sql.parsing.tree import (
    AliasStep,
    Expression,
    FromClause,
    FromItem,
    Join,
    MatchRecognizeStep,
    ModelPath,
    NamePath,
    PivotStep,
    Query,
    QueryStep,
    TableFunctionArgument,
    TableFunctionCall,
    TablePath,
    Unnest,
    UnpivotStep,
)


def parse_from_clause(cursor: TokenCursor) -> FromClause:
    joins = [Join(parse_from_item(cursor))]
    while True:
        if len(joins) > MAX_JOINS + 1:
            raise SqlAnalysisError(f"A FROM clause has more than {MAX_JOINS:,} joins")
        if cursor.match(","):
            joins.append(Join(parse_from_item(cursor)))
        elif join := parse_join(cursor):
            joins.append(join)
        elif cursor.word in ("ON", "USING") and len(joins) > 1:
            _attach_deferred_condition(cursor, joins)
        else:
            return FromClause(joins)


def _attach_deferred_condition(cursor: TokenCursor, joins: list[Join]) -> None:
    """Parse an ON or USING clause that belongs to an earlier entry of `joins`, and nest the later entries.

    In `a JOIN b JOIN c ON x ON y`, `y` joins `a` to the join of `b` and `c`.
    """
    unconditioned_indexes = (
        index for index in range(len(joins) - 1, 0, -1) if joins[index].on is None and not joins[index].using
    )
    index = next(unconditioned_indexes, None)
    if index is None:
        raise cursor.build_syntax_error("JOIN")
    nested_join = FromClause([Join(joins[index].item), *joins[index + 1 :]])
    joins[index:] = [_parse_join_condition(cursor, FromItem(nested_join, None, None, []), joins[index].join_type)]


def parse_join(cursor: TokenCursor) -> Join | None:
    start = cursor.index
    join_type = cursor.match_any("INNER", "CROSS", "LEFT", "RIGHT", "FULL")
    cursor.match("OUTER")
    cursor.match_any("HASH", "LOOKUP")
    if not cursor.match("JOIN"):
        cursor.index = start
        return None
    return _parse_join_condition(cursor, parse_from_item(cursor), join_type)


def _parse_join_condition(cursor: TokenCursor, item: FromItem, join_type: str | None) -> Join:
    if cursor.match("ON"):
        return Join(item, join_type, expressions.parse_expression(cursor))
    return Join(
        item,
        join_type,
        None,
        tuple(cursor.parse_bracketed_list(TokenCursor.parse_name)) if cursor.match("USING") else (),
    )


def parse_from_item(cursor: TokenCursor) -> FromItem:
    lateral = cursor.match("LATERAL")
    source = _parse_from_source(cursor)
    alias = None if _is_table_operator(cursor) else queries.parse_alias(cursor)
    offset = None
    if cursor.match("WITH", "OFFSET"):
        offset = queries.parse_alias(cursor) or "offset"
    if as_of := parse_system_time(cursor):
        alias = alias or (None if _is_table_operator(cursor) else queries.parse_alias(cursor))
    steps = parse_table_operators(cursor)
    if cursor.match("TABLESAMPLE"):
        cursor.parse_name()
        cursor.skip()
        if cursor.match("REPEATABLE"):
            cursor.skip()
    return FromItem(source, alias, offset, steps, lateral, as_of)


def parse_system_time(cursor: TokenCursor) -> Expression | None:
    if not cursor.match("FOR"):
        return None
    cursor.skip_to("OF")
    cursor.expect("OF")
    return expressions.parse_expression(cursor)


def _parse_from_source(cursor: TokenCursor) -> TablePath | Query | Unnest | TableFunctionCall | FromClause:
    if cursor.match("UNNEST", "("):
        array = expressions.parse_expression(cursor)
        cursor.expect(")")
        return Unnest(array)
    if cursor.is_query_parenthesis(cursor.index):
        return queries.parse_parenthesized_query(cursor)
    if cursor.match("("):
        cursor.increase_depth()
        nested_join = parse_from_clause(cursor)
        cursor.depth -= 1
        cursor.expect(")")
        return nested_join
    if cursor.word == "GRAPH_TABLE" and cursor.peek() == "(":
        raise SqlAnalysisError("GRAPH_TABLE reads the tables of a property graph, which are not known")
    start = cursor.index
    table = parse_table_path(cursor)
    if cursor.word == "[":  # An array nested in an element of another array.
        cursor.index = start
        return Unnest(expressions.parse_expression(cursor))
    return parse_table_function_call(cursor, table.path) if cursor.word == "(" else table


def parse_table_path(cursor: TokenCursor) -> TablePath:
    start = cursor.index
    path = cursor.parse_path()
    has_unquoted_dot = cursor.words[start + 1] == "." and "." not in cursor.tokens[start].text
    return TablePath(
        path,
        has_unquoted_dot,
        cursor.words[cursor.index - 1] == QUOTED_NAME and "." in cursor.tokens[cursor.index - 1].text,
    )


def parse_table_function_call(cursor: TokenCursor, path: NamePath) -> TableFunctionCall:
    return TableFunctionCall(path, cursor.parse_bracketed_list(_parse_argument))


def _parse_argument(cursor: TokenCursor) -> TableFunctionArgument:
    name = None
    if cursor.peek() == "=>":
        name = cursor.word.lower()
        cursor.index += 2
    if is_name(cursor.peek()) and (kind := cursor.match_any("TABLE", "MODEL", "CONNECTION")):
        path = cursor.parse_path()
        return TableFunctionArgument(
            name, TablePath(path) if kind == "TABLE" else ModelPath(path if kind == "MODEL" else ())
        )
    return TableFunctionArgument(name, expressions.parse_expression(cursor))


def _is_table_operator(cursor: TokenCursor) -> bool:
    return cursor.word in _TABLE_OPERATOR_PARSERS and cursor.peek() in ("(", "INCLUDE", "EXCLUDE")


def parse_table_operators(cursor: TokenCursor) -> list[QueryStep]:
    """Parse any PIVOT, UNPIVOT and MATCH_RECOGNIZE operators, with their aliases."""
    steps: list[QueryStep] = []
    while _is_table_operator(cursor):
        parse_operator = _TABLE_OPERATOR_PARSERS[cursor.word]
        cursor.skip_to("(")
        cursor.expect("(")
        steps.append(parse_operator(cursor))
        cursor.expect(")")
        if not _is_table_operator(cursor) and (alias := queries.parse_alias(cursor)):
            steps.append(AliasStep(alias))
    return steps


def _parse_pivot(cursor: TokenCursor) -> QueryStep:
    aggregates = cursor.parse_list(queries.parse_select_item)
    cursor.expect("FOR")
    key = expressions.parse_expression(cursor, stop="IN")
    cursor.expect("IN")
    return PivotStep(
        aggregates,
        key,
        [queries.parse_select_item(cursor)]
        if cursor.word == PLACEHOLDER
        else cursor.parse_bracketed_list(queries.parse_select_item),
    )


def _parse_column_names(cursor: TokenCursor) -> list[str]:
    return cursor.parse_bracketed_list(TokenCursor.parse_name) if cursor.word == "(" else [cursor.parse_name()]


def _parse_column_path(cursor: TokenCursor) -> NamePath:
    """Parse `column` or `table.column`."""
    name = cursor.parse_name()
    return (name, cursor.parse_name()) if cursor.match(".") else (name,)


def _parse_unpivot_group(cursor: TokenCursor) -> tuple[list[NamePath], bool]:
    """Parse one item of the IN list. Return its columns, and whether its label is an integer."""
    paths = cursor.parse_bracketed_list(_parse_column_path) if cursor.word == "(" else [_parse_column_path(cursor)]
    if cursor.word == ".":
        raise cursor.build_syntax_error("a column, not a field")
    cursor.match("AS")
    has_integer_label = cursor.word == NUMBER
    cursor.skip_to(",", ")")
    return paths, has_integer_label


def _parse_unpivot(cursor: TokenCursor) -> QueryStep:
    values = _parse_column_names(cursor)
    cursor.expect("FOR")
    label = cursor.parse_name()
    cursor.expect("IN")
    items = cursor.parse_bracketed_list(_parse_unpivot_group)
    groups = [paths for paths, _ in items]
    if any(len(group) != len(values) for group in groups):
        raise cursor.build_syntax_error("as many columns in each set as UNPIVOT names")
    return UnpivotStep(values, label, groups, "INT64" if any(is_integer for _, is_integer in items) else "STRING")


def _parse_pattern_definition(cursor: TokenCursor) -> tuple[str, Expression]:
    name = cursor.parse_name()
    cursor.expect("AS")
    return name, expressions.parse_expression(cursor)


def _parse_match_recognize(cursor: TokenCursor) -> QueryStep:
    partitions = cursor.parse_list(queries.parse_select_item) if cursor.match("PARTITION", "BY") else []
    cursor.expect("ORDER", "BY")
    order = calls.parse_sort_keys(cursor)
    cursor.expect("MEASURES")
    measures = cursor.parse_list(queries.parse_select_item)
    cursor.skip_to("DEFINE")
    cursor.expect("DEFINE")
    definitions = cursor.parse_list(_parse_pattern_definition)
    cursor.skip_to(")")
    return MatchRecognizeStep(partitions, order, measures, definitions)


_TABLE_OPERATOR_PARSERS = {"PIVOT": _parse_pivot, "UNPIVOT": _parse_unpivot, "MATCH_RECOGNIZE": _parse_match_recognize}
