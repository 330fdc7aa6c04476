"""Compute a cache key that is equal for queries that differ only in their literals and comments."""

import re
from functools import lru_cache

from bq_lineage.sql.literals import strip_literals

# A short number may be an ordinal, as in `GROUP BY 1`, or part of a name. It is a literal only after one of these.
_LITERAL_PREFIXES = [r"[=<>+*]", r"[=<>+*-] ", r"[^*]/ "]
_LITERAL_PREFIXES += [rf"\b(?i:{word}) " for word in ("limit", "interval", "between", "and", "then", "else")]
_AFTER_LITERAL_PREFIX = "|".join(f"(?<={prefix}.)" for prefix in _LITERAL_PREFIXES)
# Each pattern starts with a required character and uses lookbehind from there, which makes the search fast.
_SHORT_NUMBER = re.compile(
    rf"[0-9](?<![\w.].)(?:(?:{_AFTER_LITERAL_PREFIX})[0-9]*+(?![\w-])|(?<=\b(?i:in) \(.)[0-9, ]*+(?=\)))"
)
_FRACTION = re.compile(r"\?\.[0-9]++(?![\w-])")
_MASK_INSIDE_NAME = re.compile(r"\?(?:(?<=\w-.)|[-.:][^?0-9])")
_MAX_CACHED_CHARACTERS = 20_000


def fingerprint_sql(sql: str) -> tuple[str, int]:
    """Return the fingerprint of `sql`: its text without literals, and its number of line breaks.

    Queries with equal fingerprints have equal lineage, unless `ScriptLineage.literal_dependent` is set.

    >>> first = fingerprint_sql("SELECT a FROM t WHERE b = 'x' -- one")
    >>> first == fingerprint_sql("SELECT a FROM t WHERE b = 'yy' -- two")
    True
    """
    stripped_sql = strip_literals(sql)
    normalized_sql = (
        _strip_short_numbers_cached(stripped_sql)
        if len(stripped_sql) <= _MAX_CACHED_CHARACTERS
        else _strip_short_numbers(stripped_sql)
    )
    return normalized_sql or sql, sql.count("\n")  # Unresolved entries contain line numbers.


def _strip_short_numbers(stripped_sql: str) -> str | None:
    """Replace the short numeric literals in `stripped_sql` with `?`.

    Return None if a long number that `strip_literals` removed may have been part of a name, as in `my-table-12345`.
    """
    if _MASK_INSIDE_NAME.search(stripped_sql):
        return None
    if "\\`" in stripped_sql or _SHORT_NUMBER.search("`".join(stripped_sql.split("`")[1::2])):
        return stripped_sql  # A quoted name contains text that looks like a literal.
    return _FRACTION.sub("?.?", _SHORT_NUMBER.sub("?", stripped_sql))


_strip_short_numbers_cached = lru_cache(maxsize=1024)(_strip_short_numbers)
