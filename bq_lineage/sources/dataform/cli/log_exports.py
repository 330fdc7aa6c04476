"""Extract a command's output from a Cloud Logging export or from Docker's JSON log."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.console import LogLine, parse_leading_timestamp, strip_ansi_escapes
from bq_lineage.sources.dataform.document import check_value_count

_JSON_START = re.compile(r'\s*+\[?\s*+\{\s*+"')
_ENTRY_KEY = re.compile(r'"(?:textPayload|logName|insertId|log)"\s*+:')
_DETECTION_LENGTH = 2**16
_WHITESPACE = re.compile(r"\s*+")
_FRACTION = re.compile(r"\.(\d++)")
_BUILD_INSERT_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}-(\d{1,9})")
_BUILD_STEP_PREFIX = re.compile(r'^Step #\d++(?: - "[^"]*+")?:(?: |$)')


class _LogEntry(NamedTuple):
    text: str
    time: datetime | None
    fraction: str
    """The digits after the second. Cloud Logging has nanoseconds, which `time` truncates."""
    is_stderr: bool
    insert_id: str


def parse_log_export(text: str, source_name: str) -> list[LogLine] | None:
    """Return the lines of stdout followed by those of stderr, or None if `text` is not a JSON log.

    The streams are separated because collectors read them independently, which interleaves the lines of two actions.
    """
    if not (_JSON_START.match(text) and _ENTRY_KEY.search(text, 0, _DETECTION_LENGTH)):
        return None
    check_value_count(text, source_name)
    entries = []
    try:
        for record in _decode_records(text):
            if entry := _parse_entry(record):
                entries.append(entry)
    except (ValueError, RecursionError) as error:
        if not entries and not text.lstrip().startswith("["):
            return None  # a plain log that starts with another program's JSON line
        position = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
        raise LineageError(
            f"{source_name}: the JSON log is truncated or invalid{position}. Export it again, unchanged."
        ) from None
    if not entries:
        return None
    _sort_oldest_first(entries)
    return [
        line
        for is_stderr in (False, True)
        for line in _join_lines([entry for entry in entries if entry.is_stderr == is_stderr])
    ]


def _decode_records(text: str) -> Iterator[Any]:
    """Yield the items of JSON arrays, of `entries.list` responses, or of JSON Lines."""
    decoder = json.JSONDecoder()
    position = 0
    while (whitespace := _WHITESPACE.match(text, position)) and whitespace.end() < len(text):
        value, position = decoder.raw_decode(text, whitespace.end())
        if isinstance(value, dict):
            value = value.get("entries", [value])
        yield from value if isinstance(value, list) else ()


def _parse_entry(record: Any) -> _LogEntry | None:
    if not isinstance(record, dict):
        return None
    if isinstance(record.get("log"), str):  # Docker's text includes the line ending, except in part of a long line
        text = record["log"]
    elif record.keys() & {"textPayload", "jsonPayload", "logName"}:
        payload = record.get("jsonPayload")
        message = payload.get("message") if isinstance(payload, dict) else record.get("textPayload")
        text = message.removesuffix("\n") + "\n" if isinstance(message, str) else "\n"
    else:
        return None
    timestamp = str(record.get("timestamp") or record.get("time") or "")
    fraction = _FRACTION.search(timestamp)
    return _LogEntry(
        text=text,
        time=parse_leading_timestamp(timestamp),
        fraction=fraction[1].ljust(9, "0") if fraction else "",
        is_stderr=str(record.get("stream") or record.get("logName")).endswith("stderr"),
        insert_id=str(record.get("insertId", "")),
    )


def _sort_oldest_first(entries: list[_LogEntry]) -> None:
    """Sort in place. Entries with equal times keep their order, reversed if the export is newest first."""
    build_ids = [_BUILD_INSERT_ID.fullmatch(entry.insert_id) for entry in entries]
    if all(build_ids):  # Cloud Build numbers its lines, and gives many of them the same time
        entries.sort(key=lambda entry: (entry.insert_id[:36], int(entry.insert_id[37:])))
    elif all(entry.time for entry in entries):
        first, last = entries[0], entries[-1]
        if (first.time, first.fraction, first.insert_id) > (last.time, last.fraction, last.insert_id):
            entries.reverse()
        entries.sort(key=lambda entry: (entry.time, entry.fraction))


def _join_lines(entries: list[_LogEntry]) -> Iterator[LogLine]:
    """Yield the lines of one stream. An entry can contain several lines or part of one."""
    parts: list[str] = []
    for index, entry in enumerate(entries, 1):
        parts.append(entry.text)
        if entry.text.endswith("\n") or index == len(entries):
            for line in strip_ansi_escapes("".join(parts)).removesuffix("\n").split("\n"):
                yield LogLine(_BUILD_STEP_PREFIX.sub("", line.removesuffix("\r")), entry.time)
            parts.clear()
