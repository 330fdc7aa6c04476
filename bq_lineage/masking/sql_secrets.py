"""Mask the SQL literals that are credentials, by content or by position, and keep the rest of the SQL unchanged.

Positions are found in a skeleton of the SQL: its lower-case text, with each string replaced by a NUL character and each
comment by a space.
"""

import re
from collections.abc import Iterator

from bq_lineage.masking.credentials import (
    SECRET_NAME_PATTERN,
    is_secret_name,
    mask_credentials,
    may_contain_secret_name,
)
from bq_lineage.sql.literals import CODE_PATTERN, COMMENT_PATTERN, MASK, STRING_PATTERN

_Span = tuple[int, int]

_CODE_THEN_LITERAL = rf"(?s)({CODE_PATTERN})(?:({STRING_PATTERN})|({COMMENT_PATTERN})|\Z)"
# Each pattern starts with its keyword and uses lookbehind from there, which makes the search fast.
_DECLARATION_KEYWORDS = (r"declare(?<!\w.{7})", r"function(?<!\w.{8})(?: if not exists)?", r"set(?<!\w...)")
_DECLARED_NAMES = r"\s++\(?((?:\w++\s*+,\s*+)*+[\w`.-]++)"
_STATEMENT_PREFIXES = (";", "begin", "then", "else", "do")
_ENCRYPTION_CALL = r"\b(?:(?:aead|keys)\.\w++|(?:dlp_)?deterministic_\w++|dlp_key_chain|\w{0,30}crypt)`?\s*+(?=\()"
_SECRET_ASSIGNMENT = (
    rf"{SECRET_NAME_PATTERN}`?\s*+(?:=>|!=|<>|=|like\b|in\b)\s*+"
    r"(?=(?:[\w.]*+\(\s*+){0,3}[rb]{0,2}[\0\d]|(?:if|ifnull|coalesce)\()"
)
_SECRET_COMPARISON = rf"\0\s*+(?:!=|<>|=)\s*+[\w.`]{{0,60}}?{SECRET_NAME_PATTERN}"
_SECRET_ALIAS = (
    rf"(\0(?:\s*+\|\|\s*+\0){{0,20}}+|\))\s*+(?:end\s++)?(?:as\s++)?`?\w{{0,60}}?{SECRET_NAME_PATTERN}(?!\s*+\()"
)
_SECRET_INSERT = rf"{SECRET_NAME_PATTERN}[\w\s`,]{{0,2000}}+\)\s*+values\b"
_OPERAND = r"\s*+(?:[\w.]*+(\()|[rb]{0,2}\0|\d++)"
# A string that labels the next string: ('api_key', 'x'), 'token=' || 'x', STRUCT('secret' AS name, 'x' AS value).
_SECRET_LABEL = (
    rf"""(?i)["'](?:[\w-]{{0,60}}?{SECRET_NAME_PATTERN}["']\Z|(?s:.*)(?:{SECRET_NAME_PATTERN}[=:] ?|bearer )["']\Z)"""
)
_LABEL_SEPARATOR = r"(?i)\s*+(?:as\s++\w++\s*+,|[,:]|\|\|)\s*+[rb]?"
_NON_SECRET_STRING = r"""(?i)(["'])(?:|yes|no|true|false|null|none|[yn01%]|\$[.\[][\w.\[\]]*+)\1"""


def mask_secret_literals(sql: str) -> str:
    """Return `sql` with its credentials masked.

    >>> mask_secret_literals("DECLARE api_key STRING DEFAULT 'abc'; SELECT 'kept'")
    "DECLARE api_key STRING DEFAULT '?'; SELECT 'kept'"
    """
    segments: list[tuple[str, str, str]] = re.findall(_CODE_THEN_LITERAL, sql)
    skeleton = "".join([code + ("\0" if string else " " if comment else "") for code, string, comment in segments])
    # Replace non-ASCII characters first: lower() changes the length of some, which would shift later indexes.
    spans = sorted(_find_secret_spans(skeleton.encode("ascii", "replace").decode().lower()))
    literal_text = "\n".join([string or comment for _, string, comment in segments])
    lowercase_text = literal_text.lower()
    if not (
        spans
        or may_contain_secret_name(lowercase_text)
        or "bearer " in lowercase_text
        or mask_credentials(literal_text) != literal_text
    ):
        return sql
    secret_flags = _build_span_flags(spans, len(skeleton))
    output_parts: list[str] = []
    start = 0
    previous_string = ""
    for code, string, comment in segments:
        end = start + len(code)
        has_secret_label = re.fullmatch(_LABEL_SEPARATOR, code) and re.match(_SECRET_LABEL, previous_string)
        if secret_flags.find(1, start, end) >= 0:
            code = _mask_flagged_numbers(code, secret_flags[start:end])
        if string and (has_secret_label or secret_flags[end]) and not re.fullmatch(_NON_SECRET_STRING, string):
            output_parts += (code, f"'{MASK}'")
        else:
            output_parts += (code, _mask_string_body(string) if string else _mask_comment_body(comment))
        start = end + 1
        previous_string = string
    return "".join(output_parts)


def _build_span_flags(spans: list[_Span], length: int) -> bytearray:
    """Return one byte per skeleton index, set to 1 inside any of the sorted `spans`."""
    flags = bytearray(length + 1)
    flagged_end = 0
    for start, end in spans:
        if end > flagged_end:
            flags[max(start, flagged_end) : end] = b"\1" * (end - max(start, flagged_end))
            flagged_end = end
    return flags


def _mask_string_body(string: str) -> str:
    quote = string[:3] if string[:3] in ("'''", '"""') else string[:1]
    body = string.removeprefix(quote).removesuffix(quote)
    masked_body = mask_credentials(body)
    if masked_body == body:
        return string
    # Masking can remove the backslash of an escaped quote, which would end the string early.
    masked_string = quote + masked_body + quote
    return masked_string if re.fullmatch(f"(?s){STRING_PATTERN}", masked_string) else f"'{MASK}'"


def _mask_comment_body(comment: str) -> str:
    opener = comment[: 1 if comment.startswith("#") else 2]
    body = comment.removeprefix(opener)
    closer = "*/" if opener == "/*" and body.endswith("*/") else ""
    return opener + mask_credentials(body.removesuffix(closer)) + closer


def _mask_flagged_numbers(code: str, secret_flags: bytearray) -> str:
    """Mask the numbers in `code` that `secret_flags` marks. Numbers under four digits are flags or counts, and stay."""
    return re.sub(
        r"(?<![\w.])(?<!\w-)\d\w{3,}+", lambda number: MASK if secret_flags[number.start()] else number[0], code
    )


def _find_secret_spans(skeleton: str) -> Iterator[_Span]:
    """Yield the spans of `skeleton` that contain credential values. A search runs only if its keywords are present."""
    for keyword in _DECLARATION_KEYWORDS:
        yield from _find_declaration_spans(skeleton, keyword)
    has_secret_name = may_contain_secret_name(skeleton)
    if not (has_secret_name or any(marker in skeleton for marker in ("crypt", "aead.", "keys.", "dlp_key"))):
        return
    matching_indexes = _match_parentheses(skeleton)
    for call in re.finditer(_ENCRYPTION_CALL, skeleton):
        yield call.end(), matching_indexes[call.end()]
    if has_secret_name:
        yield from _find_assignment_spans(skeleton, matching_indexes)
        yield from _find_alias_spans(skeleton, matching_indexes)
        yield from ((match.start(), match.start() + 1) for match in re.finditer(_SECRET_COMPARISON, skeleton))
        yield from (match.span() for match in re.finditer(rf"{_SECRET_INSERT}[^;]*+", skeleton))


def _find_declaration_spans(skeleton: str, keyword: str) -> Iterator[_Span]:
    """Yield the span of each `keyword` statement that defines a variable or function with a secret name."""
    end = 0
    for match in re.finditer(keyword + _DECLARED_NAMES, skeleton):
        preceding_text = skeleton[max(0, match.start() - 200) : match.start()].rstrip()
        in_update = keyword.startswith("set") and preceding_text and not preceding_text.endswith(_STATEMENT_PREFIXES)
        if match.start() >= end and not in_update and any(map(is_secret_name, re.findall(r"\w+", match[1]))):
            end = skeleton.find(";", match.end()) % (len(skeleton) + 1)
            yield match.start(1), end


def _find_assignment_spans(skeleton: str, matching_indexes: dict[int, int]) -> Iterator[_Span]:
    """Yield the span of each value that is assigned to or compared with a secret name."""
    operand_pattern = re.compile(_OPERAND)
    concatenation_pattern = re.compile(r"\s*+\|\|")
    end = 0
    for match in re.finditer(_SECRET_ASSIGNMENT, skeleton):
        if match.start() < end:
            continue
        end = match.end()
        while operand := operand_pattern.match(skeleton, end):
            end = matching_indexes[operand.start(1)] + 1 if operand[1] else operand.end()
            if not (concatenation := concatenation_pattern.match(skeleton, end)):
                break
            end = concatenation.end()
        yield match.end(), end


def _find_alias_spans(skeleton: str, matching_indexes: dict[int, int]) -> Iterator[_Span]:
    """Yield the span of each value whose alias is a secret name.

    Subqueries and extraction functions are skipped, because their strings locate the value and do not contain it.
    """
    lookup_pattern = re.compile(r"\(\s*+select\s++[a-z_`]|(?:(?<=extract)|(?<=split)|(?<=replace))\(")
    for match in re.finditer(_SECRET_ALIAS, skeleton):
        start = matching_indexes.get(match.start(), match.start()) if match[1] == ")" else match.start()
        if not lookup_pattern.match(skeleton, start):
            yield start, match.end(1)


def _match_parentheses(skeleton: str) -> dict[int, int]:
    """Map the index of each parenthesis to that of its counterpart, or to `len(skeleton)` if it is unclosed."""
    matching_indexes = {}
    open_indexes = []
    for match in re.finditer(r"[()]", skeleton):
        index = match.start()
        if match[0] == "(":
            matching_indexes[index] = len(skeleton)
            open_indexes.append(index)
        elif open_indexes:
            opening_index = open_indexes.pop()
            matching_indexes[opening_index], matching_indexes[index] = index, opening_index
    return matching_indexes
