"""Parse INSERT, UPDATE, DELETE and MERGE statements, each starting after its first keyword."""

from bq_lineage.sql.parsing import expressions, queries, tables
from bq_lineage.sql.parsing.statements import Assignment, DmlClause, InsertStatement, ModifyStatement
from bq_lineage.sql.parsing.tokens import PLACEHOLDER, TokenCursor
from bq_lineage.sql.parsing.tree import (
    Constant,
    Expression,
    FromClause,
    Join,
    MemberKey,
    NameRef,
    Subscript,
)


def _parse_value(cursor: TokenCursor) -> Expression:
    return cursor.record_value(cursor.index, expressions.parse_expression(cursor))


def _parse_row(cursor: TokenCursor) -> list[Expression]:
    return cursor.parse_bracketed_list(_parse_value)


def _parse_column_names(cursor: TokenCursor) -> list[str]:
    if cursor.match("(", PLACEHOLDER, ")"):
        return [PLACEHOLDER]
    return (
        cursor.parse_bracketed_list(TokenCursor.parse_name)
        if cursor.word == "(" and not cursor.is_query_parenthesis(cursor.index)
        else []
    )


def _parse_where(cursor: TokenCursor) -> Expression | None:
    return expressions.parse_condition(cursor) if cursor.match("WHERE") else None


def _parse_assignment(cursor: TokenCursor) -> Assignment:
    target = expressions.parse_expression(cursor, stop="=")
    fields: list[str] = []
    subscripts: list[Expression] = []
    while isinstance(target, Subscript):
        target, key = target
        if isinstance(key, MemberKey):
            fields.insert(0, key.name)
        else:
            subscripts.append(key)
            # Only JSON accepts a string subscript, and a JSON value is a single leaf column.
            if isinstance(key, Constant) and key.type == "STRING":
                fields.clear()
    if not isinstance(target, NameRef):
        raise cursor.build_syntax_error("a column")
    cursor.expect("=")
    return Assignment((*target.path, *fields), _parse_value(cursor), tuple(subscripts))


def _parse_set_clause(cursor: TokenCursor) -> tuple[Assignment, ...]:
    cursor.expect("SET")
    return tuple(cursor.parse_list(_parse_assignment))


def parse_insert(cursor: TokenCursor) -> InsertStatement:
    cursor.match("INTO")
    path = cursor.parse_path()
    if cursor.match("AS"):
        cursor.parse_name()
    columns = _parse_column_names(cursor)
    return InsertStatement(
        path, columns, cursor.parse_list(_parse_row) if cursor.match("VALUES") else queries.parse_query(cursor)
    )


def parse_update(cursor: TokenCursor) -> ModifyStatement:
    table = tables.parse_table_path(cursor)
    alias = queries.parse_alias(cursor)
    assignments = _parse_set_clause(cursor)
    source = tables.parse_from_clause(cursor) if cursor.match("FROM") else None
    return ModifyStatement(table, alias, source, None, [DmlClause("both", _parse_where(cursor), assignments)])


def parse_delete(cursor: TokenCursor) -> ModifyStatement:
    cursor.match("FROM")
    return ModifyStatement(
        tables.parse_table_path(cursor),
        queries.parse_alias(cursor),
        None,
        None,
        [DmlClause("both", _parse_where(cursor), is_delete=True)],
    )


def parse_merge(cursor: TokenCursor) -> ModifyStatement:
    cursor.match("INTO")
    table = tables.parse_table_path(cursor)
    alias = queries.parse_alias(cursor)
    cursor.expect("USING")
    source = FromClause([Join(tables.parse_from_item(cursor))])
    cursor.expect("ON")
    merge_condition = expressions.parse_condition(cursor)
    clauses: list[DmlClause] = []
    cursor.expect("WHEN")
    while not clauses or cursor.match("WHEN"):
        clauses.append(_parse_when_clause(cursor))
    return ModifyStatement(table, alias, source, merge_condition, clauses)


def _parse_when_clause(cursor: TokenCursor) -> DmlClause:
    clause = DmlClause("both", None)
    if cursor.match("NOT", "MATCHED"):
        by_source = cursor.match("BY") and cursor.match_any("SOURCE", "TARGET") == "SOURCE"
        clause = DmlClause("target" if by_source else "source", None)
    else:
        cursor.expect("MATCHED")
    if cursor.match("AND"):
        clause = clause._replace(condition=expressions.parse_expression(cursor))
    cursor.expect("THEN")
    if cursor.match("DELETE"):
        return clause._replace(is_delete=True)
    if cursor.match("UPDATE", "SET", PLACEHOLDER):
        return clause
    if cursor.match("UPDATE"):
        return clause._replace(assignments=_parse_set_clause(cursor))
    cursor.expect("INSERT")
    clause = clause._replace(columns=tuple(_parse_column_names(cursor)))
    if cursor.match("ROW"):
        return clause._replace(values="ROW")
    cursor.expect("VALUES")
    return clause._replace(values=_parse_row(cursor))
