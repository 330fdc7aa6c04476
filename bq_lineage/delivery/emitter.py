"""`LineageEmitter`, through which every command and integration delivers its events."""

import atexit
import logging
import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from bq_lineage.delivery.config.file_targets import format_target
from bq_lineage.delivery.config.targets import rebuild_destination, resolve_destinations
from bq_lineage.delivery.message import encode_json, iter_event_chunks
from bq_lineage.delivery.protocol import DestinationSettings
from bq_lineage.delivery.report import Report
from bq_lineage.errors import InvalidArgumentError, LineageError
from bq_lineage.storage import StrPath

if TYPE_CHECKING:
    from bq_lineage.delivery.scheduling.dispatcher import Dispatcher

log = logging.getLogger("bq_lineage")

DEFAULT_TIMEOUT_SECONDS = 90.0
"""Longer than a minute, because an exhausted per-minute quota can fail every call for that long."""

_INTERRUPT_TIMEOUT_SECONDS = 2
"""The time allowed for `close` when a `with` block ends with KeyboardInterrupt or SystemExit."""


class LineageEmitter:
    """Deliver OpenLineage events to files and servers, at least once and with the same ids on every attempt.

    Use it as a context manager, or call `close`. Threads may share an emitter, and both processes may use it after a
    fork. It does not read the `BQ_LINEAGE_*` environment variables.

    Args:
        to: One destination or a sequence of them: `-` for standard output, a local file path, `gcp`,
            `gcp://PROJECT/LOCATION` or an `http(s)://` URL. The default is the transport in the OpenLineage config, or
            standard output if there is none.
        project: The Google Cloud project for events that name none. The default is the project of `credentials`.
        location: The Google Cloud location, such as `us`, for events that name none.
        endpoints: The Data Lineage API endpoints, in order of preference. `{location}` is replaced with the event's
            location. The default is the regional endpoint and then the global one.
        credentials: The credentials for the Data Lineage API: a google-auth object, or a key as a dict. The default is
            application default credentials.
        state: The local directory or `gs://BUCKET/PREFIX` for the outbox and receipts. The default is `bq-lineage` in
            `$XDG_STATE_HOME` or `~/.local/state`.
        rate: The maximum number of events per minute for each project and location, or for each backend, evenly
            spaced. 0 disables the limit. The default is Google's quota for `gcp`, and no limit for other servers.
        timeout: The seconds without progress after which `flush` and `close` stop sending and leave the remaining
            events in the outbox. The default is 90.
        final_only: Whether to drop START events.
        dry_run: Whether to only count and route events, without writing or sending them or loading credentials.
        tasks: The number of processes that share the quota or `rate`, which is divided by this number. The default is
            `CLOUD_RUN_TASK_COUNT`, or 1.
        config: An OpenLineage config as a dict, with the keys of `openlineage.yml`.
        batch_size: The maximum number of events in one request to an HTTP backend, from 1 to 10,000.
        column_links: Whether to also write column-level links to the Data Lineage API.
        repeat_interval: The seconds, in event time, within which a server receives only one successful run with the
            same job and edges. The default is to send every run.

    Raises:
        LineageError: An argument, the OpenLineage config or the state directory cannot be used, or credentials are
            required and none are found.
    """

    def __init__(
        self,
        to: StrPath | Sequence[StrPath] | None = None,
        *,
        project: str | None = None,
        location: str | None = None,
        endpoints: Sequence[str] = (),
        credentials: Any = None,
        state: StrPath | None = None,
        rate: float | None = None,
        timeout: float | None = None,
        final_only: bool = False,
        dry_run: bool = False,
        tasks: int | None = None,
        config: Mapping[str, Any] | None = None,
        batch_size: int | None = None,
        column_links: bool = False,
        repeat_interval: float | None = None,
    ) -> None:
        for parameter, value in (("rate", rate), ("timeout", timeout), ("repeat_interval", repeat_interval)):
            if value is not None and not 0 <= value < math.inf:
                raise InvalidArgumentError(parameter, value, "must be a finite number, 0 or greater")
        self._targets = [format_target(target) for target in ([to] if isinstance(to, str | os.PathLike) else to or ())]
        endpoints = (endpoints,) if isinstance(endpoints, str) else tuple(endpoints)
        self._settings = DestinationSettings(
            project, location, endpoints, credentials, dry_run, config, batch_size, column_links, tasks
        )
        self._state_directory = os.fspath(state) if state else None
        self._rate_per_minute = rate
        self._task_count = tasks
        self._final_only = final_only
        self._repeat_interval = repeat_interval
        self._timeout = DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout
        self._destinations = resolve_destinations(self._targets, self._settings)
        self.has_remote_destination = bool(self._destinations.servers)
        """Whether any destination is a server."""
        self.uses_default_destination = self._destinations.is_default
        """Whether no destination was passed or configured, so that events go to standard output."""
        self._is_closed = False
        self._reset_process_state()
        if self.has_remote_destination:
            self._get_dispatcher()

    def _reset_process_state(self) -> None:
        """Start with empty queues and counts. After a fork, the parent process sends the events that it had queued."""
        self._lock = threading.RLock()
        self._dispatcher: Dispatcher | None = None
        self._built_count = 0
        self._written_count = 0
        self._failed_write_count = 0
        self._error_by_writer_index: dict[int, str] = {}
        self._pid = os.getpid()

    def _reset_if_forked(self) -> None:
        if self._pid != os.getpid():
            self._reset_process_state()

    def _get_dispatcher(self) -> "Dispatcher":
        with self._lock:
            if self._dispatcher is None:
                from bq_lineage.delivery.scheduling.dispatcher import Dispatcher

                self._dispatcher = Dispatcher(
                    self._state_directory,
                    self._destinations.servers,
                    rate_per_minute=self._rate_per_minute,
                    timeout=self._timeout,
                    task_count=self._task_count,
                    repeat_interval=self._repeat_interval,
                    dry_run=self._settings.dry_run,
                )
                atexit.register(self._save_at_exit)
            return self._dispatcher

    def emit(self, events: Any) -> None:
        """Write `events` to each file, and queue them for each server.

        `events` is one event or an iterable of events, as dicts or openlineage-python's event classes. The call blocks
        only while a server has a large backlog.
        """
        self._reset_if_forked()
        if self._is_closed:
            raise LineageError("This LineageEmitter is closed. Create a new one.")
        process_event = self._destinations.process_event
        servers = self._destinations.servers
        for chunk in iter_event_chunks(events):
            if self._final_only:
                chunk = [event for event in chunk if event.get("eventType") != "START"]
            if process_event:
                chunk = [event for event in map(process_event, chunk) if event is not None]
            bodies = [encode_json(event) for event in chunk]
            routes = [[(server, server.get_route(event)) for server in servers] for event in chunk] if servers else []
            with self._lock:
                self._built_count += len(chunk)
                if self._settings.dry_run or not chunk:
                    continue
                self._write_events(bodies)
            if servers:
                self._get_dispatcher().enqueue_events(zip(chunk, bodies, routes, strict=True))

    def _write_events(self, bodies: list[bytes]) -> None:
        """Write `bodies` to every writer. Raise only if all writers fail and there is no server."""
        writers = self._destinations.writers
        lines = b"\n".join([*bodies, b""]) if writers else b""
        failed_writer_count = 0
        for index, writer in enumerate(writers):
            try:
                writer.write(lines)
                self._written_count += len(bodies)
            except LineageError as error:
                failed_writer_count += 1
                self._failed_write_count += len(bodies)
                self._error_by_writer_index[index] = str(error)
                if failed_writer_count == len(writers) and not self.has_remote_destination:
                    raise

    def resend(self, *, rejected: bool = False) -> None:
        """Queue the outbox events for the destinations in `to`, or for all destinations if `to` was not passed.

        With `rejected`, the events that those destinations rejected are queued too.
        """
        self._reset_if_forked()
        rebuild = None if self._targets else partial(rebuild_destination, settings=self._settings)
        self._get_dispatcher().resend_outbox(rebuild, include_rejected=rejected)

    def flush(self, within: float | None = None) -> Report:
        """Block until all events are delivered, delivery stalls or `within` seconds pass, and return the report.

        Undelivered events are saved in the outbox. Saving may take up to 2 seconds even if `within` is shorter.
        """
        self._reset_if_forked()
        if self._dispatcher and not self._is_closed:
            self._dispatcher.flush(within)
        return self.report

    def close(self, within: float | None = None) -> Report:
        """Flush for up to `within` seconds, stop the threads, close the files and return the report.

        It is safe to call more than once, and after an interrupt inside `emit` or `flush`.
        """
        self._reset_if_forked()
        self._is_closed = True
        if self._dispatcher:
            self._dispatcher.close(within)
            atexit.unregister(self._save_at_exit)
        for writer in self._destinations.writers:
            writer.close()
        return self.report

    @property
    def report(self) -> Report:
        """The current counts and errors of this process."""
        self._reset_if_forked()
        report = self._dispatcher.build_report() if self._dispatcher else Report()
        return replace(
            report,
            built=self._built_count,
            sent=report.sent + self._written_count,
            waiting=report.waiting + self._failed_write_count,
            saved=report.saved and not self._failed_write_count,
            remedies=(*self._error_by_writer_index.values(), *report.remedies),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        caller_has_report = self._is_closed
        try:
            self.close(_INTERRUPT_TIMEOUT_SECONDS if isinstance(error, KeyboardInterrupt | SystemExit) else None)
        except (KeyboardInterrupt, SystemExit):
            self.close(0)
            raise
        finally:
            if not caller_has_report and not isinstance(error, LineageError):
                _log_delivery_failures(self.report)

    def _save_at_exit(self) -> None:
        """Save the events of an emitter that was never closed. No thread can start at exit, so it does not send."""
        if self._pid == os.getpid():
            _log_delivery_failures(self.close(0))


def _log_delivery_failures(report: Report) -> None:
    """Log the errors and undelivered events in `report`, which the caller has not received from `close`."""
    for error_message in report.remedies:
        log.warning("%s", error_message)
    if report.recover_rejected:
        log.warning("Send the rejected lineage events again with: %s", report.recover_rejected)
    if report.waiting and report.saved:
        log.warning("%d lineage events are pending in the outbox. Send them with: %s", report.waiting, report.recover)
    elif report.waiting:
        log.warning("%d lineage events were not delivered and are not saved. Emit them again.", report.waiting)
