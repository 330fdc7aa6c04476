"""Distribute events to one RouteSender for each route, and flush, close and report on all of them together."""

import math
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from bq_lineage.delivery.column_request import add_column_request
from bq_lineage.delivery.message import Message, build_message
from bq_lineage.delivery.protocol import Destination, Route
from bq_lineage.delivery.report import Report
from bq_lineage.delivery.scheduling.journal_writer import JournalWriter
from bq_lineage.delivery.scheduling.outbox_scan import OutboxScan
from bq_lineage.delivery.scheduling.rate_limiter import DestinationHealth
from bq_lineage.delivery.scheduling.route_sender import RouteSender, SenderContext
from bq_lineage.delivery.scheduling.route_store import ABANDONED_BATCH_AGE_SECONDS
from bq_lineage.delivery.scheduling.scheduler_thread import SchedulerThread
from bq_lineage.delivery.scheduling.worker_pool import WorkerPool
from bq_lineage.delivery.state.journal import recover_journal
from bq_lineage.delivery.state.migration import migrate_route
from bq_lineage.delivery.state.store import (
    EPHEMERAL_DISK_MESSAGE,
    StateError,
    StateStore,
    UnsupportedStateFormatError,
)
from bq_lineage.environment import get_task_shard
from bq_lineage.errors import LineageError
from bq_lineage.model import Event

_Item = TypeVar("_Item")

_MIN_SAVE_TIMEOUT_SECONDS = 2.0
"""The time allowed for saving even if the caller's timeout is shorter. A healthy disk needs milliseconds."""
_INITIAL_POLL_INTERVAL_SECONDS = 0.0005
_MAX_POLL_INTERVAL_SECONDS = 0.01
_MAX_REPORTED_ERROR_COUNT = 20
_LOCAL_SCHEDULER_COUNT = 4
_BUCKET_SCHEDULER_COUNT = 16
"""Scheduler threads block on state calls, which take far longer in a bucket."""
_MAX_DIRECT_ROUTE_COUNT = 4
"""The number of routes that write new events directly to their outbox. Later routes share the journal."""


class Dispatcher:
    """The route senders of one emitter in one process. A forked process must create its own."""

    def __init__(
        self,
        state_directory: str | None,
        destinations: Sequence[Destination],
        *,
        rate_per_minute: float | None,
        timeout: float,
        task_count: int | None,
        repeat_interval: float | None,
        dry_run: bool,
    ) -> None:
        self._store = StateStore(state_directory)
        self._destinations = destinations
        self._dry_run = dry_run
        task_index, cloud_run_task_count = get_task_shard()
        self._context = SenderContext(
            store=self._store,
            rate_per_minute=rate_per_minute,
            timeout=timeout,
            task_count=cloud_run_task_count if task_count is None else max(1, task_count),
            repeat_interval=repeat_interval,
            adopt_abandoned=task_index == 0,
        )
        self._senders: dict[Route, RouteSender] = {}
        self._direct_senders: set[RouteSender] = set()
        self._schedulers: list[SchedulerThread] = []
        self._worker_pools: dict[Destination, WorkerPool] = {}
        self._health_by_destination: dict[Destination, DestinationHealth] = defaultdict(DestinationHealth)
        self._journal_writer: JournalWriter | None = None
        self._lock = threading.RLock()
        self._is_closed = False
        self._last_scan: OutboxScan | None = None
        self._errors: list[str] = []
        try:
            self._store.check_format()
            for destination in () if dry_run else destinations:
                for legacy_route in destination.legacy_routes:
                    migrate_route(self._store, legacy_route)
            if self._context.adopt_abandoned and not dry_run:
                self._errors += recover_journal(self._store, ABANDONED_BATCH_AGE_SECONDS)
        except UnsupportedStateFormatError as error:
            raise LineageError(str(error)) from None
        except StateError as error:  # Events can still be sent without the state directory.
            self._errors.append(str(error))

    def _get_sender(self, destination: Destination, route: Route) -> RouteSender:
        if self._is_closed:
            raise LineageError("This LineageEmitter is closed. Create a new one.")
        if route not in self._senders:
            if len(self._schedulers) < (_BUCKET_SCHEDULER_COUNT if self._store.is_bucket else _LOCAL_SCHEDULER_COUNT):
                self._schedulers.append(SchedulerThread("bq-lineage-scheduler"))
            if destination not in self._worker_pools:
                self._worker_pools[destination] = WorkerPool(destination.get_policy(route))
            scheduler = self._schedulers[len(self._senders) % len(self._schedulers)]
            sender = RouteSender(
                destination,
                route,
                self._context,
                scheduler,
                self._worker_pools[destination],
                self._health_by_destination[destination],
            )
            if len(self._senders) < _MAX_DIRECT_ROUTE_COUNT:
                self._direct_senders.add(sender)
            self._context.route_count += 1
            self._senders[route] = sender
        return self._senders[route]

    def _enqueue_message(self, sender: RouteSender, message: Message, event: Event) -> None:
        if sender.policy.sends_column_links:
            message = add_column_request(message, event)
        if sender in self._direct_senders:
            sender.enqueue_message(message)
        else:
            self._journal_writer = self._journal_writer or JournalWriter(self._store)
            self._journal_writer.enqueue_message(sender, message)

    def enqueue_events(self, events: Iterable[tuple[Event, bytes, list[tuple[Destination, Route]]]]) -> None:
        """Enqueue each `(event, JSON body, routes)` in `events`, then block while a route needs backpressure.

        All events are enqueued before blocking, so that an interrupt loses none of them.
        """
        messages = [(event, build_message(event, body), routes) for event, body, routes in events]
        senders = set()
        with self._lock:
            for event, message, routes in messages:
                for destination, route in routes:
                    sender = self._get_sender(destination, route)
                    self._enqueue_message(sender, message, event)
                    senders.add(sender)
        queues: list[RouteSender | JournalWriter] = [*senders, *filter(None, [self._journal_writer])]
        _wait_for_all(queues, lambda queue: not queue.needs_backpressure, math.inf)

    def resend_outbox(
        self, rebuild_destination: Callable[[Route], Destination] | None, *, include_rejected: bool
    ) -> None:
        """Enqueue the events that earlier processes left. `OutboxScan` describes the arguments."""
        self._last_scan = scan = OutboxScan(
            self._store,
            self._destinations,
            rebuild_destination,
            include_rejected=include_rejected,
            dry_run=self._dry_run,
        )
        try:
            for destination, route, batch_names in scan.iter_sendable_routes():
                with self._lock:
                    self._get_sender(destination, route).adopt_batches(batch_names)
        except StateError as error:
            raise LineageError(str(error)) from None

    def flush(self, timeout: float | None) -> None:
        """Send for up to `timeout` seconds, and save the events that remain."""
        flush_ids, save_deadline = self._drain_senders(timeout, retry_failed=True)
        _wait_for_all(flush_ids, lambda sender: sender.is_flush_saved(flush_ids[sender]), save_deadline)

    def close(self, timeout: float | None) -> None:
        """Send for up to `timeout` seconds, save the events that remain, and stop the threads."""
        with self._lock:
            self._is_closed = True
        flush_ids, save_deadline = self._drain_senders(timeout, retry_failed=False)
        if self._journal_writer:
            self._journal_writer.request_stop()
            _wait_for_all([self._journal_writer], lambda writer: writer.is_stopped, save_deadline)
        for sender in flush_ids:
            sender.request_stop()
        for scheduler in self._schedulers:
            scheduler.request_stop()
        for worker_pool in self._worker_pools.values():
            worker_pool.close()
        _wait_for_all(flush_ids, lambda sender: sender.is_stopped, save_deadline)

    def _drain_senders(self, timeout: float | None, *, retry_failed: bool) -> tuple[dict[RouteSender, int], float]:
        """Flush every sender and wait for them. Return each sender's flush id, and the deadline for saving.

        A quarter of `timeout`, up to one second, is reserved for saving.
        """
        start_time = time.monotonic()
        if timeout is None:
            timeout = math.inf
        with self._lock:
            flush_ids = {sender: sender.request_flush(retry_failed=retry_failed) for sender in self._senders.values()}
        if self._journal_writer:
            self._journal_writer.request_write()
        send_deadline = start_time + timeout - min(1, timeout / 4)
        _wait_for_all(flush_ids, lambda sender: sender.is_flush_done(flush_ids[sender]), send_deadline)
        return flush_ids, start_time + max(timeout, _MIN_SAVE_TIMEOUT_SECONDS)

    def build_report(self) -> Report:
        """Return the combined report of all routes."""
        report_by_sender = {sender: sender.build_report() for sender in list(self._senders.values())}
        reports = report_by_sender.values()
        scan = self._last_scan
        pending_count = sum(report.waiting for report in reports) + (scan.unsendable_count if scan else 0)
        is_saved = all(report.saved for report in reports)
        route_errors = (error for report in reports for error in report.remedies)
        errors = list(dict.fromkeys([*self._errors, *(scan.errors if scan else ()), *route_errors]))
        if len(errors) > _MAX_REPORTED_ERROR_COUNT:
            errors[_MAX_REPORTED_ERROR_COUNT:] = [
                f"{len(errors) - _MAX_REPORTED_ERROR_COUNT} more errors are not shown."
            ]
        if pending_count and not self._store.is_durable:
            is_saved = False
            errors.append(EPHEMERAL_DISK_MESSAGE)
        flush_command = self._format_flush_command(
            [sender for sender, report in report_by_sender.items() if report.waiting],
            include_rejected=bool(scan and scan.include_rejected and scan.unsendable_count),
        )
        rejecting_senders = [sender for sender in report_by_sender if sender.has_saved_rejections]
        return Report(
            sent=sum(report.sent for report in reports),
            already_sent=sum(report.already_sent for report in reports),
            updated=sum(report.updated for report in reports),
            repeated=sum(report.repeated for report in reports),
            waiting=pending_count,
            rejected=sum(report.rejected for report in reports),
            saved=is_saved,
            remedies=tuple(errors),
            recover=flush_command if pending_count and is_saved else None,
            recover_rejected=self._format_flush_command(rejecting_senders, include_rejected=True)
            if rejecting_senders
            else None,
        )

    def _format_flush_command(self, senders: list[RouteSender], *, include_rejected: bool) -> str:
        """Return the `bq-lineage flush` command line for the destinations of `senders`."""
        option_groups = dict.fromkeys(sender.destination.flush_options for sender in senders)
        program, subcommand, *state_options = self._store.flush_command
        options = [*state_options, *(argument for group in option_groups for argument in group)]
        return shlex.join([program, subcommand, *(["--rejected"] if include_rejected else []), *options])


def _wait_for_all(items: Iterable[_Item], condition: Callable[[_Item], bool], deadline: float) -> None:
    """Poll until `condition` has been true for each of `items`, or `time.monotonic()` reaches `deadline`.

    A condition variable would be faster, but an interrupt inside its `wait` can leave its lock held.
    """
    interval = _INITIAL_POLL_INTERVAL_SECONDS
    for item in items:
        while not condition(item):
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                return
            time.sleep(min(interval, remaining_seconds))
            interval = min(interval * 2, _MAX_POLL_INTERVAL_SECONDS)
