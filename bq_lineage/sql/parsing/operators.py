"""Group a chain of operands by operator precedence.

Lineage needs only three precedence levels: logic, comparison and all other operators. The tree for a chain of any
length is therefore at most three nodes deep.
"""

from bq_lineage.sql.parsing.tree import Expression, Operation

_LOGIC, _COMPARISON, _ARITHMETIC = range(3)
UNARY_OPERATOR = "prefix"
"""Represents `-`, `+` and `~` before an operand, as a binary operator whose left operand is `ZERO`."""
PRECEDENCE = {
    **dict.fromkeys(("AND", "OR"), _LOGIC),
    **dict.fromkeys(("=", "!=", "<>", "<", ">", "<=", ">=", "LIKE", "BETWEEN", "IN", "IS"), _COMPARISON),
    **dict.fromkeys(("+", "-", "*", "/", "||", "&", "|", "^", UNARY_OPERATOR), _ARITHMETIC),
}


def build_operation_tree(operands: list[Expression], operators: list[str]) -> Expression:
    """Return the expression tree for `operands`, where `operators[i]` joins `operands[i]` and `operands[i + 1]`."""
    if not operators:
        return operands[0]
    precedences = list(map(PRECEDENCE.__getitem__, operators))
    min_precedence = min(precedences)
    if min_precedence == _ARITHMETIC:
        return Operation(
            "CONCATENATION" if operators.count("||") == len(operators) else "ARITHMETIC", operands, operators
        )
    if min_precedence < max(precedences):
        groups = []
        start = 0
        for index, precedence in enumerate([*precedences, min_precedence]):
            if precedence == min_precedence:
                groups.append(build_operation_tree(operands[start : index + 1], operators[start:index]))
                start = index + 1
        operands = groups
        operators = [operator for operator in operators if PRECEDENCE[operator] == min_precedence]
    return Operation("LOGIC" if min_precedence == _LOGIC else "COMPARISON", operands, operators)
