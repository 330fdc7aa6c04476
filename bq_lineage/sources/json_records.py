"""Stream the JSON objects in a file, with their line numbers.

A file can contain one object, an array, JSON Lines, or any concatenation of those.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import orjson

from bq_lineage.errors import InputFileError, LineageError
from bq_lineage.sources.files import StrPath, get_display_name, open_text

MAX_RECORD_CHARACTERS = 32 * 2**20
MAX_SKIPPED_CHARACTERS = 2 * MAX_RECORD_CHARACTERS
"""How much text is skipped in search of the next record before the file is rejected."""
MAX_RECORD_DEPTH = 254
"""The nesting limit of a record, which is the deepest that orjson can serialize."""

_BATCH_SIZE = 64
_CHUNK_CHARACTERS = 2**18
_LOOKAHEAD_CHARACTERS = 2**15  # Keeping this much text buffered means that few records span the end of the buffer.
_SEARCH_OVERLAP_CHARACTERS = 256  # The end of the buffer may contain the first part of a match.
_SEPARATORS_PATTERN = re.compile(r"[ \t\n\r,\[\]\ufeff]*+")  # Files joined with `cat` keep their byte-order marks.
_INDENT_PATTERN = re.compile(r"[ \t]*+")
_FIRST_KEY_PATTERN = re.compile(r'\{\s*+"(\w{1,64})"')
_STRING_OR_BRACKET_PATTERN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|([{\[])|([}\]])')
_RECORD_BOUNDARY_PATTERN = re.compile(r'\s*+(?:,?\s*+\{\s*+"|\]\s*+(?:\[|\Z)|\Z)')
_TABLE_HEADER_PATTERN = re.compile(r'(?:"?[\w. ]++"?[,;\t|])++"?[\w. ]*+"?$|\+-[-+]++$', re.MULTILINE)
_TOO_DEEP_REASON = f"nested deeper than the limit of {MAX_RECORD_DEPTH} levels"
_decode_json_prefix = json.JSONDecoder().raw_decode


class InvalidRecord(NamedTuple):
    """A placeholder for a record that could not be parsed."""

    reason: str


NumberedRecord = tuple[int, dict[str, Any] | InvalidRecord]
"""The line number on which a record starts, and the record."""


def read_records(path: StrPath) -> Iterator[NumberedRecord]:
    """Yield each record in `path`. An invalid record does not affect the others; an unreadable file raises."""
    return itertools.chain.from_iterable(read_record_batches(path))


def read_record_batches(path: StrPath, max_bytes: int | None = None) -> Iterator[list[NumberedRecord]]:
    """Yield the records in `path` in batches. Each file read ends a batch, so that large records do not accumulate.

    With `max_bytes`, the file is read only up to that offset.
    """
    batch: list[NumberedRecord] = []
    try:
        with open_text(path, max_bytes=max_bytes) as file:
            scanner = _RecordScanner(file, get_display_name(path))
            previous_read_count = 0
            for record in scanner.scan_records():
                batch.append(record)
                if len(batch) == _BATCH_SIZE or scanner.read_count > previous_read_count:
                    yield batch
                    batch = []
                    previous_read_count = scanner.read_count
    except LineageError:
        yield batch
        raise
    yield batch


def validate_record(record: Any) -> dict[str, Any] | InvalidRecord:
    """Return `record` if it is a JSON object that can be serialized again, or else an `InvalidRecord`."""
    if not isinstance(record, dict):
        return InvalidRecord("not a JSON object")
    try:
        orjson.dumps(record)
    except TypeError as error:
        # orjson raises the same exception type for every failure, so only its message identifies the depth limit.
        is_too_deep = "recursion" in str(error).lower()
        return InvalidRecord(_TOO_DEEP_REASON if is_too_deep else "contains invalid Unicode or an oversized number")
    return record


class _RecordScanner:
    """Parses records from a sliding buffer. Array brackets between records are only counted, so that arrays stream."""

    def __init__(self, file: IO[str], file_name: str) -> None:
        self.read_count = 0
        self._file = file
        self._file_name = file_name
        self._buffer = ""
        self._position = 0
        self._line_number = 1
        self._is_at_eof = False
        self._array_depth = 0
        self._skipped_character_count = 0
        self._indent_width = 0
        self._previous_first_key = ""

    def scan_records(self) -> Iterator[NumberedRecord]:
        is_first = True
        has_invalid_record = False
        while self._skip_separators():
            line_number = self._line_number
            record = self._parse_record()
            if isinstance(record, InvalidRecord):
                has_invalid_record = True
                starts_with_non_json = is_first and self._buffer[self._position] != "{"
                if starts_with_non_json and self._is_at_table_header():
                    raise self._build_format_error("is CSV or a printed table, which cannot represent nested columns")
                self._skip_invalid_record()
                if starts_with_non_json and not self._skip_separators():
                    raise self._build_format_error("contains no JSON objects")
            else:
                self._skipped_character_count = 0
                record = validate_record(record)
            is_first = False
            yield line_number, record
        # The closing bracket may have been skipped as part of an invalid record.
        if self._array_depth and not has_invalid_record:
            yield self._line_number, InvalidRecord("the file is truncated inside an array. Export it again")

    def _is_at_table_header(self) -> bool:
        lookahead = self._buffer[self._position : self._position + _LOOKAHEAD_CHARACTERS]
        return _TABLE_HEADER_PATTERN.match(lookahead) is not None

    def _build_format_error(self, reason: str) -> InputFileError:
        hint = "Export JSON: `bq query --format=json --max_rows=N`, or Save results > JSON in the console."
        return InputFileError(self._file_name, f"{reason}. {hint}")

    def _build_limit_error(self, reason: str) -> InputFileError:
        return InputFileError(self._file_name, f"{reason}. Check that the file is a JSON export.", self._line_number)

    def _read_chunk(self, character_count: int = _CHUNK_CHARACTERS) -> bool:
        """Append up to `character_count` characters to the buffer. Return False at the end of the file."""
        chunk = "" if self._is_at_eof else self._file.read(character_count)
        self._is_at_eof = not chunk
        if chunk:
            self.read_count += 1
            self._buffer = self._buffer[self._position :] + chunk
            self._position = 0
        return not self._is_at_eof

    def _skip_to(self, end: int) -> None:
        """Advance to position `end`, over text that is not a record."""
        buffer = self._buffer
        start = self._position
        if newline_count := buffer.count("\n", start, end):
            self._line_number += newline_count
            line_start = buffer.rfind("\n", start, end) + 1
            self._indent_width = len(_INDENT_PATTERN.match(buffer, line_start, end)[0])  # type: ignore[index]
        self._position = end
        self._skipped_character_count += end - start
        if self._skipped_character_count > MAX_SKIPPED_CHARACTERS:
            raise self._build_limit_error(
                f"no record in the preceding {MAX_SKIPPED_CHARACTERS >> 20} MiB, so the rest of the file is skipped"
            )

    def _skip_separators(self) -> bool:
        """Advance past whitespace, commas and array brackets. Return False at the end of the file."""
        while True:
            if len(self._buffer) - self._position < _LOOKAHEAD_CHARACTERS:
                self._read_chunk()
            if self._buffer.startswith("\n{", self._position):  # the fast path for JSON Lines
                self._position += 1
                self._line_number += 1
                self._indent_width = 0
                return True
            separators = _SEPARATORS_PATTERN.match(self._buffer, self._position)[0]  # type: ignore[index]
            self._array_depth = max(0, self._array_depth + separators.count("[") - separators.count("]"))
            if self._array_depth > MAX_RECORD_DEPTH:
                raise self._build_limit_error(_TOO_DEEP_REASON)
            self._skip_to(self._position + len(separators))
            if self._position < len(self._buffer):
                return True
            if self._is_at_eof:
                return False

    def _parse_record(self) -> Any:
        """Parse the object at the current position and advance past it, or return `InvalidRecord` without advancing."""
        buffer = self._buffer
        start = self._position
        if buffer[start] != "{":
            return InvalidRecord("not a JSON object")
        if buffer[start - 1] == "\n" and 2 < (end := buffer.find("\n", start)) - start <= MAX_RECORD_CHARACTERS:
            try:  # orjson is three times as fast, but works only if the line is exactly one object.
                record = orjson.loads(buffer[start:end])
            except ValueError:
                pass
            else:
                self._position = end
                return record
        while True:
            buffer = self._buffer
            start = self._position
            try:
                record, end = _decode_json_prefix(buffer, start)
            except RecursionError:
                return InvalidRecord(_TOO_DEEP_REASON)
            except json.JSONDecodeError as error:
                may_be_incomplete = error.msg.startswith("Unterminated") or len(buffer) - error.pos < len("-Infinity")
                if not may_be_incomplete:
                    return InvalidRecord(f"not valid JSON: {error.msg.removesuffix(' at').lower()}")
                length = len(buffer) - start
                if length > MAX_RECORD_CHARACTERS:
                    return InvalidRecord(f"larger than the limit of {MAX_RECORD_CHARACTERS >> 20} MiB for a record")
                if not self._read_chunk(min(max(length, _CHUNK_CHARACTERS), MAX_RECORD_CHARACTERS + 1 - length)):
                    return InvalidRecord("the file is truncated inside this record")
            except ValueError:
                return InvalidRecord("contains an oversized number")
            else:
                self._position = end
                self._line_number += buffer.count("\n", start, end)
                self._previous_first_key = next(iter(record), "")[:64]
                return record

    def _skip_invalid_record(self) -> None:
        """Advance to where the invalid record's brackets balance, or else to where the layout suggests a new record."""
        if self._position > _CHUNK_CHARACTERS:  # Each JSONDecodeError counts the lines from the start of the buffer.
            self._buffer = self._buffer[self._position :]
            self._position = 0
        is_object = self._buffer[self._position] == "{"
        pattern = self._compile_record_start_pattern(is_object)
        self._array_depth = min(self._array_depth, 1)
        if len(self._buffer) - self._position < _CHUNK_CHARACTERS:
            self._read_chunk()
        stop = min(len(self._buffer), self._position + _CHUNK_CHARACTERS)
        match = pattern.search(self._buffer, self._position, stop)
        end = _find_object_end(self._buffer, self._position, match.end() if match else stop) if is_object else None
        if end and _RECORD_BOUNDARY_PATTERN.match(self._buffer, end):
            return self._skip_to(end)
        while not (match := pattern.search(self._buffer, self._position)):
            self._skip_to(max(self._position, len(self._buffer) - _SEARCH_OVERLAP_CHARACTERS))
            if not self._read_chunk():
                return self._skip_to(len(self._buffer))
        return self._skip_to(match.start() if match[0] == "\n" else match.end())

    def _compile_record_start_pattern(self, is_object: bool) -> re.Pattern[str]:
        """Return a pattern for the character before the next record. `is_object` describes the invalid record."""
        indent_quantifier = f"{{0,{self._indent_width}}}" if is_object or self._array_depth else "*"
        alternatives = [rf"\n(?=[ \t]{indent_quantifier}+\ufeff?(?:\[\s*+)?\{{)"]
        if is_object:
            # Within a line, a record is recognized by having the same first key as this or the last valid record.
            key_match = _FIRST_KEY_PATTERN.match(self._buffer, self._position)
            keys = "|".join(re.escape(key) for key in (key_match and key_match[1], self._previous_first_key) if key)
            alternatives.append(rf'\}}(?=\s*+,?\s*+\{{\s*+"(?:{keys})")')
        elif self._array_depth:
            alternatives.append(r",(?=\s*+\{)")
        return re.compile("|".join(alternatives))


def _find_object_end(text: str, start: int, stop: int) -> int | None:
    """Return the position after the bracket that closes the one at `start`, or None if it is not before `stop`."""
    depth = 0
    for token in _STRING_OR_BRACKET_PATTERN.finditer(text, start, stop):
        if token.lastindex:
            depth += 1 if token[1] else -1
            if depth == 0:
                return token.end()
    return None
