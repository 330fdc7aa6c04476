"""The outbox file format: JSON Lines with a checksum on each line, so that corruption affects only its own lines."""

import re
import time
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from bq_lineage.delivery.message import Message, encode_json
from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.state.store import StateError, StateStore, encode_header, get_crc_seed, get_route_directory

_FILE_NAME_PATTERN = re.compile(r"(\d{19}-[0-9a-f]{32})-([1-9]\d{0,8})\.jsonl")
_LINE_PREFIX_PATTERN = re.compile(rb'\{"crc":"([0-9a-f]{8})",("key":"([0-9a-f]{16})([0-9a-f]{16})","event":)')
_UUID_VERSION_INDEX = 32
_DEFERRED_UUID_VERSION = "8"
"""Marks a deferred batch with a name that every release can list. Other batches have a UUID of version 4."""


class BatchName(NamedTuple):
    """The file name of a batch. Names sort oldest first."""

    stem: str
    """The creation time and a UUID. It stays the same when a partly sent batch is rewritten."""
    event_count: int

    @classmethod
    def generate_unique(
        cls, event_count: int, same_time_as: "BatchName | None" = None, *, is_deferred: bool = False
    ) -> "BatchName":
        """Return a new name, with the creation time of `same_time_as` or else the current time."""
        timestamp = same_time_as.stem[:19] if same_time_as else f"{time.time_ns():019}"
        stem = f"{timestamp}-{uuid.uuid4().hex}"
        if is_deferred:
            stem = stem[:_UUID_VERSION_INDEX] + _DEFERRED_UUID_VERSION + stem[_UUID_VERSION_INDEX + 1 :]
        return cls(stem, event_count)

    @property
    def is_deferred(self) -> bool:
        """Whether the batch adds no edge, and so is sent after the batches that do."""
        return self.stem[_UUID_VERSION_INDEX] == _DEFERRED_UUID_VERSION

    @property
    def created_at(self) -> float:
        """The creation time, in seconds since the epoch."""
        return int(self.stem[:19]) / 1e9

    def __str__(self) -> str:
        return f"{self.stem}-{self.event_count}.jsonl"


def list_batches(store: StateStore, route_directory: str) -> list[BatchName]:
    """Return the names of the outbox batches in `route_directory`, oldest first."""
    return list_batch_names(store, f"outbox/{route_directory}")


def list_batch_names(store: StateStore, directory: str) -> list[BatchName]:
    """Return the batch file names in `directory`, which is relative to the state directory, oldest first."""
    matches = map(_FILE_NAME_PATTERN.fullmatch, store.list_directory(directory))
    return sorted(BatchName(match[1], int(match[2])) for match in matches if match)


def encode_batch(route: Route, entries: Iterable[tuple[Message, str | None]]) -> bytes:
    """Return the content of a batch file. Each of `entries` is a message and its rejection reason, if it has one."""
    lines = [encode_header(route=route._asdict())]
    crc_seed = get_crc_seed(get_route_directory(route))
    for message, reason in entries:
        reason_field = b"" if reason is None else b',"reason":' + encode_json(reason)
        key = b"%016x%016x" % (message.run_id_hash, message.event_hash)
        payload = b'"key":"%b","event":%b%b}' % (key, message.body, reason_field)
        lines.append(b'{"crc":"%08x",%b\n' % (zlib.crc32(payload, crc_seed), payload))
    return b"".join(lines)


def decode_batch(store: StateStore, route_directory: str, data: bytes) -> tuple[list[Message], bool]:
    """Return the messages in `data` whose checksums are valid for `route_directory`, and whether any line is not."""
    _, valid_bytes = store.parse_header(data)
    crc_seed = get_crc_seed(route_directory)
    messages = []
    line_end = 0
    while match := _LINE_PREFIX_PATTERN.search(data, line_end):
        crc, key_field, run_id_hash, event_hash = match.groups()
        line_end = data.find(b"\n", match.end()) + 1 or len(data)
        line_suffix = data[match.end() : line_end].rstrip()
        if zlib.crc32(line_suffix, zlib.crc32(key_field, crc_seed)) == int(crc, 16):
            messages.append(Message(int(run_id_hash, 16), int(event_hash, 16), line_suffix[:-1]))
            valid_bytes += line_end - match.start()
    return messages, valid_bytes < len(data)


def decode_route(store: StateStore, data: bytes) -> Route | None:
    """Return the route in the header of the batch file content `data`, or None if the header is corrupt."""
    header, _ = store.parse_header(data)
    with suppress(KeyError, TypeError):
        route_fields = (header or {})["route"]
        route = Route(**{**route_fields, "urls": tuple(route_fields["urls"])})
        get_route_directory(route)  # Raises TypeError if a field has the wrong type.
        return route
    return None


def read_route(store: StateStore, route_directory: str, paths: list[str]) -> Route | None:
    """Return the route from the first of the batch files `paths` with a valid header, or None if there is none.

    A header is valid if its route hashes to `route_directory`. If none is valid and a file could not be read, that
    StateError is raised.
    """
    read_error = None
    for path in paths:
        try:
            route = decode_route(store, store.read_file(path) or b"")
        except StateError as error:
            read_error = error
            continue
        if route and get_route_directory(route) == route_directory:
            return route
    if read_error:
        raise read_error
    return None


def quarantine_file(store: StateStore, directory: str, name: BatchName, data: bytes, corrupt_count: int) -> list[str]:
    """Copy the content `data` of a corrupt batch file to `damaged/directory`, and return the error messages."""
    path = f"damaged/{directory}/{name}"
    lost_part = f"{corrupt_count} of its {name.event_count} events" if corrupt_count else "Some of its lines"
    error_messages = [
        f"{store.root}/{path}: the file is truncated or corrupt. {lost_part} cannot be read; "
        "the others are intact. To send the missing events, rerun the command that created them."
    ]
    try:
        store.write_file(path, data)
    except StateError as error:
        error_messages.append(str(error))
    return error_messages
