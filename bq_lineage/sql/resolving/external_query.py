"""Resolve EXTERNAL_QUERY, whose SQL runs in the PostgreSQL, MySQL or Spanner database of a BigQuery connection."""

from __future__ import annotations

import re
from typing import Any

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.scope import traverse_scope
from sqlglot.tokenizer_core import TokenType

from bq_lineage.model import ColumnSource, Dataset
from bq_lineage.sql.parsing.tokens import LITERAL_PLACEHOLDER, PLACEHOLDER, has_placeholder
from bq_lineage.sql.parsing.tree import ModelPath, TableFunctionCall, TablePath
from bq_lineage.sql.resolving import constant_folding
from bq_lineage.sql.resolving.scope import StatementContext
from bq_lineage.sql.resolving.string_values import get_distinct_texts
from bq_lineage.sql.resolving.values import (
    UNKNOWN_ROW,
    UNKNOWN_VALUE,
    UNRESOLVED_DATASET,
    UNRESOLVED_VALUE,
    KnownColumn,
    Relation,
    RowEntry,
    SqlRow,
    SqlValue,
    UnknownColumns,
    derive_value,
    get_all_sources,
    make_indirect_sources,
    make_struct,
)

_CONNECTION_SCHEME = "bigquery-connection"
_DIALECTS = ("postgres", "mysql", "bigquery")
"""The connection's database is unknown, so each dialect is tried. Spanner's is the same as BigQuery's."""
_MAX_SQL_CHARACTERS = 200_000
_CONNECTION_PATTERN = re.compile(
    r"projects/([\w.:-]+)/locations/([\w-]+)/connections/([\w-]+)|(?:([\w.:-]+)\.)?([\w-]+)\.([\w-]+)"
)
_CLAUSE_SUBTYPES = {"where": "FILTER", "having": "FILTER", "group": "GROUP_BY", "order": "SORT"}


def resolve_external_query(call: TableFunctionCall, context: StatementContext) -> Relation:
    """Add the tables that the SQL argument of `call` reads to `context.inputs`, and return its result."""
    session = context.session
    session.is_literal_dependent = True
    arguments = [
        get_distinct_texts(constant_folding.fold_expression(value, session))
        for _, value in call.arguments[:2]
        if not isinstance(value, TablePath | ModelPath)
    ]
    namespace = query = None
    if [len(texts) for texts in arguments] == [1, 1]:
        [connection], [sql] = arguments
        namespace = _build_namespace(connection, session.project)
        query = _parse_query(sql)
    tables = _find_tables(query) if query else None
    if namespace is None or tables is None:
        argument_name = "connection" if query and namespace is None else "SQL"
        message = f"The {argument_name} of EXTERNAL_QUERY is not a constant, or cannot be analyzed"
        context.add_unresolved(message, affects_tables=True)
        return Relation(UNKNOWN_ROW)
    datasets = [Dataset(namespace, ".".join(part.name for part in table.parts)) for table in tables]
    context.inputs.update(datasets)
    relation = Relation(UNKNOWN_ROW)
    if isinstance(query, exp.Select) and len(tables) == 1 and _is_simple_select(query):
        relation = _resolve_select(query, tables[0], datasets[0], sql)
    sources = get_all_sources(make_struct(relation.row)) | relation.row_sources
    if any(source.dataset == UNRESOLVED_DATASET for source in sources):
        context.add_unresolved("The sources of some columns that EXTERNAL_QUERY returns are not known")
    return relation


def _build_namespace(connection: str, default_project: str | None) -> str | None:
    """Return the namespace of `connection`, or None if it is invalid or has no project."""
    match = _CONNECTION_PATTERN.fullmatch(connection.strip().strip("`"))
    if match is None:
        return None
    project, location, connection_id = match.groups()[:3] if match[1] else match.groups()[3:]
    project = project or default_project
    return project and f"{_CONNECTION_SCHEME}://{project}.{location.lower()}.{connection_id}"


def _parse_query(sql: str) -> Any:
    """Return the syntax tree of `sql`, or None unless it is one query. A run-time part is allowed inside a literal."""
    if len(sql) > _MAX_SQL_CHARACTERS:
        return None
    for dialect_name in _DIALECTS[1:] if "`" in sql else _DIALECTS:
        dialect = sqlglot.Dialect.get_or_raise(dialect_name)
        try:
            tokens = dialect.tokenize(sql)
            # sqlglot logs the text of a statement that it does not support, so only queries reach its parser.
            statement_tokens = tokens[:-1] if tokens and tokens[-1].token_type == TokenType.SEMICOLON else tokens
            if not _is_single_query(statement_tokens):
                continue
            [query] = dialect.parser(max_nodes=50_000 + 20 * len(tokens)).parse(statement_tokens, sql)
        except SqlglotError:
            continue
        if isinstance(query, exp.Query):
            return query.unnest()
    return None


def _is_single_query(tokens: list[Any]) -> bool:
    return (
        bool(tokens)
        and tokens[0].token_type in (TokenType.SELECT, TokenType.WITH, TokenType.L_PAREN)
        and all(token.token_type != TokenType.SEMICOLON for token in tokens)
        and all(token.token_type == TokenType.STRING or PLACEHOLDER not in token.text for token in tokens)
    )


def _find_tables(query: Any) -> list[Any] | None:
    """Return the tables that `query` reads, without its CTEs, or None if it may read others."""
    try:
        tables = [
            table
            for scope in traverse_scope(query)
            for table in scope.tables
            if table.db or table.name.lower() not in map(str.lower, scope.cte_sources)
        ]
    except SqlglotError:
        return None
    is_named = all(isinstance(table.this, exp.Identifier) and not has_placeholder(table.sql()) for table in tables)
    return tables if is_named else None


def _is_simple_select(select: Any) -> bool:
    """Return whether every column name in `select` must belong to its only table."""
    has_nested_query = any(node is not select for node in select.find_all(exp.Query))
    has_column_aliases = any(alias.columns for alias in select.find_all(exp.TableAlias))
    return not (has_nested_query or has_column_aliases or select.args.get("joins") or select.args.get("laterals"))


def _resolve_select(select: Any, table: Any, dataset: Dataset, sql: str) -> Relation:
    # Double quotes enclose a name in PostgreSQL and a string in MySQL and Spanner. A quoted table shows which it is.
    are_quotes_ambiguous = not table.this.quoted and table.db.lower() != "public" and "`" not in sql

    def resolve_column(column: Any) -> SqlValue:
        if column.name == LITERAL_PLACEHOLDER:
            return UNKNOWN_VALUE
        is_whole_row = column.is_star or (not column.table and column.name == table.alias_or_name)
        may_be_string = are_quotes_ambiguous and not column.table and column.this.args.get("quoted")
        if is_whole_row or may_be_string or LITERAL_PLACEHOLDER in column.name:
            return UNRESOLVED_VALUE
        return SqlValue(untyped_sources=frozenset([ColumnSource(dataset, column.name)]))

    entries: list[RowEntry] = []
    for item in select.selects:
        expression = item.unalias()
        if expression.is_star:
            entries.append(UnknownColumns(SqlValue(untyped_sources=frozenset([ColumnSource(dataset, "")]))))
            continue
        operands = [resolve_column(column) for column in expression.find_all(exp.Column)]
        if isinstance(expression, exp.Column):
            value = operands[0]
        elif expression.find(exp.Case, exp.If, exp.Window, exp.Filter, exp.Order) or UNRESOLVED_VALUE in operands:
            value = UNRESOLVED_VALUE  # Some of its operands are INDIRECT.
        else:
            value = derive_value(operands, None, "AGGREGATION" if expression.find(exp.AggFunc) else "TRANSFORMATION")
        name = item.alias or (
            expression.name if isinstance(expression, exp.Column) and value != UNRESOLVED_VALUE else ""
        )
        entries.append(KnownColumn(name, value) if name else UnknownColumns(UNRESOLVED_VALUE))
    aliases = {item.alias.lower() for item in select.selects if item.alias}
    row_sources = frozenset(
        source
        for clause_name, subtype in _CLAUSE_SUBTYPES.items()
        if (clause := select.args.get(clause_name))
        for column in clause.find_all(exp.Column)
        if clause_name == "where" or column.name.lower() not in aliases
        for source in make_indirect_sources(resolve_column(column), subtype)
    )
    return Relation(SqlRow(entries), row_sources)
