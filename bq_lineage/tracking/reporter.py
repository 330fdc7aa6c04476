"""Report runs and jobs from a background thread, so that lineage neither delays nor fails the tracked code."""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from bq_lineage.delivery.emitter import LineageEmitter
from bq_lineage.environment import is_cloud_run, read_parent_from_environment
from bq_lineage.errors import LineageError, MissingLocationError
from bq_lineage.model import Parent, Run
from bq_lineage.pipeline import analyze_runs
from bq_lineage.runtime.options import IntegrationSettings
from bq_lineage.runtime.summary import log_dry_run
from bq_lineage.sources.bigquery.client import BigQueryClient
from bq_lineage.sources.bigquery.related_jobs import RecentJobs
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher
from bq_lineage.tracking.interceptor import JobSubmission
from bq_lineage.tracking.recovery import RecoveryLog, log_error
from bq_lineage.tracking.submissions import build_run_from_response, fetch_run, needs_fetch

_REPORT_INTERVAL_SECONDS = 2.0
"""How often finished jobs are reported, which bounds the lineage that SIGKILL can lose."""
_POLL_INTERVAL_SECONDS = 30.0
"""How often BigQuery is polled for jobs that the program itself does not wait for."""
_BIGQUERY_RETRY_TIMEOUT_SECONDS = 10.0
_SAVE_RESERVE_SECONDS = 2.0
"""The part of a flush timeout that is reserved for writing undelivered events to the outbox."""
_DEADLINE_CHECK_INTERVAL_SECONDS = 0.05

_Result = TypeVar("_Result")


class _RunUpdate(NamedTuple):
    run: Run
    is_start: bool


class _ReporterFlushRequest(NamedTuple):
    fetch_deadline: float
    send_deadline: float
    close: bool
    wait_for_running_jobs: bool
    done: threading.Event


class Reporter:
    """Builds and emits events in its own thread.

    The public methods only enqueue work and take no lock, so a signal handler may call them.
    """

    def __init__(self, settings: IntegrationSettings) -> None:
        self.settings = settings
        self._default_location = settings.location
        self._recovery_log = RecoveryLog(settings)
        self._emitter: LineageEmitter | None = None
        self._new_submissions: deque[tuple[JobSubmission, Parent | None]] = deque()
        self._work_queue: SimpleQueue[_RunUpdate | _ReporterFlushRequest] = SimpleQueue()
        self._pending_submissions: dict[JobSubmission, Parent | None] = {}
        """The parent run of each job that has not been reported yet."""
        self._matcher = TemporaryTableMatcher(settings.staging_tables)
        self._recent_jobs = RecentJobs(self._matcher)
        self._aborted_runs: dict[str, Run] = {}
        self._updates_without_location: list[_RunUpdate] = []
        self._flush_requests: list[_ReporterFlushRequest] = []
        self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        self._is_closed = False
        try:
            self._builder = settings.create_builder(read_parent_from_environment())
            emitter = settings.create_emitter()
            if emitter.uses_default_destination and is_cloud_run() and not settings.dry_run:
                raise LineageError("A destination is required on Cloud Run. Pass to= or set BQ_LINEAGE_TO.")
            self._emitter = emitter
        except Exception as error:
            log_error("Lineage cannot be delivered", error)
        threading.Thread(target=self._run_worker, name="bq-lineage", daemon=True).start()

    def enqueue_start(self, run: Run) -> None:
        """Enqueue the START event of the task `run`."""
        self._work_queue.put(_RunUpdate(run, is_start=True))

    def enqueue_end(self, run: Run) -> None:
        """Enqueue the remaining events of the finished task `run`."""
        self._work_queue.put(_RunUpdate(run, is_start=False))

    def enqueue_submission(self, submission: JobSubmission, parent: Parent | None) -> None:
        """Report `submission` under `parent` when it ends. Notifying the worker would slow the caller."""
        self._new_submissions.append((submission, parent))

    def request_flush(self, timeout: float, *, close: bool, wait_for_running_jobs: bool = False) -> Callable[[], None]:
        """Start a flush and return a function that blocks until it ends or `timeout` seconds pass.

        Up to half of `timeout` is spent fetching jobs from BigQuery. With `wait_for_running_jobs`, unfinished
        jobs are polled during that time. With `close`, the emitter is closed afterwards.
        """
        start_time = time.monotonic()
        deadline = start_time + timeout
        request = _ReporterFlushRequest(
            fetch_deadline=start_time + timeout / 2,
            send_deadline=deadline - min(_SAVE_RESERVE_SECONDS, timeout / 3),
            close=close,
            wait_for_running_jobs=wait_for_running_jobs,
            done=threading.Event(),
        )
        self._flush_requests.append(request)
        self._work_queue.put(request)

        def wait_for_flush() -> None:
            while not (self._is_closed or request.done.wait(_DEADLINE_CHECK_INTERVAL_SECONDS)):
                if time.monotonic() > deadline:
                    pending = [*self._pending_submissions.copy(), *dict(self._new_submissions.copy())]
                    self._recovery_log.log_timeout(pending)
                    return

        return wait_for_flush

    def _run_worker(self) -> None:
        while not self._is_closed:
            try:
                item = self._work_queue.get(timeout=_REPORT_INTERVAL_SECONDS)
            except Empty:
                item = None
            try:
                self._process_item(item)
            except Exception as error:
                self._recovery_log.record_error(error)
            if isinstance(item, _ReporterFlushRequest):
                self._flush_requests.remove(item)
                self._is_closed = item.close
                item.done.set()

    def _process_item(self, item: _RunUpdate | _ReporterFlushRequest | None) -> None:
        """Process an `item` from the work queue. None means that the report interval has passed without one."""
        if isinstance(item, _ReporterFlushRequest):
            self._flush_events(item)
            return
        if item is not None and item.is_start:
            self._emit_run(item.run, is_start=True)
            return
        should_poll = time.monotonic() > self._next_poll_time
        if should_poll:
            self._next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        self._report_due_jobs(lambda job: bool(job.end_time or (should_poll and job.is_acknowledged)))
        if item is not None and (run := self._merge_with_aborted_run(item.run)):
            self._emit_run(run, is_start=False)

    def _merge_with_aborted_run(self, run: Run) -> Run | None:
        """Return the run to emit for the finished task `run`, or None if it adds nothing.

        A task that SIGTERM aborted can end a second time. It keeps the ABORT status, and is emitted again only if
        its flows have changed.
        """
        task_id = run.task.id if run.task else ""
        aborted_run = self._aborted_runs.get(task_id)
        if aborted_run and aborted_run.flows == run.flows:
            return None
        if aborted_run or run.status == "ABORT":
            run = self._aborted_runs[task_id] = replace(run, status="ABORT", error=None)
        return run

    def _flush_events(self, request: _ReporterFlushRequest) -> None:
        self._report_due_jobs(lambda job: bool(request.close or job.job_id or job.end_time))
        poll_delay = 0.1
        while request.wait_for_running_jobs and any(job.is_acknowledged for job in self._pending_submissions):
            _call_with_deadline(partial(time.sleep, poll_delay), self._has_time_to_fetch)
            if not self._has_time_to_fetch():
                break
            self._report_due_jobs(lambda job: job.is_acknowledged)
            poll_delay = min(poll_delay * 2, _REPORT_INTERVAL_SECONDS)
        report = None
        if emitter := self._emitter:
            send_timeout = max(0, request.send_deadline - time.monotonic())
            _call_with_deadline(partial(emitter.flush, send_timeout), self._has_time_to_send)
            report = emitter.close(0) if request.close else emitter.flush(0)
            if self.settings.dry_run:
                log_dry_run(report)
        self._recovery_log.log_result(
            report, list(self._pending_submissions), is_location_missing=bool(self._updates_without_location)
        )

    # SIGTERM can add a flush request with earlier deadlines, so these two conditions are evaluated repeatedly.

    def _has_time_to_fetch(self) -> bool:
        return all(time.monotonic() < request.fetch_deadline for request in self._flush_requests.copy())

    def _has_time_to_send(self) -> bool:
        return all(time.monotonic() < request.send_deadline for request in self._flush_requests.copy())

    def _report_due_jobs(self, is_due: Callable[[JobSubmission], bool]) -> None:
        """Report the finished jobs among the pending submissions for which `is_due` returns true."""
        while self._new_submissions:
            submission, parent = self._new_submissions.popleft()
            self._pending_submissions[submission] = parent
        due_by_client: dict[Any, list[JobSubmission]] = {}
        for submission in list(self._pending_submissions):
            self._set_default_location(submission.location)
            if submission.is_rejected:
                del self._pending_submissions[submission]
            elif is_due(submission):
                due_by_client.setdefault(submission.client, []).append(submission)
        for client, submissions in due_by_client.items():
            bigquery = BigQueryClient(None, None, client=client, retry_timeout=_BIGQUERY_RETRY_TIMEOUT_SECONDS)
            self._report_jobs(bigquery, submissions)

    def _report_jobs(self, bigquery: BigQueryClient, submissions: list[JobSubmission]) -> None:
        self._recovery_log.record_submissions(self._pending_submissions)
        fetched_runs: dict[JobSubmission, Run | None] = {}

        def fetch_submission(submission: JobSubmission) -> None:
            if self._has_time_to_fetch():
                fetched_runs[submission] = fetch_run(bigquery, submission, self._recovery_log.job_locations)

        fetch_all = partial(bigquery.map_concurrently, fetch_submission, list(filter(needs_fetch, submissions)))
        _call_with_deadline(fetch_all, self._has_time_to_fetch)
        runs = []
        for submission in submissions:
            if run := fetched_runs.get(submission) or build_run_from_response(submission):
                runs.append(replace(run, parent=self._pending_submissions.pop(submission)))
                self._recovery_log.record_run(run)
        jobs = self._recent_jobs.attach_related_jobs([run.jobs[0] for run in runs])
        runs = [run.replace(jobs=(job,)) for run, job in zip(runs, jobs, strict=True)]

        def analyze_job_runs(schema_client: BigQueryClient | None) -> list[Run]:
            return list(
                analyze_runs(
                    runs, bigquery=schema_client, include_reads=self.settings.include_reads, matcher=self._matcher
                )
            )

        analyzed_runs = (
            _call_with_deadline(partial(analyze_job_runs, bigquery), self._has_time_to_fetch) if runs else []
        )
        if analyzed_runs is None:
            # Without schemas, table lineage is still correct and only some column edges are missing.
            analyzed_runs = analyze_job_runs(None)
        for run in analyzed_runs:
            self._set_default_location(run.location)
            self._emit_run(run, is_start=False)

    def _set_default_location(self, location: str | None) -> None:
        """Use `location` as the default if there is none yet, and emit the runs that were deferred for lack of one."""
        if location and not self._default_location:
            self._default_location = location
            deferred_updates, self._updates_without_location = self._updates_without_location, []
            for update in deferred_updates:
                self._emit_run(update.run, is_start=update.is_start)

    def _emit_run(self, run: Run, *, is_start: bool) -> None:
        if self._emitter is None:
            return
        located_run = replace(run, location=run.location or self._default_location)
        try:
            if is_start:
                self._emitter.emit(self._builder.build_start_event(located_run))
            else:  # a task's START event has already been emitted
                self._emitter.emit(self._builder.build(located_run)[1 if run.kind == "task" else 0 :])
        except Exception as error:
            # Google requires a location, which is often unknown until the client's first job returns one.
            if isinstance(error, MissingLocationError) and not located_run.location:
                self._updates_without_location.append(_RunUpdate(run, is_start))
            else:
                self._recovery_log.record_error(error)


def _call_with_deadline(function: Callable[[], _Result], has_time: Callable[[], bool]) -> _Result | None:
    """Call `function`, which may block on the network, in a daemon thread and wait while `has_time()` is true.

    Return None if `function` raises or the deadline passes. In the second case the thread is abandoned.
    """
    results: list[_Result] = []

    def store_result() -> None:
        with suppress(Exception):  # Every caller has a fallback for a missing result.
            results.append(function())

    if has_time():
        thread = threading.Thread(target=store_result, name="bq-lineage-call", daemon=True)
        thread.start()
        while thread.is_alive() and has_time():
            thread.join(_DEADLINE_CHECK_INTERVAL_SECONDS)
    return results[0] if results else None
