"""Limits on SQL analysis. Every limit that rejects SQL is higher than BigQuery's own."""

MAX_SCRIPT_CHARACTERS = 2_000_000
"""The maximum length of one script. BigQuery accepts 1,024,000 characters."""
MAX_NESTING_DEPTH = 500
"""The maximum nesting depth of brackets, subqueries, CASE expressions and blocks."""
MAX_COLUMNS = 50_000
"""The maximum number of columns in one row, including struct fields, and of sources of one column.

A BigQuery table has at most 10,000 columns.
"""
MAX_JOINS = 2000
"""The maximum number of joins in one FROM clause. BigQuery allows 1,000 tables in a query."""
MAX_ARRAY_ELEMENTS = 10_000
"""The maximum length of a constant array whose string values are tracked. BigQuery loads from at most 10,000 URIs."""
MAX_CALL_DEPTH = 60
"""The maximum depth of nested routine calls. BigQuery allows 50."""
MAX_REPEATED_TOKENS = 400_000
"""The budget of tokens that one script may analyze repeatedly.

A routine body is charged at each call, and a loop body or recursive CTE at each iteration. Other work that can grow
faster than the SQL text, such as searching hundreds of joined tables, is charged to the same budget.
"""
MAX_UNROLLED_TOKENS = MAX_REPEATED_TOKENS // 8
"""The maximum of a loop body's token count times its number of constant values, for the loop to be unrolled."""


class SqlAnalysisError(Exception):
    """A statement cannot be analyzed. The message gives the reason and never contains the value of a literal."""


STACK_OVERFLOW_MESSAGE = "The SQL is nested too deeply"


def get_error_message(error: SqlAnalysisError | RecursionError) -> str:
    """Return the message to report for `error` in an unresolved entry."""
    return str(error) if isinstance(error, SqlAnalysisError) else STACK_OVERFLOW_MESSAGE
