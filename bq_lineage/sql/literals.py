"""Find the strings, comments and long numbers in SQL text with regular expressions.

The patterns are possessive, so they run in linear time. An unclosed string or comment extends to the end of the text.
Masking and fingerprinting use them because they are many times faster than the tokenizer and cannot fail.
"""

import re
from functools import lru_cache

MASK = "?"


def _build_string_pattern(quote: str) -> str:
    triple_quoted = rf"{quote * 3}(?:[^{quote}\\]++|\\.?|{quote}(?!{quote * 2}))*+(?:{quote * 3}|\Z)"
    return rf"{triple_quoted}|{quote}[^{quote}\\]*+(?:\\.?[^{quote}\\]*+)*+(?:{quote}|\Z)"


STRING_PATTERN = f"{_build_string_pattern(chr(39))}|{_build_string_pattern(chr(34))}"
COMMENT_PATTERN = r"(?:--|//|#)[^\r\n]*+|/\*(?:[^*]++|\*(?!/))*+(?:\*/|\Z)"  # `//` is for legacy SQL.
_QUOTED_NAME = r"`(?:[^`\\\n]++|\\.){0,99}+`"
_QUOTED_NAME_OR_OPERATOR = rf"{_QUOTED_NAME}|`|-(?!-)|/(?![*/])"
CODE_PATTERN = rf"""(?:[^'"`#/\-]++|{_QUOTED_NAME_OR_OPERATOR})*+"""
"""Matches all text before the next string or comment."""

# A number is long if it has five or more digits, including the fraction, or is hexadecimal. The digits in
# `ds.20260101`, `events_20260101` and `my-project-12345.ds.t` are parts of names. `00002` and `0x2` may be ordinals.
_KEPT_DIGITS = (
    r"[0-9](?:(?<=\w.)|(?![0-9]{4}|[0-9.]{5}|[xX])|(?<=[\w`]\..)"
    r"|(?=[0-9]*+_)|(?<=\w-.)(?=[0-9]*+(?:-\w++){0,9}[.:]\w{0,30}[A-Za-z_`])"
    r"|(?<=0)(?=(?:[xX]0*+\w{0,2}|00++[0-9]{0,2})(?![\w.])))[0-9]*+"
)
_PLAIN_CODE = r"""[^'"`#/\-0-9]*+"""
_LONG_NUMBER = r"[0-9]++(?:(?=([.eE])[+-]?[0-9]))?\w*+(?:\.[0-9]\w*+)?"
_CODE_THEN_LITERAL = re.compile(
    rf"({_PLAIN_CODE}(?:(?:{_KEPT_DIGITS}|{_QUOTED_NAME_OR_OPERATOR}){_PLAIN_CODE})*+)"
    rf"(?=(/\*|.?))(?:{STRING_PATTERN}|{_LONG_NUMBER}|{COMMENT_PATTERN}|\Z)",
    re.DOTALL,
)
_MASK_BY_MARKER = {"'": f"'{MASK}'", '"': f"'{MASK}'", "/*": f"/* {MASK} */", "": ""}
_MASK_BY_MARKER |= {marker[0]: f"{marker} {MASK}" for marker in ("--", "#", "//")}
_MASK_BY_MARKER |= dict.fromkeys("0123456789", MASK) | dict.fromkeys(".eE", f"{MASK}.{MASK}")
_MAX_CACHED_CHARACTERS = 20_000


def strip_literals(sql: str) -> str:
    """Return `sql` with `?` in place of each long number and of the content of each string and comment."""
    return _strip_literals_cached(sql) if len(sql) <= _MAX_CACHED_CHARACTERS else _strip_literals_uncached(sql)


def _strip_literals_uncached(sql: str) -> str:
    return "".join(
        [
            code + _MASK_BY_MARKER[float_marker or opener]
            for code, opener, float_marker in _CODE_THEN_LITERAL.findall(sql)
        ]
    )


# A job's SQL is stripped twice: for its fingerprint and, at most one batch of jobs later, for masking.
_strip_literals_cached = lru_cache(maxsize=256)(_strip_literals_uncached)
