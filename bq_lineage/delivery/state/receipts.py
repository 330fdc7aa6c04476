"""The record of which events a route has accepted: 16 bytes for each event, kept for at least 200 days.

A receipt file contains two parallel arrays of 64-bit integers, `run_id_hash` and `event_hash`, sorted as pairs. Lookups
use binary search on the raw bytes, so loading a million receipts takes one read and no parsing. Small files are
compacted by writing their union and then deleting them. That needs no lock: if two processes compact the same files,
the next compaction removes the duplicates.
"""

import heapq
import re
import time
import uuid
import zlib
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from itertools import groupby
from typing import NamedTuple

from bq_lineage.delivery.message import STAGE_FINAL, STAGE_MASK, STAGE_START, Message
from bq_lineage.delivery.state.retention import get_expiry_cutoff
from bq_lineage.delivery.state.store import SECONDS_PER_DAY, StateError, StateStore, encode_header, get_crc_seed
from bq_lineage.delivery.tenant_tags import hash_tenant_tags

RETENTION_SECONDS = 200 * SECONDS_PER_DAY

_COMPACTION_PERIOD_SECONDS = 20 * SECONDS_PER_DAY
"""Only files from the same period are merged, so that old receipts can expire one file at a time."""
_MAX_SMALL_FILE_COUNT = 8
"""The current period's files are compacted when more than this many are not full."""
_FULL_FILE_RECEIPT_COUNT = 250_000
"""A file with this many receipts is not compacted again, which bounds the duration of a compaction."""
_MAX_LISTING_ATTEMPTS = 10
_TENANT_MARKER = 0
"""Stored as an `event_hash` of a run whose receipts are also stored for each tenant that its tags select."""
# An event's uncertainty is a second receipt: its hash, with the low bits replaced by the value and an unused stage.
_UNCERTAINTY_BITS = 16
_UNCERTAINTY_MASK = 2**_UNCERTAINTY_BITS - 1
_UNCERTAINTY_STAGE = 0b11
_FILE_NAME_PATTERN = re.compile(r"(\d{10,12})-[0-9a-f]{32}\.bin")


class _ReceiptFile(NamedTuple):
    timestamp: int
    """The time of the newest receipt, in seconds since the epoch."""
    run_id_hashes: memoryview
    event_hashes: memoryview


class ReceiptStore:
    """One route's receipts.

    `on_error` receives a message for each corrupt or unreadable file. Such a file only causes repeated sends.
    """

    def __init__(self, store: StateStore, route_directory: str, on_error: Callable[[str], None]) -> None:
        self._store = store
        self._directory = f"receipts/{route_directory}"
        self._on_error = on_error
        self._route_directory = route_directory
        self._files: dict[str, _ReceiptFile] = {}
        self._ignored_names: set[str] = set()
        """The files that cannot be read or deleted, as when another user owns them."""
        self._unsaved_by_run: dict[int, list[int]] = {}

    def is_already_sent(self, message: Message) -> bool:
        """Return whether `message` was accepted, or is the START of a run whose final event was accepted.

        An event that lacks its `externalQuery` facet also counts as sent if it was accepted with that facet.
        """
        event_hashes = self._find_event_hashes(message.run_id_hash)
        # Receipts of release 0.1.0 have no tenant marker, and apply to every tenant.
        if _TENANT_MARKER in event_hashes and (tenant_hash := hash_tenant_tags(message)):
            event_hashes = self._find_event_hashes(message.run_id_hash ^ tenant_hash)
        return bool(event_hashes) and (
            message.event_hash in event_hashes
            or message.is_completed_by(event_hashes)
            or (message.stage == STAGE_START and _contains_final_event(event_hashes))
        )

    def has_final_event(self, run_id_hash: int) -> bool:
        """Return whether any final event of the run with `run_id_hash` was accepted."""
        return _contains_final_event(self._find_event_hashes(run_id_hash))

    def get_min_uncertainty(self, run_id_hash: int) -> int | None:
        """Return the lowest `uncertainty` of the accepted final events of a run, or None if there is none."""
        event_hashes = self._find_event_hashes(run_id_hash)
        if not event_hashes:
            return None
        uncertainties = {
            event_hash >> _UNCERTAINTY_BITS: (event_hash & _UNCERTAINTY_MASK) >> STAGE_MASK.bit_length()
            for event_hash in event_hashes
            if event_hash & STAGE_MASK == _UNCERTAINTY_STAGE
        }
        final_hashes = (event_hash for event_hash in event_hashes if event_hash & STAGE_MASK == STAGE_FINAL)
        return min((uncertainties.get(event_hash >> _UNCERTAINTY_BITS, 0) for event_hash in final_hashes), default=None)

    def has_any_event(self, run_id_hash: int) -> bool:
        return bool(self._find_event_hashes(run_id_hash))

    def find_timestamps(self, key: int) -> list[int]:
        """Return the values that `add_timestamp` recorded for `key`."""
        return [event_hash >> STAGE_MASK.bit_length() for event_hash in self._find_event_hashes(key)]

    def add_timestamp(self, key: int, timestamp: int) -> None:
        """Record `timestamp` for the 64-bit hash `key`. It is stored as the receipt of an event with no stage."""
        self.add_receipt(Message(key, timestamp << STAGE_MASK.bit_length(), b""))

    def _find_event_hashes(self, run_id_hash: int) -> list[int]:
        matches = list(self._unsaved_by_run.get(run_id_hash, ()))
        for _, run_id_hashes, event_hashes in self._files.values():
            index = bisect_left(run_id_hashes, run_id_hash)
            while index < len(run_id_hashes) and run_id_hashes[index] == run_id_hash:
                matches.append(event_hashes[index])
                index += 1
        return matches

    def add_receipt(self, message: Message, uncertainty: int = 0) -> None:
        """Record in memory that `message` was accepted. A final event's `uncertainty` is at most 14 bits."""
        event_hashes = self._unsaved_by_run.setdefault(message.run_id_hash, [])
        event_hashes.append(message.event_hash)
        if tenant_hash := hash_tenant_tags(message):
            event_hashes.append(_TENANT_MARKER)
            self._unsaved_by_run.setdefault(message.run_id_hash ^ tenant_hash, []).append(message.event_hash)
        if uncertainty:
            low_bits = uncertainty << STAGE_MASK.bit_length() | _UNCERTAINTY_STAGE
            event_hashes.append(message.event_hash & ~_UNCERTAINTY_MASK | low_bits)

    def save_receipts(self) -> None:
        """Write the receipts that are only in memory to a new file."""
        if self._unsaved_by_run:
            receipts = sorted(
                (run_id_hash, event_hash)
                for run_id_hash, event_hashes in self._unsaved_by_run.items()
                for event_hash in event_hashes
            )
            self._write_file(int(time.time()), receipts)
            self._unsaved_by_run = {}

    def refresh_files(self) -> bool:
        """Load new files, forget deleted files and delete expired files. Return whether any file was loaded."""
        previous_names = set(self._files)
        for _ in range(_MAX_LISTING_ATTEMPTS):
            timestamps = list_receipt_timestamps(self._store, self._route_directory)
            expiry_cutoff = get_expiry_cutoff(timestamps.values(), RETENTION_SECONDS)
            expired_names = {name for name, timestamp in timestamps.items() if timestamp < expiry_cutoff}
            new_names = timestamps.keys() - self._files.keys() - self._ignored_names - expired_names
            # A listed file that is now missing was merged into a file that this listing does not include.
            missing_names = [name for name in new_names if not self._load_file(name, timestamps[name])]
            if not missing_names:
                self._files = {name: file for name, file in self._files.items() if name in timestamps}
                self._delete_files(expired_names)
                break
        return not previous_names.issuperset(self._files)

    def compact_files(self) -> None:
        """Merge each group from `find_compaction_groups` into one file."""
        for names in self.find_compaction_groups():
            files = [self._files[name] for name in names]
            receipts = heapq.merge(*(zip(file.run_id_hashes, file.event_hashes, strict=True) for file in files))
            self._write_file(max(file.timestamp for file in files), (receipt for receipt, _ in groupby(receipts)))
            self._delete_files(names)

    def find_compaction_groups(self) -> list[list[str]]:
        """Return the groups of file names that should each be merged into one file."""
        files_by_period = defaultdict(list)
        for name, file in self._files.items():
            if len(file.run_id_hashes) < _FULL_FILE_RECEIPT_COUNT:
                files_by_period[file.timestamp // _COMPACTION_PERIOD_SECONDS].append((len(file.run_id_hashes), name))
        groups = []
        for period, files in files_by_period.items():
            is_current_period = period >= time.time() // _COMPACTION_PERIOD_SECONDS
            if len(files) > (_MAX_SMALL_FILE_COUNT if is_current_period else 1):
                names: list[str] = []
                total_count = 0
                for receipt_count, name in sorted(files):
                    # A file is left out until the smaller ones add up to its size, so a receipt is rarely rewritten.
                    is_too_large = is_current_period and receipt_count > max(total_count, 1000)
                    if len(names) > 1 and (total_count >= _FULL_FILE_RECEIPT_COUNT or is_too_large):
                        break
                    names.append(name)
                    total_count += receipt_count
                groups.append(names)
        return groups

    def _load_file(self, name: str, timestamp: int) -> bool:
        """Load the file `name`, or report it if it is unusable. Return False only if it no longer exists."""
        try:
            data = self._store.read_file(f"{self._directory}/{name}")
        except StateError as error:
            if error.is_transient:
                raise
            self._on_error(str(error))
            self._ignored_names.add(name)
            return True
        if data is None:
            return False
        if (body := decode_receipt_file(self._store, self._route_directory, data)) is not None:
            midpoint = len(body) // 2
            self._files[name] = _ReceiptFile(timestamp, body[:midpoint].cast("Q"), body[midpoint:].cast("Q"))
        else:
            self._on_error(
                f"{self._store.root}/{self._directory}/{name}: the file is truncated or corrupt, and was deleted. "
                "No events are lost, but those that it listed may be sent again with the same ids."
            )
            self._delete_files([name])
        return True

    def _write_file(self, timestamp: int, sorted_receipts: Iterable[tuple[int, int]]) -> None:
        run_id_hashes = array("Q")
        event_hashes = array("Q")
        for run_id_hash, event_hash in sorted_receipts:
            run_id_hashes.append(run_id_hash)
            event_hashes.append(event_hash)
        name = f"{timestamp}-{uuid.uuid4().hex}.bin"
        body = run_id_hashes.tobytes() + event_hashes.tobytes()
        self._store.write_file(f"{self._directory}/{name}", encode_receipt_file(self._route_directory, body))
        self._files[name] = _ReceiptFile(timestamp, memoryview(run_id_hashes), memoryview(event_hashes))

    def _delete_files(self, names: Collection[str]) -> None:
        for name in names:
            self._files.pop(name, None)
        try:
            self._store.delete_files([f"{self._directory}/{name}" for name in names])
        except StateError as error:
            self._on_error(str(error))
            self._ignored_names.update(names)


def list_receipt_timestamps(store: StateStore, route_directory: str) -> dict[str, int]:
    """Return the time of the newest receipt in each receipt file of `route_directory`, by the file's name."""
    matches = map(_FILE_NAME_PATTERN.fullmatch, store.list_directory(f"receipts/{route_directory}"))
    return {match[0]: int(match[1]) for match in matches if match}


def encode_receipt_file(route_directory: str, body: bytes) -> bytes:
    return encode_header(crc=zlib.crc32(body, get_crc_seed(route_directory))) + body


def decode_receipt_file(store: StateStore, route_directory: str, data: bytes) -> memoryview | None:
    """Return the body of the receipt file content `data`, or None if it is corrupt."""
    header, body_offset = store.parse_header(data)
    body = memoryview(data)[body_offset:]
    is_valid = header and len(body) % 16 == 0 and header.get("crc") == zlib.crc32(body, get_crc_seed(route_directory))
    return body if is_valid else None


def _contains_final_event(event_hashes: list[int]) -> bool:
    return any(event_hash & STAGE_MASK == STAGE_FINAL for event_hash in event_hashes)
