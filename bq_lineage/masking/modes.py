"""Mask SQL, error text and tags according to a `MaskingMode`, before they are added to an event."""

import re
from collections.abc import Iterable
from typing import Literal

from bq_lineage.masking.credentials import is_secret_name, mask_credentials
from bq_lineage.masking.error_text import extract_words, mask_data_values, mask_unlisted_words
from bq_lineage.masking.sql_secrets import mask_secret_literals
from bq_lineage.model import Tags
from bq_lineage.sql.literals import MASK, strip_literals

MaskingMode = Literal["secrets", "literals", "omit", "verbatim"]

MAX_ERROR_CHARACTERS = 8192
"""Error text is truncated to this length."""

_MASKED_STRING = f"'{MASK}'"
_STRING_ADJACENT_TO_WORD = re.compile(r"'\?'(?:(?=[\w%@$])|(?<=[\w%.!]...))")
_KEYWORD = r"as|and|or|then|else|end|when|from|where|is|in|on|not|like|between|limit|order|group|union"
_VALID_AFTER_STRING = rf"(?i)(?![\w%@$])|(?:{_KEYWORD})\b(?!')"
_VALID_BEFORE_STRING = (
    rf"(?i)(?:(?<![\w%.!])|\b(?:[rbenux]|rb|br|{_KEYWORD}|select|default|date|time|datetime|timestamp|interval|json"
    r"|numeric|bignumeric|zone|immediate))\Z"
)


def mask_sql(sql: str, mode: MaskingMode) -> str | None:
    """Return `sql` masked according to `mode`, or None if `mode` is `omit`.

    >>> mask_sql("SELECT a FROM t WHERE card = 4111111111111111 AND name = 'Ann' LIMIT 10", "literals")
    "SELECT a FROM t WHERE card = ? AND name = '?' LIMIT 10"
    """
    if mode == "literals":
        return _truncate_at_unescaped_quote(strip_literals(sql))
    if mode == "secrets":
        return mask_secret_literals(sql)
    return sql if mode == "verbatim" else None


def _truncate_at_unescaped_quote(masked_sql: str) -> str:
    """Truncate `masked_sql` at the first string that an unescaped quote inside a value appears to have closed.

    A word adjacent to a string indicates such a quote, as in 'O'Brien' or 'the Lees' house'. After it, values are read
    as code and code as values, so the rest of the text is unsafe.
    """
    for match in _STRING_ADJACENT_TO_WORD.finditer(masked_sql):
        start, end = match.span()
        if not re.search(_VALID_BEFORE_STRING, masked_sql[max(0, start - 12) : start]):
            previous_string_start = masked_sql.rfind(_MASKED_STRING, 0, start)
            return masked_sql[: previous_string_start + len(_MASKED_STRING) if previous_string_start >= 0 else end]
        if not re.match(_VALID_AFTER_STRING, masked_sql[end : end + 12]):
            return masked_sql[:end]
    return masked_sql


def mask_error(text: str, mode: MaskingMode = "literals", sql: str = "", names: Iterable[str] | None = None) -> str:
    """Return the error `text` with data values masked, in both the `literals` and the `secrets` mode.

    The values in an error come from data, even if the SQL is the team's own code. SQL can also raise an error with any
    text, and a load job can quote any part of a file. If `sql` or `names` is given, every word that is not in the
    allowlist, the masked `sql` or the table and column `names` is therefore masked as well.

    >>> mask_error("Bad int64 value: ann@example.com at [3:8]")
    'Bad int64 value: ? at [3:8]'
    >>> mask_error("No refund for Ann Lee", sql="SELECT refund FROM ds.checked")
    'No refund for ?'
    """
    if mode == "verbatim":
        return text
    if mode == "omit":
        return "The error text is omitted."
    text = mask_data_values(mask_credentials(text[:MAX_ERROR_CHARACTERS]))
    if not sql and names is None:
        return text
    return mask_unlisted_words(text, extract_words(" ".join([mask_sql(sql, mode) or "", *(names or ())])))


def mask_tags(tags: Tags, mode: MaskingMode | None) -> Tags:
    """Return `tags` with credentials masked. Email addresses are kept, because tags commonly name an owner."""
    if mode == "verbatim":
        return tuple(tags)
    return tuple(
        (key, MASK if is_secret_name(key) else mask_credentials(value, mask_emails=False)) for key, value in tags
    )
