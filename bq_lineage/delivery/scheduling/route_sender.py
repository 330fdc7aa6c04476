"""Deliver one route's events: save them, send them in order, retry them and write receipts.

A scheduler thread, which other routes share, owns all mutable state. Callers only append to queues and read counters,
so an interrupt in a caller leaves no partial update, and a slow state directory or server never blocks a caller beyond
its deadline.
"""

import logging
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from bq_lineage.delivery.message import STAGE_START, Message
from bq_lineage.delivery.protocol import Destination, Route, SendResult
from bq_lineage.delivery.report import Report
from bq_lineage.delivery.scheduling.counters import DeliveryCounters
from bq_lineage.delivery.scheduling.flush_tracker import FlushTracker
from bq_lineage.delivery.scheduling.latency_limiter import LatencyLimiter
from bq_lineage.delivery.scheduling.rate_limiter import DestinationHealth, RateLimiter, generate_backoff_delays
from bq_lineage.delivery.scheduling.route_store import RouteStore
from bq_lineage.delivery.scheduling.scheduler_thread import SchedulerThread
from bq_lineage.delivery.scheduling.send_queue import QueueEntry, SendQueue
from bq_lineage.delivery.scheduling.stall_detector import StallDetector
from bq_lineage.delivery.scheduling.worker_pool import RouteClient, WorkerPool
from bq_lineage.delivery.state.batch_file import BatchName
from bq_lineage.delivery.state.journal import JournalFile
from bq_lineage.delivery.state.store import StateStore

log = logging.getLogger("bq_lineage")

_MAX_BACKLOG_BYTES = 64 * 2**20
"""The outbox size above which `emit` blocks."""
MAX_INCOMING_BYTES = 4 * 2**20
"""The size of the messages not yet in the outbox above which `emit` blocks."""
_MAX_SEND_QUEUE_BYTES = 16 * 2**20
_MAX_TOTAL_SEND_QUEUE_BYTES = 64 * 2**20
"""The limit for the send queues of all routes together."""
OUTBOX_BATCH_BYTES = 2**20

WRITE_INTERVAL_SECONDS = 0.5
"""The longest delay before new messages or receipts are written."""
_SHORT_WRITE_INTERVAL_SECONDS = 0.02
"""The delay that is used instead when nothing can be sent before that write."""
_READ_RETRY_DELAY_SECONDS = 1
_BACKPRESSURE_STALL_SECONDS = 2
"""How long a route with a durable outbox may stall before `emit` stops blocking on it."""
_SUSPENSION_SECONDS = 300
"""How long a route is suspended after a setup error. Google's own lineage library uses the same period."""

_COALESCE_MIN_IN_FLIGHT_COUNT = 100
_COALESCE_DELAY_SECONDS = 0.01
"""With many asynchronous calls in flight, results accumulate for this long: handling them in groups uses less CPU."""


@dataclass(kw_only=True)
class SenderContext:
    """The settings and state that all senders of one emitter share."""

    store: StateStore
    rate_per_minute: float | None
    timeout: float
    task_count: int
    repeat_interval: float | None
    adopt_abandoned: bool
    route_count: int = 0


class RouteSender:
    """Deliver messages to `route`, in steps that `scheduler` runs.

    A message moves from `_incoming` or the journal to the outbox, then to the send queue, and then to `worker_pool`.

    Callers must serialize `enqueue_message`, `adopt_batches` and `request_flush` with their own lock. The scheduler
    thread never takes that lock.
    """

    def __init__(
        self,
        destination: Destination,
        route: Route,
        context: SenderContext,
        scheduler: SchedulerThread,
        worker_pool: WorkerPool,
        health: DestinationHealth,
    ) -> None:
        self.destination = destination
        self.route = route
        self._context = context
        self._scheduler = scheduler
        self._store = store = context.store
        self.policy = destination.get_policy(route)
        self._counters = DeliveryCounters(route, store)
        self._rate_limiter = RateLimiter(self.policy, context.rate_per_minute, context.task_count, health)
        self._route_store = RouteStore(
            store,
            route,
            self._counters,
            repeat_interval=context.repeat_interval,
            sends_retractions=self.policy.sends_retractions,
            quota_per_minute=self._rate_limiter.limit_per_minute if self.policy.quota_per_minute else 0,
        )
        self._outbox = self._route_store.outbox
        self._send_queue = SendQueue()
        self._latency_limiter = LatencyLimiter(self.policy)
        self._flush_tracker = FlushTracker()
        self._stall_detector = StallDetector(
            context.timeout, self.policy.max_retries, self._rate_limiter, self._counters
        )
        self._client = RouteClient(worker_pool, partial(destination.connect, route), self._wake_unless_coalescing)

        self._incoming: deque[Message] = deque()
        self._journaled_batches: deque[tuple[list[Message], JournalFile | None]] = deque()
        self._batches_to_adopt: deque[list[BatchName]] = deque()
        self._enqueued_bytes = 0
        self._ingested_bytes = 0
        self._is_started = False
        self._is_closing = False
        self.is_stopped = False
        self._is_coalescing = False
        self._is_checkpoint_requested = False
        self._is_idle = True
        self._needs_commit = False
        self._next_ingest_time = math.inf
        self._next_load_time = -math.inf
        self._last_commit_time = -math.inf
        self._resume_time = math.inf

    # Methods for other threads.

    def enqueue_message(self, message: Message) -> None:
        self._incoming.append(message)
        self.record_enqueued()
        was_below_batch_size = self._incoming_bytes < OUTBOX_BATCH_BYTES
        self._enqueued_bytes += len(message.body)
        if len(self._incoming) == 1 or (was_below_batch_size and self._incoming_bytes >= OUTBOX_BATCH_BYTES):
            self._wake_scheduler()

    def record_enqueued(self) -> None:
        """Count a message as pending, from before it reaches `enqueue_journaled_messages`."""
        self._counters.enqueued_count += 1

    def enqueue_journaled_messages(self, messages: list[Message], journal_file: JournalFile | None) -> None:
        """Send `messages`, which are saved in `journal_file`. That is None if the journal could not be written."""
        if journal_file:
            self._counters.journaled_count += len(messages)
        self._journaled_batches.append((messages, journal_file))
        self._wake_scheduler()

    def request_checkpoint(self) -> None:
        """Ask for the pending messages in the journal to be copied to the outbox."""
        self._is_checkpoint_requested = True
        self._wake_scheduler()

    @property
    def is_checkpoint_pending(self) -> bool:
        return self._is_checkpoint_requested and not self.is_stopped

    def adopt_batches(self, names: list[BatchName]) -> None:
        """Also send the outbox batches `names`, which other processes created."""
        self._batches_to_adopt.append(names)
        self._wake_scheduler()

    @property
    def needs_backpressure(self) -> bool:
        """Whether `emit` should block. A stalled route's backlog does not block it, and grows in the outbox instead."""
        if self._incoming and self._incoming_bytes > MAX_INCOMING_BYTES:
            return not self.is_stopped
        stall_seconds = self._stall_detector.timeout
        backlog_bytes = self._outbox.size_bytes
        if self._store.is_durable and not self._outbox.unsaved_batches:
            backlog_bytes -= self._outbox.deferred_bytes  # Later input may have new edges, so reading must continue.
            stall_seconds = min(stall_seconds, _BACKPRESSURE_STALL_SECONDS)
        return (
            backlog_bytes > _MAX_BACKLOG_BYTES
            and not self._stall_detector.is_stalled_for(stall_seconds)
            and not self.is_stopped
        )

    def request_flush(self, *, retry_failed: bool) -> int:
        """Start a flush and return its id. With `retry_failed`, events that an earlier flush left are retried."""
        flush_id = self._flush_tracker.add_request(self._counters.enqueued_count, retry_failed=retry_failed)
        self._wake_scheduler()
        return flush_id

    def is_flush_saved(self, flush_id: int) -> bool:
        return self._flush_tracker.is_saved(flush_id) or self.is_stopped

    def is_flush_done(self, flush_id: int) -> bool:
        return self._flush_tracker.is_done(flush_id) or self.is_stopped

    def request_stop(self) -> None:
        """Ask for the pending messages to be saved, and for delivery to stop."""
        self._is_closing = True
        self._wake_scheduler()

    @property
    def has_saved_rejections(self) -> bool:
        """Whether the server rejected events, and they are in a state directory that outlives this process."""
        return self._counters.rejected_count > 0 and self._store.is_durable and not self._outbox.has_unsaved_rejections

    def build_report(self) -> Report:
        return self._counters.build_report(all_batches_saved=not self._outbox.unsaved_batches)

    def _wake_scheduler(self) -> None:
        self._scheduler.wake_task(self)

    def _wake_unless_coalescing(self) -> None:
        if not self._is_coalescing:
            self._wake_scheduler()

    @property
    def _incoming_bytes(self) -> int:
        # Two counters, so that each has a single writing thread.
        return self._enqueued_bytes - self._ingested_bytes

    # Methods for the scheduler thread.

    def run_step(self) -> float:
        """Do the work that is due, and return the time at which more is due."""
        if self.is_stopped:
            return math.inf
        try:
            if not self._is_started:
                self._is_started = True
                self._route_store.refresh_receipts()
                if self._context.adopt_abandoned:
                    self._route_store.adopt_abandoned_batches()
                    self._route_store.prune_rejections()
            if not self._is_closing:
                self._advance_delivery()
                return self._schedule_next_step()
            self._save_and_close()
        except Exception as error:  # The caller's flush must still return, and report the undelivered events.
            log.debug("Delivery failed", exc_info=True)
            self._counters.add_error(f"Delivery failed with {type(error).__name__}. Please report this as a bug.")
            with suppress(Exception):
                self._save_and_close()
        self._client.close()
        self.is_stopped = True
        return math.inf

    def _advance_delivery(self) -> None:
        self._is_coalescing = False
        self._record_results()
        # The id is read first, so every message that the flush covers is already enqueued.
        flush_id = self._flush_tracker.latest_id
        is_flushing = not self._flush_tracker.is_done(flush_id)
        if self._flush_tracker.consume_retry_request() or time.monotonic() > self._resume_time:
            self._resume_route()
        self._ingest_incoming(force=is_flushing)
        is_ingested = not self._incoming and self._counters.ingested_count >= self._flush_tracker.covered_message_count
        if not self._flush_tracker.is_saved(flush_id) and is_ingested:
            self._outbox.retry_unsaved_batches()
            self._flush_tracker.mark_saved(flush_id)
        self._load_next_batch()
        self._submit_ready_entries()
        self._commit_changes(force=False)
        if is_flushing and is_ingested and (self._is_drained() or self._stall_detector.has_timed_out()):
            self._commit_changes(force=True)
            self._flush_tracker.mark_done(flush_id, has_failed_events=bool(self.build_report().waiting))

    def _save_and_close(self) -> None:
        self._store.cancel_cooldown()
        self._record_results()
        while self._incoming or self._journaled_batches or self._batches_to_adopt:
            self._ingest_incoming(force=True)
        self._route_store.close()

    def _resume_route(self) -> None:
        """Clear the route's errors, and make every delayed, suspended or skipped message eligible again."""
        self._flush_tracker.clear_failed_events()
        self._stall_detector.reset_timer()
        self._resume_time = math.inf
        self._counters.setup_error = None
        self._route_store.refresh_receipts()
        self._outbox.requeue_skipped_batches()
        self._rate_limiter.reset_failures()
        self._send_queue.release_delayed_runs(math.inf)
        self._send_queue.release_suspended_runs()

    def _ingest_incoming(self, *, force: bool) -> None:
        """Move one batch of incoming messages to the outbox, if the batch is full or due, or `force` is true."""
        while self._batches_to_adopt:
            self._route_store.adopt_batches(self._batches_to_adopt.popleft())
            self._stall_detector.record_new_events(time.monotonic())
        self._ingest_journaled_batches()
        if not self._incoming:
            return
        now = time.monotonic()
        delay = WRITE_INTERVAL_SECONDS if self._outbox.queued_batches else _SHORT_WRITE_INTERVAL_SECONDS
        self._next_ingest_time = min(self._next_ingest_time, now + delay)
        if not force and now < self._next_ingest_time and self._incoming_bytes < OUTBOX_BATCH_BYTES:
            return
        messages = []
        size_bytes = 0
        while self._incoming and size_bytes < OUTBOX_BATCH_BYTES:
            messages.append(self._incoming.popleft())
            size_bytes += len(messages[-1].body)
        is_batch_full = size_bytes >= OUTBOX_BATCH_BYTES
        # A run can be deferred or skipped only if its START is in the same batch as its final event.
        if len(messages) > 1 and messages[-1].stage == STAGE_START and (is_batch_full or not force):
            size_bytes -= len(messages[-1].body)
            self._incoming.appendleft(messages.pop())
        self._save_messages(messages, None)
        self._ingested_bytes += size_bytes
        self._next_ingest_time = now if self._incoming and is_batch_full else math.inf

    def _ingest_journaled_batches(self) -> None:
        is_checkpoint_requested = self._is_checkpoint_requested  # Read first, so that it covers the batches below.
        has_new_batches = bool(self._journaled_batches)
        while self._journaled_batches:
            self._save_messages(*self._journaled_batches.popleft())
        if is_checkpoint_requested or (has_new_batches and self._outbox.journaled_bytes >= OUTBOX_BATCH_BYTES):
            self._route_store.checkpoint_journal()
        if is_checkpoint_requested:
            self._is_checkpoint_requested = False
        self._needs_commit |= self._outbox.has_releasable_journal_files

    def _save_messages(self, messages: list[Message], journal_file: JournalFile | None) -> None:
        is_stalled = self._stall_detector.is_stalled_for(self._stall_detector.timeout)
        is_backlog_full = is_stalled and self._outbox.size_bytes > _MAX_BACKLOG_BYTES
        self._route_store.save_messages(messages, journal_file, is_backlog_full=is_backlog_full)
        self._stall_detector.record_new_events(time.monotonic())

    def _should_load_batch(self) -> bool:
        """Return whether the send queue needs another batch from the outbox."""
        if not self._outbox.queued_batches:
            return False
        ready_runs = self._send_queue.ready_runs
        # Deferred runs in the send queue must not keep a batch with new edges out of it.
        ready_count = len(ready_runs if self._outbox.queued_batches[0].name.is_deferred else ready_runs.priority_runs)
        # If every queued message fails, messages in later batches might still succeed.
        is_failing = self._rate_limiter.is_server_down and not self._counters.setup_error
        max_queue_bytes = min(_MAX_SEND_QUEUE_BYTES, _MAX_TOTAL_SEND_QUEUE_BYTES / self._context.route_count)
        return (
            is_failing or ready_count < self._rate_limiter.prefetch_count
        ) and self._send_queue.size_bytes < max_queue_bytes

    def _load_next_batch(self) -> None:
        """Move the oldest outbox batch to the send queue, if the queue needs one."""
        if not self._should_load_batch() or time.monotonic() < self._next_load_time:
            return
        if self._route_store.load_next_batch(self._send_queue):
            self._needs_commit = True
        else:
            now = time.monotonic()
            self._next_load_time = now + _READ_RETRY_DELAY_SECONDS
            self._stall_detector.record_attempt(now)

    def _can_submit(self) -> bool:
        """Return whether a ready message could be submitted, apart from the rate limit."""
        return (
            bool(self._send_queue.ready_runs)
            and not self._counters.setup_error
            and self._client.free_slot_count > 0
            and self._latency_limiter.has_capacity(self._send_queue.peek_ready_entry().message)
        )

    def _submit_ready_entries(self) -> None:
        """Pass as many ready messages to the worker pool as the rate limit allows."""
        queue = self._send_queue
        now = time.monotonic()
        queue.release_delayed_runs(now)
        try_acquire_slot = partial(self._latency_limiter.try_acquire_slot, now=now)
        if self._is_idle:
            self._rate_limiter.discard_unused_slots(until=now)
        while self._can_submit() and (capacity := self._rate_limiter.get_capacity(now)) > 0:
            self._route_store.refresh_receipts(only_if_stale=True)
            if self._rate_limiter.is_server_down:
                queue.prioritize_least_attempted()
            max_count = min(capacity, self._client.free_slot_count, self.policy.max_batch_size)
            entries = []
            for entry in queue.pop_ready_entries(max_count, self.policy.max_batch_bytes, try_acquire_slot):
                if self._route_store.is_sent_elsewhere(entry):
                    self._latency_limiter.release_slot(entry.message, None, now)
                    self._route_store.record_sent_elsewhere(entry)
                    queue.complete_entry(entry, await_commit=False)
                    self._needs_commit = True
                else:
                    self._route_store.mark_update(entry)
                    entries.append(entry)
            if entries:
                self._rate_limiter.record_started(len(entries))
                self._client.submit_entries(entries)
                self._stall_detector.record_attempt(now)
        has_work = queue.ready_runs or queue.is_blocked_on_commit or self._should_load_batch()
        self._is_idle = not has_work or bool(self._counters.setup_error)

    def _record_results(self) -> None:
        for entry, result in self._client.pop_results():
            self._record_result(entry, result)

    def _record_result(self, entry: QueueEntry, result: SendResult) -> None:
        now = time.monotonic()
        self._rate_limiter.record_result(entry.message.event_hash, result, now)
        self._latency_limiter.release_slot(entry.message, result, now)
        if result.status == "accepted":
            self._route_store.record_accepted(entry)
        elif result.status == "rejected":
            self._route_store.record_rejected(entry, result.reason)
        else:
            self._schedule_retry(entry, result, now)
            return
        # The START's receipt must be saved before the final event is sent. Otherwise a restart after a crash would
        # send the START again, after the final event.
        is_accepted_start = result.status == "accepted" and entry.message.stage == STAGE_START
        self._send_queue.complete_entry(entry, await_commit=is_accepted_start)
        self._stall_detector.record_progress(now)
        self._needs_commit = True

    def _schedule_retry(self, entry: QueueEntry, result: SendResult, now: float) -> None:
        """Delay `entry` by its next back-off, or suspend it after a setup error or its last allowed retry."""
        self._stall_detector.record_attempt(now)
        self._counters.last_send_error = result.reason
        if result.status == "stop":
            self._counters.setup_error = result.reason
        max_retries = self.policy.max_retries
        if result.status == "stop" or (max_retries is not None and entry.attempt_count > max_retries):
            self._send_queue.suspend_run(entry)
            self._resume_time = min(self._resume_time, now + _SUSPENSION_SECONDS)
        else:
            entry.retry_delays = entry.retry_delays or generate_backoff_delays(self.policy)
            self._send_queue.delay_run(entry, now + next(entry.retry_delays))

    def _get_next_commit_time(self) -> float:
        if not self._needs_commit:
            return math.inf
        queue = self._send_queue
        is_blocked = queue.is_blocked_on_commit and not queue.ready_runs and not self._should_load_batch()
        return self._last_commit_time + (_SHORT_WRITE_INTERVAL_SECONDS if is_blocked else WRITE_INTERVAL_SECONDS)

    def _commit_changes(self, *, force: bool) -> None:
        """Save receipts and delete finished batches, if a commit is due or `force` is true."""
        if force or time.monotonic() >= self._get_next_commit_time():
            self._route_store.commit_changes(force=force)
            self._send_queue.release_committed_runs()
            if not self._is_closing:
                self._route_store.compact_receipts()
            self._needs_commit = False
            self._last_commit_time = time.monotonic()

    def _is_drained(self) -> bool:
        """Return whether no message is in flight or can still be attempted. Suspended messages do not count."""
        queue = self._send_queue
        return not (
            queue.ready_runs
            or queue.delayed_runs
            or queue.is_blocked_on_commit
            or self._rate_limiter.in_flight_count
            or self._batches_to_adopt
            or self._should_load_batch()
        )

    def _schedule_next_step(self) -> float:
        """Return the time of the next write, read, retry, rate limit reset or flush deadline."""
        now = time.monotonic()
        wake_times = [self._next_ingest_time, self._get_next_commit_time(), self._resume_time]
        if self._incoming and self._next_ingest_time == math.inf:
            wake_times.append(now)
        if self._client.is_async and self._rate_limiter.in_flight_count > _COALESCE_MIN_IN_FLIGHT_COUNT:
            self._is_coalescing = True
            wake_times.append(now + _COALESCE_DELAY_SECONDS)
        if self._should_load_batch():
            wake_times.append(self._next_load_time)
        if self._send_queue.delayed_runs:
            wake_times.append(self._send_queue.delayed_runs[0][0])
        if self._can_submit():
            next_send_time = self._rate_limiter.get_next_send_time(now)
            if next_send_time > now or self._rate_limiter.get_capacity(now) > 0:
                wake_times.append(next_send_time)
        is_ingested = self._counters.ingested_count >= self._flush_tracker.covered_message_count
        if is_ingested and not self._flush_tracker.is_done(self._flush_tracker.latest_id):
            wake_times.append(self._stall_detector.flush_deadline)
        return min(wake_times)
