"""Mask the data values in error text, and keep object names and source positions.

Patterns are compiled on first use, because compiling them at import would slow the start of every command.
"""

import re
from collections.abc import Collection

from bq_lineage.masking.error_allowlist import is_allowlisted
from bq_lineage.sql.literals import MASK

_OBJECT_TYPE = r"table|dataset|column|field|view|function|routine|procedure|variable|parameter|alias"
_NAME_PREFIX = (
    rf"function not found|{_OBJECT_TYPE}|column\(s\)|not found inside|Did you mean|Unrecognized name|permission"
    r"|in (?:location|project)|(?<=\n)Location|project(?= [a-z0-9]++-)"
    r"|attribute|keyword(?: argument)?|argument(?=:)|module named"
)
_COUNT_PREFIX = r"position|line|columns?|location|line_number|\w{0,20}offset\w{0,20}|index|rows|errors|billed"
_POSITION = r"\[(?:[\w.-]{1,200}+:){0,2}\d{1,9}+:\d{1,9}+\]"
_COLUMN_PATH = r"\w++(?:\.\w++)*+"
# Text that cannot be a data value. A name is included only in the messages that take it from a schema or from code.
_SAFE_TEXT = "|".join(
    (
        r"\b(?i:table|dataset|view|model|routine|function|procedure|snapshot):? "
        r"(?:[a-z][\w.-]*+:){1,2}\w++(?:\.[\w$*-]++)?",
        rf"\bDid you mean {_COLUMN_PATH}\?|\bfor field {_COLUMN_PATH}(?= \(position )|\bcolumn_name: \"\w++\"",
        rf"\bField {_COLUMN_PATH}(?= has changed (?:type|mode) )|\bRequired field {_COLUMN_PATH}(?= cannot be null)",
        rf"\b(?:Missing required field:|error in writing field) {_COLUMN_PATH}",
        r"\binserted into column \w++(?=, which has type )|\bfilter over column\(s\) '\w++'",
        r"\bin location [a-z]++-[a-z]++\d\b|\nLocation: [\w-]++\nJob ID: [\w-]++",
        r"\bProject [\w-]++(?=: User does not have )|\bpermission in project [\w-]++",
        r"(?<![\w.:-])(?:bigquery\.[\w.]++|(?:gs|s3)://[^\s'\"?]++)",
        r"\bhttps?://(?:cloud\.google\.com/[\w/#-]*+|[\w.-]++)|\b[A-Z]\w{0,60}(?:Error|Exception)\b|\b\w{1,60}+(?=\(\))",
        r"\bSTRUCT<[\w<>, ]{1,1000}>|'\w++'(?= object (?:has|is|does)\b)|\bpositional argument: '\w++'",
        r"""'(?:int|str|float|bool|bytes|list|dict|tuple|NoneType|utf-8|ascii)'""",
        r"""(?P<symbol_quote>["'])[^\w\s'"]{1,2}(?P=symbol_quote)(?!\w)""",
        # Source positions and counts.
        rf"\bat {_POSITION}|\b\d++(?= (?:rows?|bytes|columns|or higher)\b)|\bUDF\$\d++|\b[\d.]{{1,6}}+m?s\b",
        rf"\b(?i:{_COUNT_PREFIX}):? \d{{1,13}}+(?![\w-])",
    )
)
# Text that is usually a name. `mask_data_values` keeps it, and `mask_unlisted_words` keeps it only if it is known.
_PROBABLE_NAME = "|".join(
    (
        rf"\b(?i:{_NAME_PREFIX})(?:[ _]name)?:? "
        r"""(?P<name_quote>["'`]?)(?![0-9]{5}|\w++['"]\w)[\w$*-]++(?:[.:][\w$*-]++)*+(?P=name_quote)""",
        r"\bname '\w++'(?= is not defined)|'\w++'(?= object\b)|\bJob ID: [\w-]++",
        r"(?<![\w.:-])[a-z][\w-]*+:[a-z_]\w*+\.[\w$*-]++",
    )
)
_QUOTED_VALUE = r"""(?<![\w?])[bru]?(?P<quote>["'])(?:\\.?|(?!(?P=quote)(?!\w)).)*+(?:(?P=quote)|\Z)"""
_LONG_NUMBER = r"(?<![\w./-])[+-]?\(?\d(?:[ ()./:-]{0,2}\d){4,}+(?![\w-])"

# google-cloud-bigquery adds the query to its errors, and BigQuery quotes the SQL of an EXECUTE IMMEDIATE.
_APPENDED_QUERY = r"(?s)(?<!\s)\s*+(?:\(job ID: [^)]{0,1100}+\)\s*+)?-{5}Query Job SQL Follows.*"
_DYNAMIC_QUERY = r"(?s)(sql string `)(?:.*(?=`, )|.*)"
# BigQuery quotes some values and prints others unquoted, after one of these prefixes.
_VALUE_PREFIX = (
    r"\b(?:values?|overflow|by zero|\w{0,9}contents|row|record|input|string|literal|got|(?<!reading )data|key|character"
    r"|(?<!not )found|negative|address|last read|JSONPath at|out of (?:range|bounds)|error in function"
    r"|no such field"  # A load job found this key in the data, and not in the schema.
    r"|(?:invalid|bad|illegal|malformed|unknown|cannot|could not|failed to|unable to|error (?:in|parsing))"
    rf"(?: (?!\(?(?:{_OBJECT_TYPE}|type|location)s?(?: name)?:|position )[\w<>/()-]{{1,30}}+){{0,8}})"
    r": (?!line \d++ column )"
    r"|\bvalue was |\bwith response:? "
)
_MESSAGE_SUFFIX = (
    rf"(?: at {_POSITION}|; error in \w{{1,60}}+ expression| File: gs://\S{{1,1100}}+"
    r"|\n\nLocation: [\w-]{1,60}+\nJob ID: [\w-]{1,1024}+\n?){1,3}\Z"
)
_INLINE_VALUE = (
    r"(?is)\b(value|string|literal|key) (?![\"'?])(.{1,200}?)(?= (?:is|was|has|for|to|of|in|cannot|already) )"
)
_STRUCTURED_VALUE_RULES = (
    (r"(?s)\{(?:.*\}|.*)", MASK),
    (r"(?<![\w?&-])([\w)]{1,60}+=)(?:\([^)]*+\)?|[^\s,;&'\"]++)", rf"\1{MASK}"),
    (r"(://[^\s?'\":]{1,2000}+(?::\d[^\s?'\":]{0,2000}+)?\?)[^\s'\"]++", rf"\1{MASK}"),
)
# A NUL marks an unlisted word. The listed words that are joined to it, or follow it in title case, are part of the same
# value, as in `long.ann` and `Ann Long`.
_MARKED_VALUE = r"(?:(?<!\w)\w{1,60}+[.@-]){0,4}\0(?:[ .,@/:+-]{1,2}(?:\0|\d++\b)|[.@-]\w++| [A-Z][a-z]++\b(?!:))*+\?*+"
_WORD = r"\w++(?:['\u2019]\w++)?"


def mask_data_values(text: str) -> str:
    """Mask the values in `text`: quoted text, text in braces, text after a prefix like `value:`, and long numbers."""
    text = re.sub(_DYNAMIC_QUERY, rf"\1{MASK}", re.sub(_APPENDED_QUERY, "", text))
    text = _mask_unquoted_value(text)
    text = re.sub(
        rf"(?s){_SAFE_TEXT}|{_PROBABLE_NAME}|(?P<value>{_QUOTED_VALUE})|(?P<number>{_LONG_NUMBER})",
        _mask_value_match,
        text,
    )
    for pattern, replacement in _STRUCTURED_VALUE_RULES:
        text = re.sub(pattern, replacement, text)
    return re.sub(_INLINE_VALUE, lambda match: f"{match[1]} {mask_unlisted_words(match[2])}", text)


def _mask_unquoted_value(text: str) -> str:
    """Mask from the first `_VALUE_PREFIX` to `_MESSAGE_SUFFIX` or the end, since an unquoted value can be any text."""
    prefix = re.search(_VALUE_PREFIX, text, re.IGNORECASE)
    if prefix is None:
        return text
    rest = text[prefix.end() :]
    suffix = re.search(_MESSAGE_SUFFIX, rest)
    value = rest[: suffix.start()] if suffix else rest
    # The text after the prefix can be a cause instead of a value, as in "Failed to connect: connection refused".
    is_cause = re.fullmatch(r"[A-Za-z]++(?:,? [a-z]++)++\.?", value) and all(
        map(is_allowlisted, re.findall(r"\w+", value))
    )
    if not value or (is_cause and not re.search("value|contents", prefix[0], re.IGNORECASE)):
        return text
    return text[: prefix.end()] + MASK + rest[len(value) :]


def _mask_value_match(match: re.Match[str]) -> str:
    return f"'{MASK}'" if match["value"] else MASK if match["number"] else match[0]


def extract_words(text: str) -> set[str]:
    """Return the set of words in `text`, in lower case."""
    return set(re.findall(r"\w+", text.lower()))


def mask_unlisted_words(text: str, allowed_words: Collection[str] = ()) -> str:
    """Mask each word of `text` that is not `_SAFE_TEXT`, a short number, in the allowlist or in `allowed_words`.

    `allowed_words` must be lower case. An allowlist is needed because code can put a value anywhere in a message that
    it raises, so no pattern can find every value.

    >>> mask_unlisted_words("No row for Ann Lee in table shop.orders at [2:1]", {"shop"})
    'No row for ? in table shop.orders at [2:1]'
    """

    def is_allowed(word: str) -> bool:
        return word.lower() in allowed_words or (len(word) < 5 if word.isdecimal() else is_allowlisted(word))

    def mark_unlisted_word(match: re.Match[str]) -> str:
        if match["word"] is None or match[0].lower() in ("don't", "won't"):
            return match[0]
        return match[0] if all(map(is_allowed, re.findall(r"\w+", match[0]))) else "\0"

    marked_text = re.sub(rf"{_SAFE_TEXT}|(?P<word>{_WORD})", mark_unlisted_word, text.replace("\0", MASK))
    return re.sub(_MARKED_VALUE, MASK, marked_text)
