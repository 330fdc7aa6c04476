"""Tokenize a GoogleSQL script and provide a cursor over its tokens."""

import re
from collections.abc import Callable
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import ClassVar, NamedTuple, TypeVar

from sqlglot.dialects.bigquery import BigQuery
from sqlglot.errors import TokenError
from sqlglot.tokenizer_core import TokenType
from sqlglot.tokens import Tokenizer

from bq_lineage.sql.limits import MAX_NESTING_DEPTH, SqlAnalysisError
from bq_lineage.sql.parsing.escapes import decode_escapes

T = TypeVar("T")

QUOTED_NAME, STRING, NUMBER, END = "`", "'", "0", ""
"""The entries of `TokenCursor.words` for a quoted name, a string, a number and the end of the script."""

PLACEHOLDER = "\ue000"
"""Represents a part of a string, and therefore of dynamic SQL, that is known only at run time."""
LITERAL_PLACEHOLDER = "\ue001"
"""A `PLACEHOLDER` for a part that must be a number or another literal."""

RESERVED_WORDS = frozenset(
    """ALL AND ANY ARRAY AS ASC ASSERT_ROWS_MODIFIED AT BETWEEN BY CASE CAST COLLATE CREATE CROSS CUBE CURRENT DEFAULT
    DEFINE DESC DISTINCT ELSE END EXCEPT EXISTS EXTRACT FALSE FOLLOWING FOR FROM FULL GROUP GROUPING HAVING IF IGNORE
    IN INNER INTERSECT INTERVAL INTO IS JOIN LATERAL LEFT LIKE LIMIT NATURAL NOT NULL NULLS ON OR ORDER OUTER OVER
    PARTITION PRECEDING QUALIFY RANGE RECURSIVE RESPECT RIGHT ROLLUP ROWS SELECT SET SOME STRUCT TABLESAMPLE THEN TO
    TRUE UNBOUNDED UNION UNNEST USING WHEN WHERE WINDOW WITH""".split()  # noqa: SIM905
)
SET_OPERATORS = ("UNION", "INTERSECT", "EXCEPT")

DIALECT = BigQuery()
_QUOTES = ["'", '"', "'''", '"""']
_WORD_BY_TOKEN_TYPE = {
    TokenType.IDENTIFIER: QUOTED_NAME,
    TokenType.STRING: STRING,
    TokenType.RAW_STRING: STRING,
    TokenType.NUMBER: NUMBER,
    TokenType.HEX_STRING: NUMBER,
}
_QUOTED_OR_COMMENT = r"""(?:--|\#)[^\r\n]*+ | /\*.*?\*/
      | '{3}(?:[^'\\]++|\\.|'(?!''))*+'{3} | "{3}(?:[^"\\]++|\\.|"(?!""))*+"{3}
      | '(?!'')(?:[^'\\\n]++|\\.)*+' | "(?!"")(?:[^"\\\n]++|\\.)*+" | `(?:[^`\\\n]++|\\.)*+`"""
_TEXT_WITH_CLOSED_QUOTES = re.compile(
    rf"""(?: [^'"`\#/-]++ | {_QUOTED_OR_COMMENT} | /(?!\*) | - )*+""", re.VERBOSE | re.DOTALL
)
_NON_BRACKET_TEXT = re.compile(rf"""(?: [^'"`\#/()\[\]-]++ | {_QUOTED_OR_COMMENT} | [/-] )++""", re.VERBOSE | re.DOTALL)
_BRACKET_CHECK_MIN_COUNT = 100_000
_NESTING_LIMIT_MESSAGE = f"The SQL is nested more than {MAX_NESTING_DEPTH} levels deep"
_REST_OF_LINE = re.compile(r"[^\n]*")
_UNQUOTED_PATH = re.compile(r"(?:[\w$]++|-(?=\w)|:(?=\w)|\.(?=[\w*]))++\*?")


class _GoogleSqlTokenizer(Tokenizer):
    """GoogleSQL's lexical rules without keywords, because sqlglot reserves words that BigQuery allows as names."""

    QUOTES: ClassVar = list(_QUOTES)
    RAW_STRINGS: ClassVar = [
        (prefix + quote, quote)
        for quote in _QUOTES
        for prefix in ("r", "R", "b", "B", "rb", "rB", "Rb", "RB", "br", "bR", "Br", "BR")
    ]
    HEX_STRINGS: ClassVar = [("0x", ""), ("0X", "")]
    IDENTIFIERS: ClassVar = ["`"]
    IDENTIFIER_ESCAPES: ClassVar = ["\\"]
    STRING_ESCAPES: ClassVar = ["\\"]
    COMMENTS: ClassVar = ["--", "#", ("/*", "*/")]
    NESTED_COMMENTS = False
    KEYWORDS: ClassVar = {word: Tokenizer.KEYWORDS[word] for word in ("!=", "<>", "<=", ">=", "||", "=>", "->", "|>")}


def _replace_unclosed_quotes(sql: str) -> str:
    """Replace each unclosed quote or comment in `sql` with an invalid token, so that only its statement fails."""
    pieces = []
    start = 0
    while (end := _TEXT_WITH_CLOSED_QUOTES.match(sql, start).end()) < len(sql):  # type: ignore[union-attr]
        pieces += [sql[start:end], " \\ "]
        if sql.startswith(("'''", '"""', "/*"), end):
            return "".join(pieces)
        line = _REST_OF_LINE.match(sql, end)[0]  # type: ignore[index]
        pieces.append(";" if line.rstrip().endswith(";") else "")
        start = end + len(line)
    return "".join(pieces) + sql[start:]


def _check_bracket_depth(sql: str) -> None:
    """Raise `SqlAnalysisError` if `sql` has very many brackets and exceeds `MAX_NESTING_DEPTH`.

    This check runs before the tokenizer, which would take seconds on such input.
    """
    if sql.count("(") + sql.count("[") > _BRACKET_CHECK_MIN_COUNT:
        depths = accumulate(1 if bracket in "([" else -1 for bracket in _NON_BRACKET_TEXT.sub("", sql))
        if any(depth > MAX_NESTING_DEPTH for depth in depths):
            raise SqlAnalysisError(_NESTING_LIMIT_MESSAGE)


def has_placeholder(text: str) -> bool:
    return PLACEHOLDER in text or LITERAL_PLACEHOLDER in text


@lru_cache(maxsize=1 << 14)
def is_name(word: str) -> bool:
    """Return whether `word`, an entry of `TokenCursor.words`, is a quoted or unreserved identifier."""
    return word == QUOTED_NAME or (word not in RESERVED_WORDS and word.isidentifier())


class ValueSpan(NamedTuple):
    """A syntax tree `node` that computes a column, with its token indexes. `end` is exclusive."""

    node: object
    start: int
    end: int


class TokenCursor:
    """A position in the tokens of a script.

    `words` has one entry per token: its text in upper case, or `QUOTED_NAME`, `STRING` or `NUMBER`. It is padded with
    `END` for lookahead. `index` is the position of the current token, and `depth` is the current nesting depth.
    """

    def __init__(self, sql: str) -> None:
        sql = sql.replace("\ufeff", " ")
        self.sql = _replace_unclosed_quotes(sql)
        self.has_unclosed_quote = self.sql != sql
        _check_bracket_depth(self.sql)
        try:
            self.tokens = _GoogleSqlTokenizer(DIALECT).tokenize(self.sql)
        except TokenError:
            raise SqlAnalysisError(
                "The SQL has a character or an escape sequence that GoogleSQL does not allow"
            ) from None
        get_type_word = _WORD_BY_TOKEN_TYPE.get
        self.words = [get_type_word(token.token_type) or token.text.upper() for token in self.tokens] + [END] * 8
        if "\\" in sql and "`" in sql:
            self._decode_quoted_names()
        self.index = 0
        self.depth = 0
        self.positional_parameter_count = 0
        """The number of `?` parameters parsed so far."""
        self.bare_names: list[str] = []
        """The single-part paths parsed so far, in lower case."""
        self.value_spans: list[ValueSpan] | None = None
        """If a caller sets this to a list, the parser appends each select item and assigned value to it."""

    def _decode_quoted_names(self) -> None:
        for token, word in zip(self.tokens, self.words, strict=False):
            if word == QUOTED_NAME and "\\" in (text := self.sql[token.start + 1 : token.end]):
                token.text = decode_escapes(text)

    def record_value(self, start: int, node: T) -> T:
        """Return `node`, whose tokens begin at `start` and have just been consumed, and add it to `value_spans`."""
        if self.value_spans is not None:
            self.value_spans.append(ValueSpan(node, start, self.index))
        return node

    @property
    def word(self) -> str:
        return self.words[self.index]

    @property
    def line(self) -> int:
        return self.tokens[min(self.index, len(self.tokens) - 1)].line if self.tokens else 1

    def peek(self, offset: int = 1) -> str:
        """Return the word `offset` tokens after the current one, without advancing."""
        return self.words[self.index + offset]

    def match(self, word: str, *next_words: str) -> bool:
        """Consume `word` and `next_words` if they all come next, and return whether they did."""
        index = self.index
        if self.words[index] != word:
            return False
        for next_word in next_words:
            index += 1
            if self.words[index] != next_word:
                return False
        self.index = index + 1
        return True

    def match_any(self, *words: str) -> str | None:
        """Consume and return the current word if it is one of `words`. Otherwise return None."""
        word = self.words[self.index]
        if word not in words:
            return None
        self.index += 1
        return word

    def expect(self, *words: str) -> None:
        """Consume the sequence `words`, or raise `SqlAnalysisError`."""
        if not self.match(*words):
            raise self.build_syntax_error(" ".join(words))

    def build_syntax_error(self, expected: str) -> SqlAnalysisError:
        """Return a syntax error for the current line. `expected` describes the token that is required there."""
        return SqlAnalysisError(f"The statement could not be parsed: expected {expected} on line {self.line}")

    def increase_depth(self, levels: int = 1) -> None:
        """Add `levels` to `depth`, and raise `SqlAnalysisError` if it exceeds `MAX_NESTING_DEPTH`."""
        self.depth += levels
        if self.depth > MAX_NESTING_DEPTH:
            raise SqlAnalysisError(_NESTING_LIMIT_MESSAGE)

    def parse_name(self) -> str:
        if not is_name(self.words[self.index]):
            raise self.build_syntax_error("a name")
        self.index += 1
        return self.tokens[self.index - 1].text

    def get_source_text(self, first_index: int, last_index: int) -> str:
        """Return the SQL text of the tokens from `first_index` to `last_index`, inclusive."""
        return self.sql[self.tokens[first_index].start : self.tokens[last_index].end + 1]

    def parse_path(self) -> tuple[str, ...]:
        """Parse the dotted name of a table or routine.

        Unquoted parts are read from the SQL text, because a name such as `acme-1.2026_x` does not tokenize as a name.
        """
        if not is_name(self.word):
            raise self.build_syntax_error("the name of a table")
        tokens = self.tokens
        text = ""
        while True:
            token = tokens[self.index]
            if self.word == QUOTED_NAME:
                text += token.text
                self.index += 1
            elif match := _UNQUOTED_PATH.match(self.sql, token.start):
                text += match[0]
                while self.index < len(tokens) and tokens[self.index].start < match.end():
                    self.index += 1
            else:
                raise self.build_syntax_error("the name of a table")
            if self.sql[tokens[self.index - 1].end] != "." and not self.match("."):
                break
            if self.word == END:
                raise self.build_syntax_error("the name of a table")
            text += "."
        if "." not in text:
            self.bare_names.append(text.lower())
        return split_path(text)

    def parse_list(self, parse_item: Callable[["TokenCursor"], T]) -> list[T]:
        """Parse one or more comma-separated items with `parse_item`."""
        items = [parse_item(self)]
        while self.words[self.index] == ",":
            self.index += 1
            items.append(parse_item(self))
        return items

    def parse_bracketed_list(
        self, parse_item: Callable[["TokenCursor"], T], opener: str = "(", closer: str = ")"
    ) -> list[T]:
        """Parse zero or more comma-separated items between `opener` and `closer` with `parse_item`."""
        self.expect(opener)
        items = []
        while not self.match(closer):
            items.append(parse_item(self))
            if self.words[self.index] != closer and not self.match(","):
                raise self.build_syntax_error(closer)
        return items

    @cached_property
    def _closing_bracket_indexes(self) -> dict[int, int]:
        """The index of each closing bracket, keyed by the index of its opening bracket."""
        closing_indexes: dict[int, int] = {}
        open_indexes: list[int] = []
        for index, word in enumerate(self.words):
            if word in ("(", "["):
                open_indexes.append(index)
            elif word in (")", "]") and open_indexes:
                closing_indexes[open_indexes.pop()] = index
            elif word == ";":
                open_indexes.clear()
        return closing_indexes

    def skip(self) -> None:
        """Skip one token or, at an opening bracket, all tokens up to and including its closing bracket."""
        if self.word in (";", END):
            raise self.build_syntax_error("another token")
        self.index = (
            self._closing_bracket_indexes.get(self.index, self.index) + 1 if self.word in ("(", "[") else self.index + 1
        )

    def skip_to(self, *words: str) -> None:
        """Advance to the first of `words` outside brackets, or to the end of the statement."""
        while self.word not in words and self.word not in (";", END):
            self.skip()

    def is_query_parenthesis(self, index: int) -> bool:
        """Return whether the token at `index` opens a parenthesized query, rather than an expression or a join."""
        words = self.words
        inner_index = index
        while words[inner_index] == "(" and inner_index - index <= MAX_NESTING_DEPTH:
            inner_index += 1
        if words[inner_index] == "(":
            return True  # The nesting limit is exceeded either way, and the query parser reports that.
        if inner_index == index or words[inner_index] not in ("SELECT", "WITH", "FROM"):
            return False
        if words[inner_index] == "WITH" and words[inner_index + 1] == "(":
            return False
        for opening_index in range(index + 1, inner_index):
            next_index = self._closing_bracket_indexes.get(opening_index, opening_index) + 1
            while words[next_index] in ("FULL", "LEFT", "INNER", "OUTER"):
                next_index += 1
            if words[next_index] not in (")", "|>", "ORDER", "LIMIT", *SET_OPERATORS):
                return False
        return True


def split_path(text: str) -> tuple[str, ...]:
    """Split `text` at dots and at the colon of `project:dataset`, keeping `example.com:project` as one part."""
    domain, colon, rest = text.rpartition(":")
    if not colon:
        return tuple(text.split("."))
    first_part, *other_parts = rest.split(".")
    return (
        (f"{domain}:{first_part}", *other_parts)
        if "." in domain and ":" not in domain
        else (domain, first_part, *other_parts)
    )
