"""Remove what terminals, PowerShell and CI systems add to a command's output."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
# Windows PowerShell turns a program's first line on stderr into an error record: `program : line`, wrapped to the
# window, then the command's position (in the user's language), the command itself, and two lines of codes.
_ERROR_RECORD = re.compile(
    r"^\S++ : (?P<line>.*+(?:\n.*+){0,3}?)\n[^\n+].*:\d++ \w++: ?\d++ *+\n(?:\+ .*+\n){1,3}+"
    r"(?:.*+\n){1,4}? *+\+ FullyQualifiedErrorId : NativeCommandError.*+",
    re.MULTILINE,
)
_TIMESTAMP = re.compile(r"\[?(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?(?:Z|[+-]\d\d:?\d\d))")


class LogLine(NamedTuple):
    text: str
    time: datetime | None = None
    """When the line was printed."""


def strip_ansi_escapes(text: str) -> str:
    return _ESCAPE_SEQUENCE.sub("", text)


def split_log_lines(text: str) -> Iterator[LogLine]:
    """Yield the lines of a saved log. A line has a time if it starts with a timestamp that states its time zone."""
    text = strip_ansi_escapes(text)
    if "NativeCommandError" in text:
        text = _ERROR_RECORD.sub(lambda record: record["line"].replace("\n", ""), text)
    # `splitlines` would also split at characters that SQL can contain.
    for line in re.finditer(r"(?m)^.*", text):
        yield LogLine(line[0], parse_leading_timestamp(line[0]))


def parse_leading_timestamp(text: str) -> datetime | None:
    timestamp = _TIMESTAMP.match(text)
    try:
        return datetime.fromisoformat(timestamp[1]).astimezone(UTC) if timestamp else None
    except (ValueError, OverflowError):
        return None
