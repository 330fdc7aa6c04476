"""Write-ahead files that save the new events of many routes in one write.

A journal file is a concatenation of outbox batches, one for each route. It is deleted when each route has delivered its
part or copied it to its own outbox. `recover_journal` makes those copies for a process that was killed.
"""

import re
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.state.batch_file import (
    BatchName,
    decode_batch,
    decode_route,
    encode_batch,
    list_batch_names,
    quarantine_file,
)
from bq_lineage.delivery.state.store import StateError, StateStore, get_route_directory

JOURNAL_DIRECTORY = "journal"
MAX_JOURNAL_BYTES = 32 * 2**20
"""The size of the journal files whose events are kept in memory, while they are written and during recovery."""

_HEADER_START_PATTERN = re.compile(rb'^(?=\{"format":)', re.MULTILINE)


class JournalFile:
    """Write `messages_by_route` to a new journal file, or raise StateError."""

    def __init__(self, store: StateStore, messages_by_route: Mapping[Route, Sequence[Message]]) -> None:
        data = b"".join(
            encode_batch(route, ((message, None) for message in messages))
            for route, messages in messages_by_route.items()
        )
        self._store = store
        self.name = BatchName.generate_unique(sum(map(len, messages_by_route.values())))
        self.size_bytes = len(data)
        self.dependent_routes = set(messages_by_route)
        """The routes whose pending events are saved only in this file."""
        store.write_file(f"{JOURNAL_DIRECTORY}/{self.name}", data)

    def release_route(self, route: Route) -> None:
        """Record that `route` no longer needs the file, and delete it if no route does. This is thread-safe."""
        self.dependent_routes.discard(route)
        if not self.dependent_routes:
            self._store.delete_files([f"{JOURNAL_DIRECTORY}/{self.name}"])


def count_journal_events(store: StateStore) -> int:
    """Return an upper bound for the number of pending events in the journal."""
    return sum(name.event_count for name in list_batch_names(store, JOURNAL_DIRECTORY))


def recover_journal(store: StateStore, min_age_seconds: float = 0) -> Iterator[str]:
    """Move the events of the journal files older than `min_age_seconds` to the outbox, and yield each error message.

    Events that were already delivered are moved too. Their receipts prevent a second send.
    """
    names = [
        name
        for name in list_batch_names(store, JOURNAL_DIRECTORY)
        if abs(time.time() - name.created_at) >= min_age_seconds
    ]
    messages_by_route: dict[Route, dict[int, Message]] = defaultdict(dict)
    read_paths = []
    size_bytes = 0
    for name in names:
        path = f"{JOURNAL_DIRECTORY}/{name}"
        try:
            data = store.read_file(path)
        except StateError as error:
            yield str(error)
            data = None
        if data is not None:
            if (missing_count := name.event_count - _decode_journal(store, data, messages_by_route)) > 0:
                yield from quarantine_file(store, JOURNAL_DIRECTORY, name, data, missing_count)
            read_paths.append(path)
            size_bytes += len(data)
        if size_bytes >= MAX_JOURNAL_BYTES or name is names[-1]:
            for route, messages in messages_by_route.items():
                # The newest file's time sorts this batch after the earlier events that the route had already copied.
                batch_name = BatchName.generate_unique(len(messages), same_time_as=name)
                batch_data = encode_batch(route, ((message, None) for message in messages.values()))
                store.write_file(f"outbox/{get_route_directory(route)}/{batch_name}", batch_data)
            store.delete_files(read_paths)
            messages_by_route.clear()
            read_paths = []
            size_bytes = 0


def _decode_journal(store: StateStore, data: bytes, messages_by_route: dict[Route, dict[int, Message]]) -> int:
    """Add the valid messages in the journal file content `data` to `messages_by_route`, and return their number."""
    message_count = 0
    for batch_data in _HEADER_START_PATTERN.split(data):
        if route := decode_route(store, batch_data):
            messages, _ = decode_batch(store, get_route_directory(route), batch_data)
            message_count += len(messages)
            for message in messages:
                messages_by_route[route].setdefault(message.event_hash, message)
    return message_count
