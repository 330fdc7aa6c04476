"""Check that a `--to` value without a scheme is meant as a file.

If a mistyped server were treated as a file, the summary would report events as sent although no server has them.
"""

import os
import re

from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError
from bq_lineage.storage import StrPath

_MAX_MATCHED_CHARACTERS = 2048
_EXTENSION = r"\.(?:jsonl|ndjson|json|jsonlines|jsonld|log|txt|out|tmp)"
_EXPLICIT_PATH_PATTERN = re.compile(r"(?:\.{0,2}|~[\w.-]*|[A-Za-z]:)[/\\]")
_FILE_NAME_PATTERN = re.compile(rf".+{_EXTENSION}", re.IGNORECASE)
_MALFORMED_URL_PATTERN = re.compile(r"https?:.*|[^/]*[\w\]]:[0-9]{2,5}(/.*)?|[^/]*\w\.\w+/.*v1/lineage", re.IGNORECASE)
_SCHEME_PATTERN = re.compile(r"\s*(?:gcp[=/]|[a-z]{2,}:)", re.IGNORECASE)
_LIST_PATTERN = re.compile(
    rf"^(?:gcp|-)[,;\s]|[,;]\s*(?:gcp|-)$|[,;\s](?:gcp|https?|file)://|{_EXTENSION}(?:[,;]|\s+\S)"
    rf"|^https?://[^?]*[,;\s][^,;\s]*{_EXTENSION}$",
    re.IGNORECASE,
)


def format_target(target: StrPath) -> str:
    """Return `target` as a `--to` value. A path object is always a file, so `Path("events")` becomes `./events`."""
    text = os.fspath(target)
    if isinstance(target, str) or text == "-" or _is_file_path(text):
        return text
    return os.path.join(os.curdir, text)


def check_single_target(target: str) -> None:
    """Raise InvalidArgumentError if `target` is several destinations in one value, such as `gcp,events.jsonl`."""
    if _LIST_PATTERN.search(target[:_MAX_MATCHED_CHARACTERS]):
        raise InvalidArgumentError(
            "to", _hide_if_url(target), "must be one destination. Repeat the option for each, or use file://PATH"
        )


def check_file_target(target: str) -> None:
    """Raise InvalidArgumentError unless `target`, which has no scheme, is clearly a file."""
    check_single_target(target)
    if _is_file_path(target):
        return
    if _MALFORMED_URL_PATTERN.fullmatch(target[:_MAX_MATCHED_CHARACTERS]):
        raise InvalidArgumentError(
            "to", HIDDEN_VALUE, "a URL must start with http:// or https://. For a file, use ./PATH"
        )
    raise InvalidArgumentError(
        "to",
        _hide_if_url(target),
        "not a destination. Use gcp for Google, a URL that starts with http:// or https://, - for standard output, "
        "or a file name that ends in .jsonl or starts with ./",
    )


def _is_file_path(target: str) -> bool:
    if _EXPLICIT_PATH_PATTERN.match(target):
        return True
    directory, name = os.path.split(target)
    if directory and os.path.isdir(directory):
        return True
    is_other_target = _SCHEME_PATTERN.match(target) or "," in target or "." in directory.partition("/")[0][1:]
    return not is_other_target and _FILE_NAME_PATTERN.fullmatch(name) is not None


def _hide_if_url(target: str) -> str:
    """Return `target`, or HIDDEN_VALUE if it has a part in which a URL can contain credentials."""
    return HIDDEN_VALUE if re.search(r"[@/?=]", target) else target[:80]
