"""Parse a script into statements and blocks. A statement with a syntax error becomes an `UnparsedStatement`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from bq_lineage.model import SchemaField
from bq_lineage.sql.limits import SqlAnalysisError
from bq_lineage.sql.parsing import ddl, dml, queries
from bq_lineage.sql.parsing.expressions import parse_expression
from bq_lineage.sql.parsing.statements import (
    ITERATION_LABEL_SUFFIX,
    AssertStatement,
    BlockStatement,
    BranchStatement,
    CallStatement,
    CreateRoutineStatement,
    DeclareStatement,
    ExecuteImmediateStatement,
    JumpStatement,
    LoopStatement,
    QueryStatement,
    RoutineParameter,
    SetStatement,
    Statement,
    StatementNode,
    TransactionStatement,
    TruncateStatement,
    UnparsedStatement,
)
from bq_lineage.sql.parsing.tokens import END, TokenCursor, is_name
from bq_lineage.sql.parsing.tree import Constant, Expression, Query, QueryParameter
from bq_lineage.sql.parsing.types import parse_type

_BLOCK_END_WORDS = frozenset(("END", "ELSE", "ELSEIF", "WHEN", "EXCEPTION", "UNTIL"))
_COMPOUND_START_WORDS = frozenset(("BEGIN", "IF", "CASE", "LOOP", "WHILE", "REPEAT", "FOR"))
# Keywords and option names that mark a statement which can take a dataset name from a string.
_DYNAMIC_NAME_WORDS = frozenset(("EXECUTE", "CALL", "EXPORT", "URIS", "DATASET_ID", "DATASET_PROJECT_ID"))


def parse_script(cursor: TokenCursor) -> tuple[list[Statement], int]:
    """Return the top-level statements at `cursor` and the statement count, including nested statements.

    Raises `SqlAnalysisError` if blocks are nested deeper than `MAX_NESTING_DEPTH`.
    """
    parser = _ScriptParser(cursor)
    return parser.parse_body(nested=False), parser.statement_count


class _ScriptParser:
    def __init__(self, cursor: TokenCursor) -> None:
        self.cursor = cursor
        self.statement_count = 0
        self.block_errors: list[Statement] = []
        """Syntax errors in block conditions and END clauses. The statements in those blocks are still parsed."""

    def parse_body(self, *, nested: bool = True) -> list[Statement]:
        """Parse statements up to the end of the script or, if `nested`, up to the end of the enclosing block."""
        cursor = self.cursor
        statements: list[Statement] = []
        cursor.increase_depth()
        while True:
            while cursor.match(";"):
                pass
            if cursor.word == END or (nested and cursor.word in _BLOCK_END_WORDS):
                cursor.depth -= 1
                return statements
            statements.append(self._parse_statement())
            if not nested:
                statements += self.block_errors
                self.block_errors.clear()

    def _parse_statement(self) -> Statement:
        cursor = self.cursor
        label = None
        if cursor.peek() == ":" and cursor.peek(2) in _COMPOUND_START_WORDS:
            label = _get_label(cursor)
            cursor.index += 2
        line = cursor.line
        statement_number = self.statement_count
        start = cursor.index
        depth = cursor.depth
        self.statement_count += 1
        word = cursor.word
        if word in _COMPOUND_START_WORDS and not (word == "BEGIN" and cursor.peek() in ("TRANSACTION", "TRAN", ";")):
            return Statement(self._parse_compound_statement(label), line, statement_number)
        try:
            node = self._parse_simple_statement()
            if cursor.word not in (";", "END", END):
                raise cursor.build_syntax_error("the end of the statement")
        except SqlAnalysisError as error:
            error_index = cursor.index
            cursor.index = start
            cursor.depth = depth
            node = build_unparsed_statement(cursor, str(error))
            is_procedure = "PROCEDURE" in cursor.words[start : start + 4]
            cursor.index = error_index if is_procedure else start
            while cursor.word not in (";", END):
                if is_procedure and cursor.word == "BEGIN":
                    self._parse_compound_statement()  # Skip the procedure body, so that it is not treated as executed.
                else:
                    cursor.index += 1
        return Statement(node, line, statement_number)

    def _record_block_error(self, error: SqlAnalysisError) -> None:
        self.block_errors.append(Statement(UnparsedStatement(str(error)), self.cursor.line, self.statement_count - 1))

    def _parse_condition(self, *terminators: str) -> Expression:
        """Parse a condition that ends at one of `terminators`, and consume any THEN or DO after it."""
        cursor = self.cursor
        start = cursor.index
        depth = cursor.depth
        try:
            condition = parse_expression(cursor)
            if cursor.word not in terminators:
                raise cursor.build_syntax_error(terminators[0])
        except SqlAnalysisError as error:
            self._record_block_error(error)
            cursor.index = start
            cursor.depth = depth
            condition = Constant("NULL")
            cursor.skip_to(*terminators)
        cursor.match_any("THEN", "DO")
        return condition

    def _parse_block_end(self, *words: str) -> None:
        """Parse END, followed by `words` and an optional label."""
        cursor = self.cursor
        if not cursor.match("END", *words):
            self._record_block_error(cursor.build_syntax_error(" ".join(("END", *words))))
        elif is_name(cursor.word) and cursor.peek() in (";", END):
            cursor.index += 1

    def _parse_compound_statement(self, label: str | None = None) -> StatementNode:
        cursor = self.cursor
        word = cursor.word
        start = cursor.index
        cursor.index += 1
        if word == "BEGIN":
            body = self.parse_body()
            handler = self.parse_body() if cursor.match("EXCEPTION", "WHEN", "ERROR", "THEN") else None
            self._parse_block_end()
            return BlockStatement(body, handler, label)
        if word in ("IF", "CASE"):
            return self._parse_branch_statement(word)
        variable = None
        if word == "FOR" and is_name(cursor.word) and cursor.peek() == "IN":
            variable = cursor.parse_name().lower()
            cursor.index += 1
        condition = self._parse_condition("DO") if word in ("WHILE", "FOR") else None
        body_start = cursor.index
        body = self.parse_body()
        dynamic_token_count = (
            0 if _DYNAMIC_NAME_WORDS.isdisjoint(cursor.words[body_start : cursor.index]) else cursor.index - body_start
        )
        if word == "REPEAT" and cursor.match("UNTIL"):
            condition = self._parse_condition("END")
        self._parse_block_end(word)
        return LoopStatement(
            body, cursor.index - start, condition, variable, dynamic_token_count, label, word in ("WHILE", "FOR")
        )

    def _parse_branch_statement(self, word: str) -> BranchStatement:
        cursor = self.cursor
        arms: list[tuple[list[Expression], list[Statement]]] = []
        subject = [] if word == "IF" or cursor.word == "WHEN" else [self._parse_condition("WHEN")]
        while (word == "IF" and not arms) or cursor.match("ELSEIF" if word == "IF" else "WHEN"):
            arms.append(([*subject, self._parse_condition("THEN")], self.parse_body()))
        if cursor.match("ELSE"):
            arms.append(([], self.parse_body()))
        self._parse_block_end(word)
        return BranchStatement(arms)

    def _parse_simple_statement(self) -> StatementNode:
        cursor = self.cursor
        if queries.is_query_start(cursor):
            return QueryStatement(queries.parse_query(cursor))
        start = cursor.index
        if cursor.match("CREATE"):
            replace = cursor.match("OR", "REPLACE")
            temporary = bool(cursor.match_any("TEMP", "TEMPORARY"))
            if kind := ddl.parse_routine_kind(cursor):
                return self._parse_create_routine(kind, temporary, start)
            return ddl.parse_create(cursor, replace=replace, temporary=temporary)
        parse_statement = _STATEMENT_PARSERS.get(cursor.word)
        if parse_statement is None:
            raise cursor.build_syntax_error("a statement")
        cursor.index += 1
        return parse_statement(cursor)

    def _parse_create_routine(self, kind: ddl.RoutineKind, temporary: bool, start: int) -> CreateRoutineStatement:
        cursor = self.cursor
        if_not_exists = cursor.match("IF", "NOT", "EXISTS")
        path = cursor.parse_path()
        parameters = cursor.parse_bracketed_list(_parse_routine_parameter)
        return_type = (_parse_table_type(cursor) or parse_type(cursor)) if cursor.match("RETURNS") else None
        body: Statement | Query | Expression | None = None
        cursor.skip_to("LANGUAGE", "AS", "BEGIN")
        if cursor.match("LANGUAGE", "SQL"):
            cursor.skip_to("AS", "BEGIN")
        if cursor.word == "BEGIN":
            body = self._parse_statement()
        elif cursor.match("AS"):
            body = queries.parse_query(cursor) if kind == "table function" else parse_expression(cursor)
        if kind != "procedure" or body is None:
            cursor.skip_to()
        sql = cursor.get_source_text(start, cursor.index - 1)
        return CreateRoutineStatement(
            path, kind, temporary, parameters, return_type, body, sql, cursor.index - start, if_not_exists
        )


def _parse_table_type(cursor: TokenCursor) -> SchemaField | None:
    if not cursor.match("TABLE", "<"):
        return None
    columns = cursor.parse_list(lambda _: parse_type(cursor, cursor.parse_name()))
    cursor.expect(">")
    return SchemaField("", "STRUCT", tuple(columns))


def _parse_routine_parameter(cursor: TokenCursor) -> RoutineParameter:
    has_mode = cursor.word == "IN" or (is_name(cursor.peek()) and cursor.peek(2) not in (",", ")", "("))
    mode = (cursor.match_any("IN", "OUT", "INOUT") if has_mode else None) or "IN"
    name = cursor.parse_name().lower()
    if (declared_type := _parse_table_type(cursor)) or cursor.match("ANY", "TABLE"):
        mode = "TABLE"
    elif cursor.word != "ANY":
        declared_type = parse_type(cursor)
    cursor.skip_to(",", ")")
    return RoutineParameter(name, declared_type, mode)


def _parse_variable_name(cursor: TokenCursor) -> str:
    if cursor.word == "@" and isinstance(parameter := parse_expression(cursor, stop="="), QueryParameter):
        return str(parameter.key)
    return cursor.parse_name().lower()


def _parse_declare(cursor: TokenCursor) -> DeclareStatement:
    names = cursor.parse_list(_parse_variable_name)
    declared_type = None if cursor.word == "DEFAULT" else parse_type(cursor)
    return DeclareStatement(names, declared_type, parse_expression(cursor) if cursor.match("DEFAULT") else None)


def _parse_set(cursor: TokenCursor) -> SetStatement:
    names = cursor.parse_bracketed_list(_parse_variable_name) if cursor.word == "(" else [_parse_variable_name(cursor)]
    cursor.expect("=")
    return SetStatement(names, parse_expression(cursor))


def _parse_using_argument(cursor: TokenCursor) -> tuple[str | None, Expression]:
    value, name = queries.parse_select_item(cursor)
    return name, value


def _parse_execute_immediate(cursor: TokenCursor) -> ExecuteImmediateStatement:
    cursor.expect("IMMEDIATE")
    sql = parse_expression(cursor)
    into = cursor.parse_list(_parse_variable_name) if cursor.match("INTO") else []
    using = cursor.parse_list(_parse_using_argument) if cursor.match("USING") else []
    return ExecuteImmediateStatement(
        sql, into or (cursor.parse_list(_parse_variable_name) if cursor.match("INTO") else []), using
    )


def _parse_assert(cursor: TokenCursor) -> AssertStatement:
    condition = parse_expression(cursor)
    if cursor.match("AS"):
        parse_expression(cursor)
    return AssertStatement(condition)


def _parse_truncate(cursor: TokenCursor) -> TruncateStatement:
    cursor.expect("TABLE")
    return TruncateStatement(cursor.parse_path())


def _get_label(cursor: TokenCursor) -> str:
    return cursor.tokens[cursor.index].text.strip("`").lower()


def _parse_loop_jump(cursor: TokenCursor, label_suffix: str = "") -> JumpStatement:
    label = _get_label(cursor) + label_suffix if is_name(cursor.word) else None
    cursor.skip_to()
    return JumpStatement("BREAK", label)


def _build_constant_parser(node: StatementNode) -> Callable[[TokenCursor], StatementNode]:
    """Return a parser that skips the rest of the statement and returns `node`."""

    def parse_statement(cursor: TokenCursor) -> StatementNode:
        cursor.skip_to()
        return node

    return parse_statement


_STATEMENT_PARSERS: dict[str, Callable[[TokenCursor], StatementNode]] = {
    "INSERT": dml.parse_insert,
    "UPDATE": dml.parse_update,
    "DELETE": dml.parse_delete,
    "MERGE": dml.parse_merge,
    "TRUNCATE": _parse_truncate,
    "ALTER": ddl.parse_alter,
    "DROP": ddl.parse_drop,
    "LOAD": ddl.parse_load,
    "EXPORT": ddl.parse_export,
    "DECLARE": _parse_declare,
    "SET": _parse_set,
    "EXECUTE": _parse_execute_immediate,
    "CALL": lambda cursor: CallStatement(cursor.parse_path(), cursor.parse_bracketed_list(parse_expression)),
    "ASSERT": _parse_assert,
    "RETURN": _build_constant_parser(JumpStatement("RETURN")),
    "RAISE": _build_constant_parser(JumpStatement("RAISE")),
    **dict.fromkeys(("BREAK", "LEAVE"), _parse_loop_jump),
    **dict.fromkeys(("CONTINUE", "ITERATE"), lambda cursor: _parse_loop_jump(cursor, ITERATION_LABEL_SUFFIX)),
    "BEGIN": _build_constant_parser(TransactionStatement("BEGIN")),
    "COMMIT": _build_constant_parser(TransactionStatement("COMMIT")),
    "ROLLBACK": _build_constant_parser(TransactionStatement("ROLLBACK")),
    **dict.fromkeys(("GRANT", "REVOKE", "UNDROP"), ddl.parse_no_op),
}


def build_unparsed_statement(cursor: TokenCursor, reason: str) -> UnparsedStatement:
    """Return an `UnparsedStatement` with `reason` and the target or variables that the tokens at `cursor` suggest."""
    statement = UnparsedStatement(reason)
    with suppress(SqlAnalysisError):
        if cursor.match_any("DECLARE", "SET"):
            cursor.match("(")
            return statement._replace(variables=tuple(cursor.parse_list(_parse_variable_name)))
        if verb := cursor.match_any("CREATE", "ALTER", "DROP", "UPDATE", "MERGE", "TRUNCATE", "LOAD"):
            cursor.match("DATA")
            cursor.match("OR", "REPLACE")
            cursor.match_any("INTO", "OVERWRITE")
            temporary = bool(cursor.match_any("TEMP", "TEMPORARY"))
            is_routine = ddl.parse_routine_kind(cursor) is not None
            if not is_routine:
                ddl.parse_dataset_kind(cursor)
            if cursor.match("IF"):
                cursor.match("NOT")
                cursor.match("EXISTS")
            may_change_schema = verb not in ("UPDATE", "MERGE", "TRUNCATE")
            return statement._replace(
                target=cursor.parse_path(),
                temporary=temporary,
                is_routine=is_routine,
                may_change_schema=may_change_schema,
            )
        if cursor.match("EXECUTE"):
            cursor.skip_to("INTO")
            cursor.expect("INTO")
            return statement._replace(variables=tuple(cursor.parse_list(_parse_variable_name)))
    return statement
