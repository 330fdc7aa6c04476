"""Recognize the queries that return no rows, which scripts use to copy a table's columns without its data."""

from bq_lineage.sql.parsing import tree
from bq_lineage.sql.resolving.session import SqlSession


def is_empty_query(query: tree.Query, session: SqlSession) -> bool:
    """Return whether `LIMIT 0` or a constant false condition leaves `query` without any data from its tables."""
    for step in reversed(query.steps):
        if not isinstance(step, tree.FilterOrSortStep):
            if not isinstance(step, tree.SetOperation) or step is not query.steps[0]:
                return False
            return all(is_empty_query(branch, session) for branch in (query._replace(steps=[]), *step.queries))
        if step.subtype == "FILTER" and _is_false_or_zero(step.expressions[0], session):
            return True
    first = query.first
    if isinstance(first, tree.Query):
        return is_empty_query(first, session)
    if not isinstance(first, tree.Select):
        return False
    if any(_is_false_or_zero(condition, session) for condition in first.filters):
        return True
    if _may_read_table_without_rows(first):
        return False
    joins = first.source.joins if first.source else []
    if (
        len(joins) == 1
        and isinstance(subquery := joins[0].item.source, tree.Query)
        and is_empty_query(subquery, session)
    ):
        return True
    return _is_false_or_zero(first.where, session)


def _is_false_or_zero(expression: tree.Expression | None, session: SqlSession) -> bool:
    if isinstance(expression, tree.Constant):
        session.is_literal_dependent = True  # `LIMIT 0` and `LIMIT 9` have one fingerprint, as do `1 = 0` and `1 = 1`.
    return expression in (tree.FALSE, tree.ZERO)


def _may_read_table_without_rows(select: tree.Select) -> bool:
    """Return whether `select` has a subquery in its select list. With an aggregate, it runs even if no row matches."""
    expressions = (item.expression for item in select.items if isinstance(item, tree.SelectItem))
    return any(
        isinstance(node, tree.Subquery) for expression in expressions for node in tree.walk_expression(expression)
    )
