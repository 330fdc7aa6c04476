"""Save the new messages of many routes in shared journal files, so that the number of writes follows their size."""

import math
import time
from collections import defaultdict, deque

from bq_lineage.delivery.message import Message
from bq_lineage.delivery.scheduling.route_sender import (
    MAX_INCOMING_BYTES,
    OUTBOX_BATCH_BYTES,
    WRITE_INTERVAL_SECONDS,
    RouteSender,
)
from bq_lineage.delivery.scheduling.scheduler_thread import SchedulerThread
from bq_lineage.delivery.state.journal import MAX_JOURNAL_BYTES, JournalFile
from bq_lineage.delivery.state.store import StateStore

_MAX_JOURNAL_FILE_COUNT = 200


class JournalWriter:
    """Write messages to the journal on a background thread, and then pass each to its RouteSender.

    Callers must serialize `enqueue_message` with their own lock.
    """

    def __init__(self, store: StateStore) -> None:
        self._store = store
        self._incoming: deque[tuple[RouteSender, Message]] = deque()
        # Two counters, so that each has a single writing thread.
        self._enqueued_bytes = 0
        self._written_bytes = 0
        self._next_write_time = math.inf
        self._is_write_requested = False
        self._is_closing = False
        self._live_files: list[tuple[JournalFile, list[RouteSender]]] = []
        self._checkpointing_senders: list[RouteSender] = []
        """The senders that must copy their events out of the journal before it grows further."""
        self.is_stopped = False
        self._thread = SchedulerThread("bq-lineage-journal")

    def enqueue_message(self, sender: RouteSender, message: Message) -> None:
        self._enqueued_bytes += len(message.body)  # First, so that an interrupt cannot leave a message never due.
        self._incoming.append((sender, message))
        sender.record_enqueued()
        if len(self._incoming) == 1 or self._incoming_bytes >= OUTBOX_BATCH_BYTES:
            self._thread.wake_task(self)

    @property
    def needs_backpressure(self) -> bool:
        """Whether `emit` should block."""
        if self.is_stopped:
            return False
        if self._incoming and self._incoming_bytes > MAX_INCOMING_BYTES:
            return True
        return any(sender.is_checkpoint_pending for sender in self._checkpointing_senders)

    def request_write(self) -> None:
        """Write the enqueued messages without waiting for more."""
        self._is_write_requested = True
        self._thread.wake_task(self)

    def request_stop(self) -> None:
        """Write the enqueued messages, and stop the thread."""
        self._is_closing = True
        self.request_write()
        self._thread.request_stop()

    @property
    def _incoming_bytes(self) -> int:
        return self._enqueued_bytes - self._written_bytes

    def run_step(self) -> float:
        is_closing = self._is_closing
        is_due = is_closing or time.monotonic() >= self._next_write_time
        if self._is_write_requested:
            self._is_write_requested = False
            is_due = True
        due_bytes = self._enqueued_bytes if is_due else -1
        while self._incoming and (
            is_closing or self._written_bytes < due_bytes or self._incoming_bytes >= OUTBOX_BATCH_BYTES
        ):
            self._write_file()
            self._next_write_time = math.inf
        self.is_stopped = is_closing
        if self._incoming:
            self._next_write_time = min(self._next_write_time, time.monotonic() + WRITE_INTERVAL_SECONDS)
        return self._next_write_time

    def _write_file(self) -> None:
        messages_by_sender = defaultdict(list)
        size_bytes = 0
        last_run_id_hash = None
        # A run can be deferred or skipped only if its START is in the same file as its final event.
        while self._incoming and (
            size_bytes < MAX_INCOMING_BYTES
            or (size_bytes < 2 * MAX_INCOMING_BYTES and self._incoming[0][1].run_id_hash == last_run_id_hash)
        ):
            sender, message = self._incoming.popleft()
            last_run_id_hash = message.run_id_hash
            messages_by_sender[sender].append(message)
            size_bytes += len(message.body)
        try:
            file = JournalFile(self._store, {sender.route: messages for sender, messages in messages_by_sender.items()})
        except Exception:  # Each sender then writes its own outbox, and reports the error if that fails too.
            file = None
        for sender, messages in messages_by_sender.items():
            sender.enqueue_journaled_messages(messages, file)
        self._written_bytes += size_bytes
        if file:
            self._live_files.append((file, list(messages_by_sender)))
            self._request_checkpoint_if_full()

    def _request_checkpoint_if_full(self) -> None:
        self._live_files = [(file, senders) for file, senders in self._live_files if file.dependent_routes]
        is_too_large = sum(file.size_bytes for file, _ in self._live_files) > MAX_JOURNAL_BYTES
        if is_too_large or len(self._live_files) > _MAX_JOURNAL_FILE_COUNT:
            senders = list({sender for _, file_senders in self._live_files for sender in file_senders})
            for sender in senders:
                sender.request_checkpoint()
            self._checkpointing_senders = senders if is_too_large else []
            self._live_files = []
