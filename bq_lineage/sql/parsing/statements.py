"""Syntax tree nodes for statements."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from bq_lineage.model import DatasetKind, SchemaField
from bq_lineage.sql.parsing.tree import Expression, FromClause, NamePath, Query, TablePath


class QueryStatement(NamedTuple):
    query: Query


class AssertStatement(NamedTuple):
    condition: Expression


class CreateStatement(NamedTuple):
    """A CREATE statement for a table, view, snapshot or model, or a LOAD DATA statement."""

    path: NamePath
    kind: DatasetKind
    mode: Literal["CREATE", "OVERWRITE", "IF NOT EXISTS", "APPEND", "RESULT"]
    """RESULT marks a job's destination table, which the job configuration either overwrites or appends to."""
    temporary: bool = False
    columns: tuple[SchemaField, ...] = ()
    """The declared columns. A view's columns have no types."""
    has_unlisted_columns: bool = False
    """The source files add partition columns that are not in `columns`."""
    queries: tuple[Query, ...] = ()
    like: NamePath | None = None
    copy: NamePath | None = None
    uris: Expression | None = None
    description: str | None = None


class Assignment(NamedTuple):
    path: NamePath
    value: Expression
    subscripts: tuple[Expression, ...] = ()
    """The subscripts that select the elements to assign."""


class InsertStatement(NamedTuple):
    path: NamePath
    columns: list[str]
    source: Query | list[list[Expression]]


class DmlClause(NamedTuple):
    """The effect of an UPDATE, a DELETE or one WHEN clause of a MERGE."""

    visible_tables: Literal["both", "source", "target"]
    condition: Expression | None
    assignments: tuple[Assignment, ...] = ()
    columns: tuple[str, ...] = ()
    values: list[Expression] | Literal["ROW"] | None = None
    is_delete: bool = False


class ModifyStatement(NamedTuple):
    """An UPDATE, DELETE or MERGE statement."""

    table: TablePath
    alias: str | None
    source: FromClause | None
    on: Expression | None
    clauses: list[DmlClause]


class TruncateStatement(NamedTuple):
    path: NamePath


class DropStatement(NamedTuple):
    path: NamePath
    kind: DatasetKind


class RenameTableStatement(NamedTuple):
    path: NamePath
    name: NamePath


class ColumnChange(NamedTuple):
    """One column change of an ALTER TABLE statement.

    If `old` is None, `new` is added. If `new` is None, `old` is dropped. If `new` has no type, `old` is renamed.
    """

    old: str | None
    new: SchemaField | None


class AlterStatement(NamedTuple):
    path: NamePath
    changes: list[ColumnChange]
    descriptions: tuple[tuple[str, str], ...] = ()
    """The column name and the text of each description that SET OPTIONS sets. The table's own has an empty name."""


class DynamicAlterStatement(NamedTuple):
    """An ALTER TABLE whose details are known only at run time."""

    path: NamePath


class ExportStatement(NamedTuple):
    uri: Expression | None
    source: Query | NamePath
    """The exported query, or the path of the exported model."""


class DeclareStatement(NamedTuple):
    names: list[str]
    type: SchemaField | None
    default: Expression | None


class SetStatement(NamedTuple):
    names: list[str]
    value: Expression


class ExecuteImmediateStatement(NamedTuple):
    sql: Expression
    into: list[str]
    using: list[tuple[str | None, Expression]]


class CallStatement(NamedTuple):
    path: NamePath
    arguments: list[Expression]


class RoutineParameter(NamedTuple):
    """A routine's parameter. `type` is None for a templated parameter, and a struct of columns for a table."""

    name: str
    type: SchemaField | None
    mode: str
    """IN, OUT, INOUT or TABLE."""


class CreateRoutineStatement(NamedTuple):
    """A CREATE PROCEDURE or CREATE FUNCTION statement. `body` is None if the routine is not written in SQL."""

    path: NamePath
    kind: Literal["procedure", "function", "aggregate", "table function"]
    temporary: bool
    parameters: list[RoutineParameter]
    returns: SchemaField | None
    body: Statement | Query | Expression | None
    sql: str
    token_count: int
    if_not_exists: bool = False


class DropRoutineStatement(NamedTuple):
    path: NamePath


class BlockStatement(NamedTuple):
    body: list[Statement]
    handler: list[Statement] | None
    label: str | None = None


class BranchStatement(NamedTuple):
    """An IF or CASE statement. Each of `arms` is a list of conditions and a body. An ELSE arm has no conditions."""

    arms: list[tuple[list[Expression], list[Statement]]]


class LoopStatement(NamedTuple):
    body: list[Statement]
    token_count: int
    condition: Expression | None = None
    variable: str | None = None
    """The loop variable of a FOR loop. `condition` is then the query that it iterates over."""
    dynamic_token_count: int = 0
    """The token count of `body` if one of its statements can take a dataset name from a string, otherwise 0."""
    label: str | None = None
    skippable: bool = True
    """Whether `body` can run zero times. False for LOOP and REPEAT."""


class TransactionStatement(NamedTuple):
    verb: Literal["BEGIN", "COMMIT", "ROLLBACK"]


ITERATION_LABEL_SUFFIX = " pass"
"""Appended to a loop's label to name its current iteration, which CONTINUE exits."""


class JumpStatement(NamedTuple):
    kind: Literal["RETURN", "RAISE", "BREAK"]
    label: str | None = None
    """The label of the block or loop to exit, in lower case."""


class NoOpStatement(NamedTuple):
    """A statement that moves no data."""


class UnparsedStatement(NamedTuple):
    """A statement that could not be parsed, with the effects that its first tokens suggest."""

    reason: str
    target: NamePath = ()
    """The table or routine that the statement appears to replace or modify."""
    temporary: bool = False
    variables: tuple[str, ...] = ()
    """The variables that the statement appears to declare or set."""
    is_routine: bool = False
    may_change_schema: bool = True
    """The statement may change the columns of `target`, and not only its rows."""
    runs_unknown_sql: bool = False
    """The statement runs SQL whose text is unavailable, which may create temporary tables with any name."""


StatementNode: TypeAlias = (
    QueryStatement
    | AssertStatement
    | CreateStatement
    | InsertStatement
    | ModifyStatement
    | TruncateStatement
    | DropStatement
    | RenameTableStatement
    | AlterStatement
    | DynamicAlterStatement
    | ExportStatement
    | DeclareStatement
    | SetStatement
    | ExecuteImmediateStatement
    | CallStatement
    | CreateRoutineStatement
    | DropRoutineStatement
    | BlockStatement
    | BranchStatement
    | LoopStatement
    | JumpStatement
    | TransactionStatement
    | NoOpStatement
    | UnparsedStatement
)


class Statement(NamedTuple):
    """A statement with its first line and its zero-based `number` in the script, counting nested statements."""

    node: StatementNode
    line: int
    number: int
