"""Detect and mask credentials in free text, by their format or by the name that they are assigned to.

Patterns are compiled on first use, because compiling all of them at import would slow the start of every command.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from bq_lineage.names import URI_USERINFO_PATTERN
from bq_lineage.sql.literals import MASK

_SECRET_WORDS = ["password", "passwd", "passphrase", "passcode", "pwd", "secret", "token", "credential"]
_SECRET_WORDS += ["salt", "pepper", "keyset", "authorization", "webhook"]
# `account_key` and `hash_key` are excluded, because in a warehouse they are join keys.
_SECRET_KEY_PREFIXES = ["api", "access", "app", "private", "encryption", "crypto", "signing", "hmac", "aes"]
_SECRET_KEY_PREFIXES += ["auth", "master", "license", "storage", "serviceaccount", "service_account", "_sa"]
_SECRET_KEY_PREFIXES += ["secret", "developer", "client"]
_SECRET_KEY = "key(?:" + "|".join(f"(?<={prefix}key)|(?<={prefix}[_.-]key)" for prefix in _SECRET_KEY_PREFIXES) + ")"
_NOT_TOKEN_COUNT = "".join(
    f"(?<!{word}_tokens)" for word in ("max", "min", "num", "total", "input", "output", "prompt")
)
_SECRET_WORD = rf"(?:{'|'.join(_SECRET_WORDS)}|{_SECRET_KEY})(?:_?url)?s?+(?<!basalt){_NOT_TOKEN_COUNT}"

SECRET_NAME_PATTERN = (
    rf"{_SECRET_WORD}(?:[_-]?(?:value|str|string|b64|base64|hex|bytes|json|prod|dev|v?[0-9]{{1,3}}))?(?![a-z0-9_])"
)
"""Matches the end of a lower-case name whose value is a credential."""

# A variable named `stripe_key` contains a credential, whereas a column with that name is a join key.
_SECRET_VARIABLE_NAME = rf"{_SECRET_WORD}(?![a-z])|(?<![a-z])(?:key|pass|pw|auth)$"
_NON_SECRET_KEY_NAME = (
    r"(?<![a-z])(?:primary|foreign|unique|surrogate|natural|business|partition|partitioning|cluster|sort|join|merge"
    r"|group|row|date|day|month|event|param|lookup|by|for|from|get|first|second)[_-]?(?:key|pass)$"
)

# HTTP headers and query parameters that contain a credential, although `is_secret_name` does not match their names.
_SECRET_HTTP_NAMES = ("sig", "signature", "code", "jwt", "cookie")

_TOKEN_PATTERNS = {
    ("AIza", "GOCSPX-", "glpat-", "sk-", "xox"): r"(?:AIza|GOCSPX-|glpat-|sk-(?=[a-z-]{0,9}+\w)|xox[a-z]-)[\w-]{15,}+",
    ("ya29.", "1//0", "SG."): r"(?:ya29\.[\w.-]{10}|(?:1//0|SG\.)[\w.-]{30})[\w.-]*+",
    ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"): r"(?:gh[pousr]|github_pat)_\w{20,}+",
    ("hf_", "npm_"): r"(?:hf|npm)_[A-Za-z0-9]{30,}+",
    ("k_live_", "k_test_"): r"[sr]k_(?:live|test)_\w{10,}+",
    ("AKIA", "ASIA"): r"(?:AKIA|ASIA)[0-9A-Z]{16}",
    ("eyJ",): r"eyJ[\w-]{8,}+\.[\w-]{4,}+\.[\w-]*+",
}
_EMAIL_ADDRESS = r"(?<![\w.+-])(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)[\w.+-]++@[\w-]++(?:\.[\w-]++)++"
# Excludes a mask, regular expression, template placeholder, prose or keyword in the position of a value.
_NOT_PLACEHOLDER = (
    r"(?!\?(?!\w)|\(?\[\^|\([.\\?]|%s\b|%(?!\w)|\$?\{\w*+\}|(?:the|an?|this) \w|(?:true|false|null|none)(?![^\s,;]))"
)
_ASSIGNMENT = r"(?: is(?= \S{0,99}[0-9])|[ \t]*+[:=])"
_QUOTED_VALUE = (
    rf"""(?i)({SECRET_NAME_PATTERN}(?:\\?["'`])?(?:[ \t]*+(?:=>|[:=]=)| \w++ default|{_ASSIGNMENT})[ \t]*+[rb]?+)"""
    r"""(?:(\\")(?:(?!\\").)++|(")(?:[^"\\\n]|\\++.?)++|(\\')(?:(?!\\').)++|(')(?:[^'\\\n]|\\++.?)++)"""
)
_UNQUOTED_VALUE = (
    rf"""(?i)({SECRET_NAME_PATTERN}{_ASSIGNMENT}[ \t]*+)(?![=>]|[rb]?\\?["']){_NOT_PLACEHOLDER}"""
    r"""(?:bearer |basic |token )?[^\s&;,"']++"""
)


class _MaskingRule(NamedTuple):
    markers: tuple[str, ...]
    """Every match contains one of these substrings. Testing for them is many times faster than running `pattern`."""
    pattern: str
    replacement: str = MASK


_FORMAT_RULES = [
    _MaskingRule(("PRIVATE KEY",), r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY.*?(?:-----END [A-Z ]{0,40}-----|\Z)"),
    _MaskingRule(("://",), rf"://{URI_USERINFO_PATTERN}", f"://{MASK}@"),
    _MaskingRule(
        ("=",),
        r"(?i)([?&;](?:[\w-]{0,30}(?:signature|credential)|sig|(?:account)?key|code|googleaccessid)=)"
        rf"""{_NOT_PLACEHOLDER}[^\s&;'"]++""",
        rf"\1{MASK}",
    ),
    _MaskingRule(
        ("hook",),
        r"""(hooks\.(?:slack|zapier)\.com/|/api/webhooks/|office\.com/webhook\w{0,4}/)[^\s'"]++""",
        rf"\1{MASK}",
    ),
    _MaskingRule(
        ("earer ", "BEARER ", "Basic "),
        r"\b((?i:bearer)|Basic) ++(?=[\w.~+/-]{0,99}?(?:[0-9=]|[a-z][A-Z]))[\w.~+/=-]{8,}+",
        rf"\1 {MASK}",
    ),
    *(_MaskingRule(markers, rf"(?<![\w-]){pattern}") for markers, pattern in _TOKEN_PATTERNS.items()),
]


def is_secret_name(name: str) -> bool:
    """Return whether the variable `name` suggests a credential: `apiKey` or `HASH_SALT`, but not `partitionKey`."""
    snake_case_name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return (
        re.search(_SECRET_VARIABLE_NAME, snake_case_name) is not None
        and re.search(_NON_SECRET_KEY_NAME, snake_case_name) is None
    )


def contains_secret(name: str) -> bool:
    """Return whether the HTTP header, query parameter or transport setting called `name` contains a credential."""
    return is_secret_name(name) or name.lower() in _SECRET_HTTP_NAMES


def may_contain_secret_name(lowercase_text: str) -> bool:
    """Return False if `SECRET_NAME_PATTERN` cannot match in `lowercase_text`. This is a fast pre-check."""
    return any(word in lowercase_text for word in _SECRET_WORDS) or (
        "key" in lowercase_text and re.search(_SECRET_KEY, lowercase_text) is not None
    )


def mask_credentials(text: str, *, mask_emails: bool = True) -> str:
    """Mask keys, tokens, passwords and URL credentials in `text`, and email addresses if `mask_emails` is true.

    >>> mask_credentials("Ask ann@example.com, or use password=hunter2")
    'Ask ?, or use password=?'
    """
    for markers, pattern, replacement in _FORMAT_RULES:
        for marker in markers:
            if marker in text:
                text = re.sub(pattern, replacement, text)
                break
    if mask_emails and "@" in text:
        text = re.sub(_EMAIL_ADDRESS, MASK, text)
    if may_contain_secret_name(text.lower()):
        text = re.sub(_UNQUOTED_VALUE, rf"\1{MASK}", re.sub(_QUOTED_VALUE, rf"\1\2\3\4\5{MASK}", text))
    return text


def mask_values(text: str, values: Iterable[str]) -> str:
    """Mask each occurrence in `text` of the known secrets `values`.

    `true`, `false`, `null` and values shorter than four characters are kept, because they are flags or counts.
    """
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= 4 and value.lower() not in ("true", "false", "null") and value in text:
            text = text.replace(value, MASK)
    return text
