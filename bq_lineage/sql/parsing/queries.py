"""Parse queries: WITH, SELECT, set operations and pipe operators."""

from __future__ import annotations

from bq_lineage.sql.parsing import calls, expressions, tables
from bq_lineage.sql.parsing.tokens import END, PLACEHOLDER, SET_OPERATORS, TokenCursor, is_name
from bq_lineage.sql.parsing.tree import (
    AggregateStep,
    AliasStep,
    Cte,
    Expression,
    ExtendStep,
    FilterOrSortStep,
    FromClause,
    Query,
    QueryStep,
    RenameStep,
    Select,
    SelectItem,
    SetOperation,
    SetOrDropStep,
    Star,
    TupleExpression,
    WindowSpec,
    WithClause,
)

_GROUPING_SET_WORDS = frozenset(("ROLLUP", "CUBE", "GROUPING"))
_LIST_END_WORDS = frozenset(("FROM", ")", ";", "|>", "ORDER", "LIMIT", "GROUP", "WINDOW", "WHERE", END, *SET_OPERATORS))


def is_query_start(cursor: TokenCursor) -> bool:
    return cursor.word in ("SELECT", "WITH", "FROM") or cursor.is_query_parenthesis(cursor.index)


def parse_parenthesized_query(cursor: TokenCursor) -> Query:
    cursor.expect("(")
    query = parse_query(cursor)
    cursor.expect(")")
    return query


def parse_query(cursor: TokenCursor) -> Query:
    cursor.increase_depth()
    ctes = _parse_with_clause(cursor) if cursor.match("WITH") else None
    first = _parse_query_primary(cursor)
    steps: list[QueryStep] = []
    if isinstance(first, Query) and "|>" in (cursor.peek(), cursor.peek(2)) and (alias := parse_alias(cursor)):
        steps.append(AliasStep(alias))
    while operation := _parse_set_operator(cursor):
        last_step = steps[-1] if steps else None
        if isinstance(last_step, SetOperation) and last_step[:3] == operation[:3]:
            operation = last_step
        else:
            steps.append(operation)
        operation.queries.append(Query(None, _parse_query_primary(cursor), []))
    if cursor.match("ORDER", "BY"):
        if isinstance(first, Select) and not steps:
            first.order = calls.parse_sort_keys(cursor)
        else:
            steps.append(FilterOrSortStep("SORT", calls.parse_sort_keys(cursor)))
    if cursor.match("LIMIT"):
        steps.append(_parse_limit(cursor))
    while cursor.match("|>"):
        steps += _parse_pipe_operator(cursor)
    cursor.depth -= 1
    return Query(ctes, first, steps)


def _parse_query_primary(cursor: TokenCursor) -> Select | FromClause | Query:
    if cursor.match("SELECT"):
        return _parse_select_clauses(cursor, _parse_select(cursor))
    if cursor.match("FROM"):
        return tables.parse_from_clause(cursor)
    if cursor.word != "(":
        raise cursor.build_syntax_error("a query")
    return parse_parenthesized_query(cursor)


def _parse_with_clause(cursor: TokenCursor) -> WithClause:
    recursive = cursor.match("RECURSIVE")
    ctes = []
    while True:
        name = cursor.parse_name()
        start = cursor.index
        bare_name_count = len(cursor.bare_names)
        cursor.expect("AS")
        ctes.append(
            Cte(
                name.lower(),
                parse_parenthesized_query(cursor),
                cursor.index - start,
                cursor.bare_names[bare_name_count:],
            )
        )
        if not (cursor.match(",") and is_name(cursor.word)):
            return WithClause(ctes, recursive)


def _parse_limit(cursor: TokenCursor) -> FilterOrSortStep:
    counts = [expressions.parse_expression(cursor)]
    if cursor.match("OFFSET"):
        counts.append(expressions.parse_expression(cursor))
    return FilterOrSortStep("FILTER", counts)


def _parse_set_operator(cursor: TokenCursor) -> SetOperation | None:
    """Parse a set operator and return it with no queries yet, or return None if there is none."""
    start = cursor.index
    side = cursor.match_any("FULL", "LEFT", "INNER")
    if cursor.match("OUTER"):
        side = side or "FULL"
    operator = cursor.match_any(*SET_OPERATORS)
    if operator is None:
        cursor.index = start
        return None
    if not cursor.match_any("ALL", "DISTINCT"):
        raise cursor.build_syntax_error("ALL or DISTINCT")
    if cursor.match("BY", "NAME") or cursor.match("STRICT", "CORRESPONDING"):
        column_matching = side or "STRICT"
    elif cursor.match("CORRESPONDING"):
        column_matching = side or "INNER"
    else:
        return SetOperation(operator, None, (), [])
    names = cursor.parse_bracketed_list(TokenCursor.parse_name) if cursor.match_any("ON", "BY") else []
    return SetOperation(operator, column_matching, tuple(names), [])


def _parse_select(cursor: TokenCursor) -> Select:
    if cursor.word == "WITH" and cursor.peek() != "(":  # DIFFERENTIAL_PRIVACY or AGGREGATION_THRESHOLD
        cursor.index += 2
        if cursor.match("OPTIONS"):
            cursor.skip()
    is_distinct = cursor.match_any("ALL", "DISTINCT") == "DISTINCT"
    select_as = cursor.match_any("STRUCT", "VALUE") if cursor.match("AS") else None
    return Select(_parse_select_list(cursor), select_as, is_distinct=is_distinct)


def _parse_select_clauses(cursor: TokenCursor, select: Select) -> Select:
    if cursor.match("FROM"):
        select.source = tables.parse_from_clause(cursor)
    if cursor.match("WHERE"):
        select.where = expressions.parse_condition(cursor)
    if cursor.match("GROUP", "BY"):
        select.group_all = cursor.match("ALL")
        select.groups = [] if select.group_all else _parse_grouping_keys(cursor, allow_aliases=False)
    while cursor.word in ("HAVING", "QUALIFY", "WINDOW"):
        if cursor.match_any("HAVING", "QUALIFY"):
            select.filters.append(expressions.parse_condition(cursor))
        else:
            select.windows = _parse_window_clause(cursor)
    return select


def parse_alias(cursor: TokenCursor) -> str | None:
    word = cursor.words[cursor.index]
    if word == "AS":
        cursor.index += 1
    elif not is_name(word) or (word == "HASH" and cursor.peek() == "JOIN"):
        return None
    return cursor.parse_name()


def parse_select_item(cursor: TokenCursor) -> SelectItem:
    return cursor.record_value(cursor.index, SelectItem(expressions.parse_expression(cursor), parse_alias(cursor)))


def _parse_select_list(cursor: TokenCursor) -> list[SelectItem | Star]:
    items: list[SelectItem | Star] = []
    words = cursor.words
    while True:
        start = cursor.index
        if words[start] == "*":
            cursor.index += 1
            items.append(_parse_star(cursor, None))
        elif words[start] == PLACEHOLDER:
            items.append(_parse_star(cursor, expressions.parse_expression(cursor)))
        else:
            value = expressions.parse_expression(cursor)
            if words[cursor.index] == "." and cursor.match(".", "*"):
                items.append(_parse_star(cursor, value))
            else:
                items.append(cursor.record_value(start, tuple.__new__(SelectItem, (value, parse_alias(cursor)))))
        if words[cursor.index] != ",":
            calls.skip_sort_direction(cursor)  # The AGGREGATE pipe operator allows ASC and DESC.
        if not cursor.match(",") or words[cursor.index] in _LIST_END_WORDS:
            return items


def _parse_star(cursor: TokenCursor, operand: Expression | None) -> Star:
    line = cursor.tokens[cursor.index - 1].line
    except_names = (
        cursor.parse_bracketed_list(TokenCursor.parse_name) if cursor.peek() == "(" and cursor.match("EXCEPT") else []
    )
    return Star(
        operand, except_names, cursor.parse_bracketed_list(parse_select_item) if cursor.match("REPLACE") else [], line
    )


def _parse_grouping_keys(cursor: TokenCursor, *, allow_aliases: bool) -> list[SelectItem]:
    """Parse the keys of GROUP BY, flattening ROLLUP, CUBE and GROUPING SETS."""
    keys: list[SelectItem] = []
    while True:
        if cursor.match_any("ROLLUP", "CUBE") or cursor.match("GROUPING", "SETS"):
            cursor.expect("(")
            cursor.increase_depth()
            keys += _parse_grouping_keys(cursor, allow_aliases=False)
            cursor.depth -= 1
            cursor.expect(")")
        elif not cursor.match("(", ")"):
            key = parse_select_item(cursor) if allow_aliases else SelectItem(expressions.parse_expression(cursor))
            keys += (
                map(SelectItem, key.expression.values)
                if isinstance(key.expression, TupleExpression) and not key.alias
                else [key]
            )
            calls.skip_sort_direction(cursor)
        if not cursor.match(",") or cursor.word in _LIST_END_WORDS:
            return keys


def _parse_window_clause(cursor: TokenCursor) -> dict[str, WindowSpec]:
    return dict(cursor.parse_list(_parse_named_window)) if cursor.match("WINDOW") else {}


def _parse_named_window(cursor: TokenCursor) -> tuple[str, WindowSpec]:
    name = cursor.parse_name().lower()
    cursor.expect("AS")
    return name, calls.parse_window(cursor)


def _parse_assignment(cursor: TokenCursor) -> SelectItem:
    start = cursor.index
    name = cursor.parse_name()
    cursor.expect("=")
    return cursor.record_value(start, SelectItem(expressions.parse_expression(cursor), name))


def _parse_rename_item(cursor: TokenCursor) -> tuple[str, str]:
    old_name = cursor.parse_name()
    cursor.match("AS")
    return old_name, cursor.parse_name()


def _parse_pipe_operator(cursor: TokenCursor) -> list[QueryStep]:
    if operation := _parse_set_operator(cursor):
        operation.queries.append(parse_parenthesized_query(cursor))
        while cursor.match(",") and cursor.word == "(":
            operation.queries.append(parse_parenthesized_query(cursor))
        return [operation]
    if join := tables.parse_join(cursor):
        return [join]
    if steps := tables.parse_table_operators(cursor):
        return steps
    word = cursor.word
    cursor.skip()
    match word:
        case "SELECT":
            select = _parse_select(cursor)
            select.windows = _parse_window_clause(cursor)
            return [select]
        case "EXTEND" | "WINDOW":
            return [ExtendStep(_parse_select_list(cursor), _parse_window_clause(cursor))]
        case "SET":
            return [SetOrDropStep(Star(None, [], cursor.parse_list(_parse_assignment)))]
        case "DROP":
            return [SetOrDropStep(Star(None, cursor.parse_list(TokenCursor.parse_name), []))]
        case "RENAME":
            return [RenameStep(dict(cursor.parse_list(_parse_rename_item)))]
        case "AS":
            return [AliasStep(cursor.parse_name())]
        case "WHERE":
            return [FilterOrSortStep("FILTER", [expressions.parse_condition(cursor)])]
        case "ORDER":
            cursor.expect("BY")
            return [FilterOrSortStep("SORT", calls.parse_sort_keys(cursor))]
        case "LIMIT":
            return [_parse_limit(cursor)]
        case "AGGREGATE":
            items = [] if cursor.word == "GROUP" else _parse_select_list(cursor)
            has_group_by = cursor.match("GROUP", "BY") or cursor.match("GROUP", "AND", "ORDER", "BY")
            start = cursor.index
            keys = _parse_grouping_keys(cursor, allow_aliases=True) if has_group_by else []
            return [AggregateStep(items, keys, not _GROUPING_SET_WORDS.isdisjoint(cursor.words[start : cursor.index]))]
        case "CALL":
            call = tables.parse_table_function_call(cursor, cursor.parse_path())
            alias = parse_alias(cursor)
            return [call, AliasStep(alias)] if alias else [call]
        case "WITH":
            return [_parse_with_clause(cursor)]
        case "DISTINCT" | "TABLESAMPLE" | "ASSERT":
            cursor.skip_to("|>", ")")
            return []
    raise cursor.build_syntax_error("a pipe operator")
