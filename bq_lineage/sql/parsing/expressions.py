"""Parse expressions: names, literals, subqueries, constructors and operators."""

from __future__ import annotations

from operator import eq, gt, lt, ne

from bq_lineage.sql.parsing import calls, queries
from bq_lineage.sql.parsing.operators import PRECEDENCE, UNARY_OPERATOR, build_operation_tree
from bq_lineage.sql.parsing.string_literals import parse_string_literal
from bq_lineage.sql.parsing.tokens import NUMBER, PLACEHOLDER, QUOTED_NAME, RESERVED_WORDS, STRING, TokenCursor, is_name
from bq_lineage.sql.parsing.tree import (
    FALSE,
    NULL,
    TRUE,
    ZERO,
    CaseExpression,
    Constant,
    Expression,
    FunctionCall,
    FunctionSpec,
    MemberKey,
    NameRef,
    QueryParameter,
    Subquery,
    Subscript,
    TupleExpression,
)
from bq_lineage.sql.parsing.types import parse_type

_COMPARATORS = {"=": eq, "!=": ne, "<>": ne, "<": lt, ">": gt}
_POSTFIX_WORDS = frozenset(("[", ".", "COLLATE"))
_CONTINUATION_WORDS = frozenset((*PRECEDENCE, *_POSTFIX_WORDS, "NOT", "(", STRING))
_PREFIX_OPERATORS = {"NOT": (NULL, "AND"), **dict.fromkeys("-+~", (ZERO, UNARY_OPERATOR))}
"""The left operand and binary operator that replace each prefix operator, with the same lineage and type."""
_RESERVED_FUNCTIONS = {"IF", "LEFT", "RIGHT", "CAST", "EXTRACT", "STRUCT", "UNNEST", "COLLATE", "RANGE", "GROUPING"}
_LITERAL_TYPES = {"DATE", "DATETIME", "TIME", "TIMESTAMP", "JSON", "NUMERIC", "BIGNUMERIC", "DECIMAL", "BIGDECIMAL"}
_KEYWORD_OPERANDS: dict[str, Expression] = {
    "NULL": NULL,
    "DEFAULT": NULL,
    "TRUE": TRUE,
    "FALSE": FALSE,
    PLACEHOLDER: QueryParameter(PLACEHOLDER),
}


def parse_expression(cursor: TokenCursor, stop: str | None = None) -> Expression:
    """Parse an expression, up to the first token that cannot continue it or up to the operator `stop`."""
    start = cursor.index
    words = cursor.words
    if is_name(words[start]):  # Fast path: most expressions are `column` or `table.column`.
        token = cursor.tokens[start]  # `tuple.__new__` skips the named tuple's slower constructor.
        if words[start + 1] not in _CONTINUATION_WORDS:
            cursor.index += 1
            return tuple.__new__(NameRef, ((token.text,), token.line))
        if words[start + 1] == "." and words[start + 3] not in _CONTINUATION_WORDS and is_name(words[start + 2]):
            cursor.index += 3
            return tuple.__new__(NameRef, ((token.text, cursor.tokens[start + 2].text), token.line))
    operands: list[Expression] = []
    operators: list[str] = []
    operator = None
    in_between_range = False
    while True:
        while prefix := _PREFIX_OPERATORS.get(words[cursor.index]):
            cursor.index += 1
            operands.append(prefix[0])
            operators.append(prefix[1])
        operand = _parse_is_operand(cursor) if operator == "IS" else _parse_operand(cursor)
        if words[cursor.index] in _POSTFIX_WORDS:
            operand = _parse_postfix_operators(cursor, operand)
        if operator in ("IN", "LIKE") and isinstance(operand, TupleExpression):
            operands += operand.values
            operators += ["="] * (len(operand.values) - 1)
        else:
            operands.append(operand)
        if (
            words[cursor.index] not in _CONTINUATION_WORDS
            or words[cursor.index] == stop
            or not (operator := _parse_binary_operator(cursor))
        ):
            return build_operation_tree(operands, operators) if operators else operands[0]
        operators.append("=" if in_between_range and operator == "AND" else operator)
        in_between_range = operator == "BETWEEN" or (in_between_range and operator != "AND")


def parse_condition(cursor: TokenCursor) -> Expression:
    """Parse a condition, folding a comparison of two digits, such as `1 = 0`, to TRUE or FALSE."""
    start = cursor.index
    condition = parse_expression(cursor)
    if cursor.index - start != 3 or not cursor.words[start] == cursor.words[start + 2] == NUMBER:
        return condition
    left, operator, right = (token.text for token in cursor.tokens[start : cursor.index])
    if operator not in _COMPARATORS or not (left == right or (len(left + right) == 2 and (left + right).isdigit())):
        return condition
    return TRUE if _COMPARATORS[operator](left, right) else FALSE


def _parse_binary_operator(cursor: TokenCursor) -> str | None:
    """Parse a binary operator and return an equivalent key of `PRECEDENCE`, or None if there is no operator."""
    words = cursor.words
    if words[cursor.index] == "NOT" and cursor.peek() in ("IN", "LIKE", "BETWEEN"):
        cursor.index += 1
    word = words[cursor.index]
    if word not in PRECEDENCE:
        return None
    cursor.index += 1
    if word == "IS":
        cursor.match("NOT")
        return "=" if cursor.match("DISTINCT", "FROM") else word
    if words[cursor.index] in ("ANY", "SOME", "ALL"):
        cursor.index += 1
        return "IN"
    return "|" if word in ("<", ">") and cursor.match(word) else word


def _parse_is_operand(cursor: TokenCursor) -> Expression:
    if not cursor.match_any("NULL", "TRUE", "FALSE", "UNKNOWN"):
        raise cursor.build_syntax_error("NULL, TRUE or FALSE")
    return NULL


def _parse_postfix_operators(cursor: TokenCursor, operand: Expression) -> Expression:
    """Parse the subscripts, field accesses and chained calls after `operand`. Each adds one nesting level."""
    initial_depth = cursor.depth
    while cursor.word in _POSTFIX_WORDS and cursor.peek() != "*":
        cursor.increase_depth()
        word = cursor.match_any(*_POSTFIX_WORDS)
        if word == "COLLATE":
            _parse_operand(cursor)
        elif word == "[":
            operand = Subscript(operand, parse_expression(cursor))
            cursor.expect("]")
        elif cursor.match("("):
            function = calls.build_function_spec(list(cursor.parse_path()))
            cursor.expect(")")
            operand = calls.parse_call(cursor, function, [operand])
        elif cursor.word == QUOTED_NAME or cursor.word.isidentifier():
            name = cursor.tokens[cursor.index].text
            cursor.index += 1
            if cursor.word == "(":
                operand = calls.parse_call(cursor, calls.build_function_spec([name]), [operand])
            else:
                operand = Subscript(operand, MemberKey(name))
        else:
            raise cursor.build_syntax_error("the name of a field")
    cursor.depth = initial_depth
    return operand


def _parse_operand(cursor: TokenCursor) -> Expression:
    start = cursor.index
    words = cursor.words
    word = words[start]
    next_word = words[start + 1]
    if word == QUOTED_NAME or (word not in RESERVED_WORDS and word.isidentifier()):
        if next_word == STRING and word in _LITERAL_TYPES:
            return parse_string_literal(cursor, parse_type(cursor).type or "")
        return _parse_name_or_call(cursor)
    if word == STRING:
        return parse_string_literal(
            cursor, "BYTES" if cursor.get_source_text(start, start)[:2].lower().startswith(("b", "rb")) else "STRING"
        )
    if word == NUMBER or (word == "." and next_word == NUMBER):
        cursor.index += 1 + (word == ".")
        text = cursor.get_source_text(start, cursor.index - 1)
        return Constant("INT64" if text.isdigit() or "x" in text.lower() else "FLOAT64", (text,))
    if word == "(":
        if cursor.is_query_parenthesis(start):
            return Subquery(queries.parse_parenthesized_query(cursor), "SCALAR")
        values = _parse_expression_list(cursor, "(", ")")
        if not values:
            raise cursor.build_syntax_error("an expression")
        return values[0] if len(values) == 1 else TupleExpression(values)
    if word in _KEYWORD_OPERANDS:
        cursor.index += 1
        return _KEYWORD_OPERANDS[word]
    if next_word == "(" and (word in _RESERVED_FUNCTIONS or word == "WITH"):
        cursor.index += 1
        return calls.parse_call(cursor, FunctionSpec(word), [])
    if next_word == "(" and word in ("ARRAY", "EXISTS"):
        cursor.index += 1
        return Subquery(queries.parse_parenthesized_query(cursor), "ARRAY" if word == "ARRAY" else "EXISTS")
    if next_word in ("<", "<>") and word in ("ARRAY", "STRUCT", "RANGE"):
        return _parse_typed_constructor(cursor, word)
    if word == "[" or (next_word == "[" and cursor.match("ARRAY")):
        return FunctionCall(FunctionSpec("["), _parse_expression_list(cursor, "[", "]"))
    if word in ("@", "?"):
        return _parse_parameter(cursor)
    if word not in ("CASE", "INTERVAL"):
        raise cursor.build_syntax_error("an expression")
    cursor.index += 1
    cursor.increase_depth()
    operand = _parse_case(cursor) if word == "CASE" else _parse_interval(cursor)
    cursor.depth -= 1
    return operand


def _parse_name_or_call(cursor: TokenCursor) -> Expression:
    index = cursor.index
    words = cursor.words
    tokens = cursor.tokens
    path = [tokens[index].text]
    line = tokens[index].line
    while words[index + 1] == "." and (words[index + 2] == QUOTED_NAME or words[index + 2].isidentifier()):
        index += 2
        path.append(tokens[index].text)
    cursor.index = index + 1
    return (
        calls.parse_call(cursor, calls.build_function_spec(path), [])
        if words[index + 1] == "("
        else NameRef(tuple(path), line)
    )


def _parse_expression_list(cursor: TokenCursor, opener: str, closer: str) -> list[Expression]:
    cursor.increase_depth()
    values = cursor.parse_bracketed_list(parse_expression, opener, closer)
    cursor.depth -= 1
    return values


def _parse_typed_constructor(cursor: TokenCursor, word: str) -> Expression:
    declared_type = parse_type(cursor)
    if word == "RANGE":
        return parse_string_literal(cursor, word)
    if word == "STRUCT":
        return calls.parse_call(cursor, FunctionSpec(word, type=declared_type), [])
    if cursor.is_query_parenthesis(cursor.index):
        return FunctionCall(
            FunctionSpec("CAST", type=declared_type), [Subquery(queries.parse_parenthesized_query(cursor), "ARRAY")]
        )
    return FunctionCall(FunctionSpec("[", type=declared_type), _parse_expression_list(cursor, "[", "]"))


def _parse_case(cursor: TokenCursor) -> CaseExpression:
    conditions = [] if cursor.word == "WHEN" else [parse_expression(cursor)]
    results: list[Expression] = []
    while not results or cursor.word == "WHEN":
        cursor.expect("WHEN")
        conditions.append(parse_expression(cursor))
        cursor.expect("THEN")
        results.append(parse_expression(cursor))
    if cursor.match("ELSE"):
        results.append(parse_expression(cursor))
    cursor.expect("END")
    return CaseExpression(conditions, results)


def _parse_interval(cursor: TokenCursor) -> FunctionCall:
    length = parse_expression(cursor)
    cursor.parse_name()
    if cursor.match("TO"):
        cursor.parse_name()
    return FunctionCall(FunctionSpec("INTERVAL"), [length])


def _parse_parameter(cursor: TokenCursor) -> QueryParameter:
    if cursor.match("?"):
        cursor.positional_parameter_count += 1
        return QueryParameter(cursor.positional_parameter_count - 1)
    prefix = "@@" if cursor.peek() == "@" else "@"
    cursor.index += len(prefix)
    cursor.skip()
    return QueryParameter(prefix + cursor.tokens[cursor.index - 1].text.lower())
