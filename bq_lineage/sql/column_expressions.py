"""Find the SQL expressions that compute each output column of a script, and the SQL that determines its rows.

The script is resolved with a marker source on each select item and assigned value. The markers then follow the same
paths as real sources: through CTEs, stars, set operations and temporary tables.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from bq_lineage.model import ColumnSource, Dataset, Flow
from bq_lineage.sql.context import ScriptContext
from bq_lineage.sql.limits import MAX_SCRIPT_CHARACTERS, SqlAnalysisError
from bq_lineage.sql.literals import MASK
from bq_lineage.sql.parsing.scripts import parse_script
from bq_lineage.sql.parsing.tokens import QUOTED_NAME, SET_OPERATORS, STRING, TokenCursor, ValueSpan, is_name
from bq_lineage.sql.script import interpret_statements

_MARKER_DATASET = Dataset("expression", "")


class SqlExpression(NamedTuple):
    """A select item with its alias, or a value that DML assigns."""

    text: str
    """The source text, with one space in place of each run of whitespace and comments."""
    line: int
    fingerprint: str
    """`text` with normalized spacing and case."""
    is_copy: bool
    """Whether the expression is only a column reference, with no alias."""


class OutputExpressions(NamedTuple):
    """The expressions that one output depends on, in source order."""

    columns: dict[str, tuple[SqlExpression, ...]]
    """The expressions of each top-level column, by lower-case name."""
    rows: tuple[SqlExpression, ...]
    """The expressions whose results are used in a filter, or as a join, group or sort key."""


class ScriptExpressions(NamedTuple):
    outputs: dict[Dataset | None, OutputExpressions]
    """The key None represents the script's last query."""
    row_fingerprint: str
    """The normalized script without its column expressions, except for those that DISTINCT compares."""
    fingerprint: str
    """The whole normalized script."""
    is_complete: bool
    """Whether every statement was analyzed."""


def find_expressions(sql: str, context: ScriptContext) -> ScriptExpressions | None:
    """Return the expressions of `sql`, which may be masked, or None if it cannot be analyzed.

    >>> sql = "WITH c AS (SELECT price * 2 AS doubled FROM ds.t) SELECT SUM(doubled) AS total FROM c"
    >>> columns = find_expressions(sql, ScriptContext("acme")).outputs[None].columns
    >>> [expression.text for expression in columns["total"]]
    ['price * 2 AS doubled', 'SUM(doubled) AS total']
    """
    if len(sql) > MAX_SCRIPT_CHARACTERS:
        return None
    spans: list[ValueSpan] = []
    try:
        cursor = TokenCursor(sql.replace(f"{MASK}.{MASK}", MASK))  # A masked float is not a valid token sequence.
        cursor.value_spans = spans
        statements, statement_count = parse_script(cursor)
        markers = {id(span.node): ColumnSource(_MARKER_DATASET, str(index)) for index, span in enumerate(spans)}
        lineage = interpret_statements(statements, statement_count, replace(context, value_markers=markers))
    except (SqlAnalysisError, RecursionError):
        return None
    words = _normalize_tokens(cursor)
    index = _ExpressionIndex(cursor, spans, words)
    outputs = {flow.output: index.find_for_flow(flow) for flow in filter(None, (*lineage.flows, lineage.result))}
    is_complete = all(item.level == "column" for item in lineage.unresolved)
    return ScriptExpressions(outputs, " ".join(_list_row_words(cursor, spans, words)), " ".join(words), is_complete)


def _normalize_tokens(cursor: TokenCursor) -> list[str]:
    """Return the text of each token of `cursor`, in upper case unless it is quoted."""
    return [
        cursor.get_source_text(index, index) if word in (STRING, QUOTED_NAME) else token.text.upper()
        for index, (token, word) in enumerate(zip(cursor.tokens, cursor.words, strict=False))
    ]


class _ExpressionIndex:
    """Converts marker sources to expressions. Each span is converted once."""

    def __init__(self, cursor: TokenCursor, spans: list[ValueSpan], words: list[str]) -> None:
        self._cursor = cursor
        self._spans = spans
        self._words = words
        self._expressions: dict[tuple[int, int], SqlExpression] = {}

    def find_for_flow(self, flow: Flow) -> OutputExpressions:
        sources_by_column: dict[str, list[ColumnSource]] = {}
        for path, sources in flow.columns:
            sources_by_column.setdefault(path.partition(".")[0].lower(), []).extend(sources)
        columns = {name: tuple(self._find_for_sources(sources)) for name, sources in sources_by_column.items()}
        return OutputExpressions(columns, tuple(self._find_for_sources(flow.row_sources)))

    def _find_for_sources(self, sources: Iterable[ColumnSource]) -> Iterator[SqlExpression]:
        """Yield the expressions that the markers in `sources` represent, except those nested in another of them."""
        spans = (self._spans[int(source.field)] for source in sources if source.dataset == _MARKER_DATASET)
        previous_end = 0
        for start, end in sorted({(span.start, span.end) for span in spans}):
            if start >= previous_end:
                previous_end = end
                if (start, end) not in self._expressions:
                    self._expressions[start, end] = self._build_expression(start, end)
                yield self._expressions[start, end]

    def _build_expression(self, start: int, end: int) -> SqlExpression:
        cursor = self._cursor
        words = cursor.words[start:end]
        is_copy = all(map(is_name, words[::2])) and set(words[1::2]) <= {"."}
        tokens = cursor.tokens
        text = "".join(
            " " * (index > start and tokens[index].start > tokens[index - 1].end + 1)
            + cursor.get_source_text(index, index)
            for index in range(start, end)
        )
        return SqlExpression(text, tokens[start].line, " ".join(self._words[start:end]), is_copy)


def _list_row_words(cursor: TokenCursor, spans: list[ValueSpan], words: list[str]) -> Iterator[str]:
    """Yield the `words` outside `spans`. A span in a query that removes duplicate rows is kept."""
    ends_by_start = {span.start: span.end for span in spans}
    is_distinct = _find_distinct_tokens(cursor.words)
    index = 0
    previous_word = ""
    while index < len(words):
        if index in ends_by_start and not is_distinct[index]:
            index = ends_by_start[index]
            index += cursor.words[index] == ","
            continue
        if words[index] != "," or previous_word != "*":  # An item that is added after a star changes no rows.
            yield words[index]
        previous_word = words[index]
        index += 1


def _find_distinct_tokens(words: list[str]) -> list[bool]:
    """Return whether each of `words` shares its statement and parentheses with a SELECT DISTINCT or UNION DISTINCT."""
    open_groups = [-1]
    group_indexes = []
    distinct_groups = set()
    for index, (previous_word, word) in enumerate(zip(chain([""], words), words, strict=False)):
        group_indexes.append(open_groups[-1])
        if word == "(":
            open_groups.append(index)
        elif word == ")" and len(open_groups) > 1:
            open_groups.pop()
        elif word == ";":
            open_groups = [index]
        elif word == "DISTINCT" and previous_word in ("SELECT", *SET_OPERATORS):
            distinct_groups.add(open_groups[-1])
    return [group in distinct_groups for group in group_indexes]
