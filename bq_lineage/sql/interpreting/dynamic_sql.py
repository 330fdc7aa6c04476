"""Parse the SQL of an EXECUTE IMMEDIATE, in which placeholders mark the parts that are known only at run time."""

from bq_lineage.sql.parsing.ddl import NON_DATA_OBJECT_WORDS
from bq_lineage.sql.parsing.scripts import build_unparsed_statement, parse_script
from bq_lineage.sql.parsing.statements import DynamicAlterStatement, NoOpStatement, StatementNode, UnparsedStatement
from bq_lineage.sql.parsing.tokens import (
    END,
    LITERAL_PLACEHOLDER,
    NUMBER,
    PLACEHOLDER,
    STRING,
    TokenCursor,
    has_placeholder,
)
from bq_lineage.sql.resolving.scope import StatementContext

_WORDS_BEFORE_OPERAND = ("=", "!=", "<>", "<", ">", "<=", ">=", "WHERE", "AND", "OR", "BETWEEN", "INTERVAL", "LIMIT")
_UNKNOWN_SQL_MESSAGE = "EXECUTE IMMEDIATE runs SQL that is built at run time"
_PARTIAL_SQL_MESSAGE = "EXECUTE IMMEDIATE runs SQL that is partly built at run time"


def parse_dynamic_sql(sql: str, context: StatementContext) -> list[StatementNode]:
    """Return the statements in `sql`.

    A placeholder for a literal does not affect lineage. A placeholder for a list or an operand is reported as
    unresolved, and the rest of the statement is parsed. With any other placeholder, only the first words are used.
    """
    cursor = TokenCursor(sql)
    context.session.consume_budget(len(cursor.tokens))
    words = cursor.words
    placeholder_indexes = []
    for index, token in enumerate(cursor.tokens):
        if token.text == LITERAL_PLACEHOLDER and words[index - 1] not in (".", "-"):
            words[index] = NUMBER
        elif words[index] != STRING and has_placeholder(token.text):
            placeholder_indexes.append(index)
    if not placeholder_indexes:
        return [statement.node for statement in parse_script(cursor)[0]]
    fallback = _classify_by_prefix(cursor, placeholder_indexes[0])
    if not isinstance(fallback, UnparsedStatement) or not all(
        _is_list_placeholder(words, index) or _is_operand_placeholder(words, index) for index in placeholder_indexes
    ):
        return [fallback]
    cursor.index = 0
    nodes = [statement.node for statement in parse_script(cursor)[0]]
    if any(isinstance(node, UnparsedStatement) for node in nodes):
        return [fallback]
    # An INSERT's column list contains only names, and its select or VALUES list is assumed to repeat them.
    # Any other placeholder may contain a subquery, and so may hide an input table.
    has_insert_column_list = any(
        words[index - 1] == "(" and words[index + 2] in ("SELECT", "VALUES") for index in placeholder_indexes
    )
    has_operand = any(_is_operand_placeholder(words, index) for index in placeholder_indexes)
    context.add_unresolved(_PARTIAL_SQL_MESSAGE, affects_tables=has_operand or not has_insert_column_list)
    return nodes


def _is_list_placeholder(words: list[str], index: int) -> bool:
    """Return whether `words[index]` replaces whole items: in a select list, parentheses, IN, or a MERGE's SET."""
    previous_word = words[index - 1]
    next_word = words[index + 1]
    is_in_list = previous_word in ("(", ",", "SELECT") and next_word in (")", ",", "FROM")
    is_set_list = previous_word == "SET" and next_word in ("WHEN", ";", END)
    return words[index] == PLACEHOLDER and (is_in_list or previous_word == "IN" or is_set_list)


def _is_operand_placeholder(words: list[str], index: int) -> bool:
    """Return whether `words[index]` is a placeholder in a position where only a value or a condition is valid."""
    return (
        words[index] == PLACEHOLDER and words[index - 1] in _WORDS_BEFORE_OPERAND and words[index + 1] not in (".", "(")
    )


def _classify_by_prefix(cursor: TokenCursor, placeholder_index: int) -> StatementNode:
    """Return a statement that is based only on the words before `placeholder_index`."""
    words = cursor.words[:placeholder_index]
    statement = build_unparsed_statement(cursor, _UNKNOWN_SQL_MESSAGE)
    has_known_target = bool(statement.target) and not has_placeholder("".join(statement.target))
    if words[:1] in (["GRANT"], ["REVOKE"]) or (words[:1] == ["ALTER"] and "OPTIONS" in words):
        return NoOpStatement()
    if words[:1] in (["CREATE"], ["ALTER"], ["DROP"]) and NON_DATA_OBJECT_WORDS.intersection(words[1:2]) - {"EXTERNAL"}:
        return NoOpStatement()
    if words[:2] == ["ALTER", "TABLE"] and has_known_target and "TO" not in words:
        return DynamicAlterStatement(statement.target)
    if has_known_target:
        return statement
    return statement._replace(target=(), runs_unknown_sql=statement.temporary or not words)
