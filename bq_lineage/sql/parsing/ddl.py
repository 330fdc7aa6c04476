"""Parse CREATE, ALTER, DROP, LOAD DATA and EXPORT statements, each starting after its first keyword."""

from functools import partial
from typing import Literal

from bq_lineage.model import DatasetKind, SchemaField
from bq_lineage.sql.parsing import expressions, queries, tables
from bq_lineage.sql.parsing.statements import (
    AlterStatement,
    ColumnChange,
    CreateStatement,
    DropRoutineStatement,
    DropStatement,
    ExportStatement,
    NoOpStatement,
    RenameTableStatement,
    StatementNode,
)
from bq_lineage.sql.parsing.string_literals import parse_description
from bq_lineage.sql.parsing.tokens import END, TokenCursor, is_name
from bq_lineage.sql.parsing.tree import Expression, Query
from bq_lineage.sql.parsing.types import parse_type

RoutineKind = Literal["procedure", "function", "aggregate", "table function"]

_DATASET_KINDS: dict[tuple[str, ...], DatasetKind] = {
    ("TABLE",): "table",
    ("VIEW",): "view",
    ("MATERIALIZED", "VIEW"): "materialized view",
    ("EXTERNAL", "TABLE"): "external table",
    ("SNAPSHOT", "TABLE"): "snapshot",
    ("MODEL",): "model",
}
_ROUTINE_KINDS: dict[tuple[str, ...], RoutineKind] = {
    ("PROCEDURE",): "procedure",
    ("FUNCTION",): "function",
    ("AGGREGATE", "FUNCTION"): "aggregate",
    ("TABLE", "FUNCTION"): "table function",
}
# The first keyword of each object type that contains no data.
NON_DATA_OBJECT_WORDS = frozenset(
    """SCHEMA EXTERNAL ROW ALL SEARCH VECTOR INDEX CAPACITY RESERVATION ASSIGNMENT ORGANIZATION PROJECT BI_CAPACITY
    DATA_POLICY CONNECTION PROPERTY""".split()  # noqa: SIM905
)


def parse_routine_kind(cursor: TokenCursor) -> RoutineKind | None:
    if cursor.word == "TABLE" and cursor.peek(2) == ".":  # A table in a dataset named `function`.
        return None
    return next((kind for words, kind in _ROUTINE_KINDS.items() if cursor.match(*words)), None)


def parse_dataset_kind(cursor: TokenCursor) -> DatasetKind | None:
    return next((kind for words, kind in _DATASET_KINDS.items() if cursor.match(*words)), None)


def parse_no_op(cursor: TokenCursor) -> NoOpStatement:
    """Skip the rest of a statement that has no lineage."""
    cursor.skip_to()
    return NoOpStatement()


def _parse_non_data_object(cursor: TokenCursor) -> NoOpStatement:
    if cursor.word not in NON_DATA_OBJECT_WORDS:
        raise cursor.build_syntax_error("an object type")
    return parse_no_op(cursor)


def _parse_column(cursor: TokenCursor) -> SchemaField | None:
    """Parse a column definition. Return None for a table constraint."""
    field = None
    is_constraint = cursor.peek() == "KEY" or (cursor.word == "CONSTRAINT" and cursor.peek(2) in ("FOREIGN", "PRIMARY"))
    if not is_constraint:
        name = cursor.parse_name()
        field = SchemaField(name) if cursor.word in (",", ")", "OPTIONS") else parse_type(cursor, name)
        field = _parse_column_attributes(cursor, field)
    cursor.skip_to(",", ")")
    return field


def _parse_column_attributes(cursor: TokenCursor, field: SchemaField) -> SchemaField:
    """Parse the attributes after a column's type, up to its options. Return `field` with its description."""
    cursor.skip_to(",", ")", "OPTIONS")
    if cursor.peek() == "(" and cursor.match("OPTIONS"):
        return field._replace(description=parse_description(cursor))
    return field


def _parse_columns(cursor: TokenCursor) -> tuple[SchemaField, ...]:
    return tuple(filter(None, cursor.parse_bracketed_list(_parse_column))) if cursor.word == "(" else ()


def _parse_option_value(cursor: TokenCursor, option_name: str) -> Expression | None:
    """Parse an option list and return the value of `option_name`, or None if it is absent."""
    value = None
    cursor.expect("(")
    while not cursor.match(")"):
        if cursor.match(option_name, "="):
            value = expressions.parse_expression(cursor)
        cursor.skip_to(",", ")")
        if cursor.word != ")":
            cursor.expect(",")
    return value


def parse_create(cursor: TokenCursor, *, replace: bool, temporary: bool) -> StatementNode:
    kind = parse_dataset_kind(cursor)
    if kind is None:
        return _parse_non_data_object(cursor)
    if cursor.match("IF", "NOT", "EXISTS"):
        return _parse_create_clauses(cursor, CreateStatement(cursor.parse_path(), kind, "IF NOT EXISTS", temporary))
    return _parse_create_clauses(
        cursor, CreateStatement(cursor.parse_path(), kind, "OVERWRITE" if replace else "CREATE", temporary)
    )


def parse_load(cursor: TokenCursor) -> StatementNode:
    cursor.expect("DATA")
    overwrite = cursor.match("OVERWRITE")
    if not overwrite:
        cursor.expect("INTO")
    temporary = cursor.match("TEMP", "TABLE") or cursor.match("TEMPORARY", "TABLE")
    statement = _parse_create_clauses(
        cursor, CreateStatement(cursor.parse_path(), "table", "OVERWRITE" if overwrite else "APPEND", temporary)
    )
    if statement.uris is None:
        raise cursor.build_syntax_error("FROM FILES with uris")
    return statement


def _parse_create_clauses(cursor: TokenCursor, statement: CreateStatement) -> CreateStatement:
    """Parse the column list and the clauses after the object name, and return `statement` updated with them."""
    statement = statement._replace(columns=_parse_columns(cursor))
    while cursor.word not in (";", END):
        if cursor.match("LIKE"):
            statement = statement._replace(like=cursor.parse_path())
        elif cursor.match_any("COPY", "CLONE") or cursor.match("AS", "REPLICA", "OF"):
            statement = statement._replace(copy=cursor.parse_path())
        elif cursor.match("AS"):
            return statement._replace(queries=_parse_as_queries(cursor))
        elif cursor.match("OPTIONS") or cursor.match("FROM", "FILES"):
            options_index = cursor.index
            statement = statement._replace(description=parse_description(cursor) or statement.description)
            cursor.index = options_index
            uris = _parse_option_value(cursor, "MODEL_PATH" if statement.kind == "model" else "URIS")
            statement = statement if uris is None else statement._replace(uris=uris)
        elif cursor.match("WITH", "PARTITION", "COLUMNS"):
            partition_columns = _parse_columns(cursor)
            statement = statement._replace(
                columns=statement.columns + partition_columns,
                has_unlisted_columns=not (partition_columns and statement.columns),
            )
        elif cursor.match("PARTITION", "BY") or cursor.match("CLUSTER", "BY"):
            cursor.parse_list(expressions.parse_expression)
        elif cursor.match("PARTITIONS") or cursor.match("OVERWRITE", "PARTITIONS"):
            cursor.skip()
            statement = statement._replace(mode="APPEND", columns=statement.columns + _parse_columns(cursor))
        elif cursor.match("DEFAULT", "COLLATE") or cursor.match_any("TRANSFORM", "INPUT", "OUTPUT"):
            cursor.skip()
        elif not (cursor.match("REMOTE") or match_connection(cursor) or tables.parse_system_time(cursor)):
            raise cursor.build_syntax_error("AS")
    return statement


def match_connection(cursor: TokenCursor) -> bool:
    return cursor.match("WITH", "CONNECTION") and bool(cursor.match("DEFAULT") or cursor.parse_path())


def _parse_as_queries(cursor: TokenCursor) -> tuple[Query, ...]:
    """Parse the query after AS, or a model's `(training_data AS (...), custom_holiday AS (...))`."""
    if cursor.word == "(" and is_name(cursor.peek()) and cursor.peek(2) == "AS":
        return tuple(cursor.parse_bracketed_list(_parse_named_query))
    return (queries.parse_query(cursor),)


def _parse_named_query(cursor: TokenCursor) -> Query:
    cursor.parse_name()
    cursor.expect("AS")
    return queries.parse_parenthesized_query(cursor)


def parse_export(cursor: TokenCursor) -> StatementNode:
    if cursor.match("TABLE", "METADATA"):
        return parse_no_op(cursor)
    if cursor.match("MODEL"):
        model = cursor.parse_path()
        cursor.expect("OPTIONS")
        return ExportStatement(_parse_option_value(cursor, "URI"), model)
    cursor.expect("DATA")
    match_connection(cursor)
    cursor.expect("OPTIONS")
    uri = _parse_option_value(cursor, "URI")
    cursor.match("AS")
    return ExportStatement(uri, queries.parse_query(cursor))


def parse_drop(cursor: TokenCursor) -> StatementNode:
    routine = parse_routine_kind(cursor)
    kind = None if routine else parse_dataset_kind(cursor)
    if not (routine or kind):
        return _parse_non_data_object(cursor)
    cursor.match("IF", "EXISTS")
    return DropStatement(cursor.parse_path(), kind) if kind else DropRoutineStatement(cursor.parse_path())


def parse_alter(cursor: TokenCursor) -> StatementNode:
    if parse_dataset_kind(cursor) is None:
        return _parse_non_data_object(cursor)
    cursor.match("IF", "EXISTS")
    path = cursor.parse_path()
    if cursor.match("RENAME", "TO"):
        return RenameTableStatement(path, cursor.parse_path())
    descriptions: list[tuple[str, str]] = []
    changes = list(filter(None, cursor.parse_list(partial(_parse_column_change, descriptions=descriptions))))
    return AlterStatement(path, changes, tuple(descriptions)) if changes or descriptions else NoOpStatement()


def _parse_column_change(cursor: TokenCursor, descriptions: list[tuple[str, str]]) -> ColumnChange | None:
    """Parse one action of an ALTER. If it sets a description, append that to `descriptions`."""
    verb = cursor.match_any("ADD", "DROP", "RENAME", "ALTER", "SET")
    if verb is None:
        raise cursor.build_syntax_error("ADD, DROP, RENAME, ALTER or SET")
    change = None
    name = ""
    if cursor.match("COLUMN"):
        if cursor.match("IF"):
            cursor.match("NOT")
            cursor.expect("EXISTS")
        name = cursor.parse_name()
        if verb == "ADD":
            change = ColumnChange(None, _parse_column_attributes(cursor, parse_type(cursor, name)))
        elif verb == "DROP":
            change = ColumnChange(name, None)
        elif cursor.match("TO"):
            change = ColumnChange(name, SchemaField(cursor.parse_name()))
        elif cursor.match("SET", "DATA", "TYPE"):
            change = ColumnChange(name, parse_type(cursor, name))
    sets_options = cursor.match("SET", "OPTIONS") or (verb == "SET" and cursor.match("OPTIONS"))
    if sets_options and (description := parse_description(cursor)):
        descriptions.append((name, description))
    cursor.skip_to(",")
    return change
