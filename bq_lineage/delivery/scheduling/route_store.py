"""One route's outbox and receipts, with the counter updates for each change to them."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bq_lineage.delivery.message import STAGE_FINAL, Message
from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.retraction import build_retractions
from bq_lineage.delivery.scheduling.counters import DeliveryCounters
from bq_lineage.delivery.scheduling.edge_tracker import EdgeTracker
from bq_lineage.delivery.scheduling.evidence_filter import EvidenceFilter, measure_uncertainty
from bq_lineage.delivery.scheduling.repeat_filter import RepeatFilter
from bq_lineage.delivery.scheduling.send_queue import QueueEntry, SendQueue
from bq_lineage.delivery.state.batch_file import BatchName, list_batches
from bq_lineage.delivery.state.journal import JournalFile
from bq_lineage.delivery.state.outbox import Outbox, OutboxBatch
from bq_lineage.delivery.state.receipts import ReceiptStore
from bq_lineage.delivery.state.rejections import prune_rejections
from bq_lineage.delivery.state.store import StateError, StateStore

ABANDONED_BATCH_AGE_SECONDS = 3600
"""The age at which another process's batch is sent without a call to `resend`."""
_RECEIPT_REFRESH_INTERVAL_SECONDS = 5.0
_MAX_UNSORTED_COUNT = 64
"""A backlog of up to this many messages is sent within seconds, so no run is deferred."""


class RouteStore:
    """Store each message from when it is enqueued until it is acknowledged. Only its RouteSender calls this class.

    A StateError is added to `counters` and does not stop delivery. With a `quota_per_minute` other than 0, the
    runs that add no edge are deferred while there is a backlog.
    """

    def __init__(
        self,
        store: StateStore,
        route: Route,
        counters: DeliveryCounters,
        *,
        repeat_interval: float | None,
        sends_retractions: bool,
        quota_per_minute: float,
    ) -> None:
        self._store = store
        self._counters = counters
        self.outbox = Outbox(store, route, counters.add_error)
        self._receipts = ReceiptStore(store, self.outbox.route_directory, counters.add_error)
        self._sends_retractions = sends_retractions
        self._repeat_filter = RepeatFilter(self._receipts, repeat_interval)
        self._evidence_filter = EvidenceFilter(self._receipts)
        self._edge_tracker = EdgeTracker() if quota_per_minute else None
        self._max_unsorted_count = min(_MAX_UNSORTED_COUNT, quota_per_minute)
        self._last_refresh_time = -math.inf
        self._next_save_time = -math.inf
        self._has_concurrent_sender = False
        """Whether another process has written receipts since this one first read them."""

    @contextmanager
    def _record_state_errors(self) -> Iterator[None]:
        try:
            yield
        except StateError as error:
            self._counters.add_error(str(error))

    def refresh_receipts(self, *, only_if_stale: bool = False) -> None:
        """Load the receipts that other processes have written."""
        if not only_if_stale or time.monotonic() > self._last_refresh_time + _RECEIPT_REFRESH_INTERVAL_SECONDS:
            with self._record_state_errors():
                self._has_concurrent_sender |= self._receipts.refresh_files() and self._last_refresh_time > -math.inf
            self._last_refresh_time = time.monotonic()

    def adopt_batches(self, names: list[BatchName]) -> None:
        """Queue the outbox batches `names`, which other processes created."""
        self.refresh_receipts()
        self._counters.adopted_count += self.outbox.adopt_batches(names)

    def adopt_abandoned_batches(self) -> None:
        """Queue the outbox batches that are older than `ABANDONED_BATCH_AGE_SECONDS`."""
        with self._record_state_errors():
            names = list_batches(self._store, self.outbox.route_directory)
            # A batch from the future was written under a wrong clock, and would otherwise wait until that time.
            abandoned_names = [
                name for name in names if abs(time.time() - name.created_at) > ABANDONED_BATCH_AGE_SECONDS
            ]
            self._counters.adopted_count += self.outbox.adopt_batches(abandoned_names)

    def prune_rejections(self) -> None:
        with self._record_state_errors():
            prune_rejections(self._store, self.outbox.route_directory)

    def save_messages(
        self, messages: list[Message], journal_file: JournalFile | None, *, is_backlog_full: bool
    ) -> None:
        """Add those of `messages` that have no receipt, and are neither weaker nor repeats, to the outbox.

        `journal_file` is the file that already contains them, if there is one.
        """
        new_messages: dict[int, Message] = {}
        current_messages = self._evidence_filter.filter_messages(messages)
        self._counters.already_sent_count += len(messages) - len(current_messages)
        filtered_messages = self._repeat_filter.filter_messages(current_messages)
        for message in filtered_messages:
            if not self._receipts.is_already_sent(message):
                new_messages.setdefault(message.event_hash, message)
        deferred_runs = self._select_deferred_runs(filtered_messages, len(new_messages))
        retractions = self._find_due_retractions(current_messages)
        self._counters.adopted_count += len(retractions)
        self._counters.lost_count += self.outbox.add_messages(
            new_messages | retractions, deferred_runs, journal_file, is_backlog_full=is_backlog_full
        )
        self._counters.repeated_count += len(current_messages) - len(filtered_messages)
        self._counters.already_sent_count += len(filtered_messages) - len(new_messages)
        self._counters.ingested_count += len(messages)

    def _find_due_retractions(self, messages: list[Message]) -> dict[int, Message]:
        """Return, by `event_hash`, the unsent retractions of `messages` for runs that this route has accepted."""
        return {
            retraction.event_hash: retraction
            for message in (messages if self._sends_retractions else ())
            for retraction in build_retractions(message)
            if self._receipts.has_final_event(retraction.run_id_hash) and not self._receipts.is_already_sent(retraction)
        }

    def _select_deferred_runs(self, messages: list[Message], new_count: int) -> set[int]:
        """Return the runs in `messages` to defer. `new_count` of the messages are about to be added to the outbox."""
        if self._edge_tracker is None:
            return set()
        counters = self._counters
        backlog_count = counters.ingested_count + counters.adopted_count - counters.completed_count + new_count
        if not self.outbox.deferred_bytes:
            self._edge_tracker.clear_deferred_runs()
        return self._edge_tracker.select_deferred_runs(messages, has_backlog=backlog_count > self._max_unsorted_count)

    def checkpoint_journal(self) -> None:
        """Copy the pending messages that are only in the journal to the outbox."""
        self._counters.already_sent_count += self.outbox.checkpoint_journal()

    def load_next_batch(self, send_queue: SendQueue) -> bool:
        """Add the messages of the oldest batch to `send_queue`. Return False after a transient read error."""
        expected_count = self.outbox.queued_batches[0].name.event_count
        try:
            batch, corrupt_count = self.outbox.load_next_batch()
        except StateError as error:
            self._counters.add_error(str(error))
            if error.is_transient:
                return False
            self.outbox.skip_next_batch()
            return True
        messages = list((batch.pending_messages or {}).values())
        if len(messages) != expected_count or corrupt_count:
            self._record_missing_messages(batch, expected_count - len(messages), corrupt_count)
        for message in messages:
            if self._receipts.is_already_sent(message):
                self._counters.already_sent_count += 1
            elif send_queue.add_message(message, batch):
                continue
            else:
                self._counters.duplicate_count += 1
            self.outbox.acknowledge_message(batch, message)
        return True

    def _record_missing_messages(self, batch: OutboxBatch, missing_count: int, corrupt_count: int) -> None:
        """Update the counters for messages that are absent from the file of `batch`: corrupt, or sent elsewhere."""
        self.refresh_receipts()
        if not batch.hashes:  # Another process created the batch, so only the counts are known.
            self._counters.corrupt_count += corrupt_count
            self._counters.adopted_count -= missing_count - corrupt_count
        for run_id_hash, event_hash in zip(batch.hashes[::2], batch.hashes[1::2], strict=True):
            if event_hash not in (batch.pending_messages or ()):
                if self._receipts.is_already_sent(Message(run_id_hash, event_hash, b"")):
                    self._counters.already_sent_count += 1
                else:
                    self._counters.lost_count += 1

    def is_sent_elsewhere(self, entry: QueueEntry) -> bool:
        """Return whether another process, such as `bq-lineage flush`, sent `entry` while it was queued here.

        It is also true if an event with stronger evidence was accepted for the same run meanwhile.
        """
        if self._evidence_filter.is_weaker(entry.message):
            return True
        return self._has_concurrent_sender and self._receipts.is_already_sent(entry.message)

    def record_sent_elsewhere(self, entry: QueueEntry) -> None:
        self._counters.record_sent_elsewhere(entry.duplicate_count)
        self.outbox.acknowledge_message(entry.batch, entry.message)

    def mark_update(self, entry: QueueEntry) -> None:
        """Set `is_update` on the message of `entry`, which is about to be sent."""
        if entry.message.stage == STAGE_FINAL and self._receipts.has_final_event(entry.message.run_id_hash):
            entry.message = entry.message._replace(is_update=True)

    def record_accepted(self, entry: QueueEntry) -> None:
        message = entry.message
        self._counters.record_accepted(entry.duplicate_count, is_update=message.is_update)
        self._repeat_filter.record_accepted(message)
        self._receipts.add_receipt(message, measure_uncertainty(message))
        self.outbox.acknowledge_message(entry.batch, message)

    def record_rejected(self, entry: QueueEntry, reason: str) -> None:
        self._counters.record_rejected(entry.duplicate_count, entry.message, reason)
        self._repeat_filter.record_rejected(entry.message)
        self.outbox.acknowledge_message(entry.batch, entry.message, rejection_reason=reason)

    def commit_changes(self, *, force: bool) -> bool:
        """Save new receipts, then delete finished outbox batches. Return whether the outbox update succeeded.

        After a failure to save receipts, the next attempt is delayed unless `force` is true.
        """
        if force or time.monotonic() > self._next_save_time:
            start_cpu_time = time.thread_time()
            try:
                self._receipts.save_receipts()
            except StateError as error:
                self._counters.add_error(str(error))
                # Unsaved receipts accumulate, so each attempt costs more. This limits attempts to 5% of a CPU.
                self._next_save_time = time.monotonic() + 20 * (time.thread_time() - start_cpu_time)
        with self._record_state_errors():
            self.outbox.commit_changes()
            return True
        return False

    def compact_receipts(self) -> None:
        if self._receipts.find_compaction_groups():
            self.refresh_receipts()
            with self._record_state_errors():
                self._receipts.compact_files()

    def close(self) -> None:
        """Save all changes, so that the outbox contains exactly the pending events."""
        self.outbox.retry_unsaved_batches()
        self.checkpoint_journal()
        if self.commit_changes(force=True):
            with self._record_state_errors():
                self.outbox.rewrite_partial_batches()
