"""The open tracked runs of this process: their nesting, the parent run of each job, and SIGTERM handling."""

import asyncio
import itertools
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from datetime import UTC, datetime
from importlib import import_module
from typing import Any, cast

from bq_lineage.environment import get_cloud_run_attempt_id, is_cloud_run, read_parent_from_environment
from bq_lineage.model import Run, RunStatus, Task
from bq_lineage.runtime.log_format import JsonFormatter
from bq_lineage.runtime.options import IntegrationOptions, resolve_settings
from bq_lineage.tracking.interceptor import ClientInterceptor, JobSubmission
from bq_lineage.tracking.recovery import suppress_and_log
from bq_lineage.tracking.reporter import Reporter
from bq_lineage.tracking.sigterm import ChainedSigtermHandler
from bq_lineage.tracking.tracked_run import TrackedRun

log = logging.getLogger("bq_lineage")

_SIGTERM_GRACE_SECONDS = 9.0
"""The usable time after SIGTERM. Cloud Run sends SIGKILL after 10 seconds."""
_ABORT_FLUSH_TIMEOUT_SECONDS = 6.0
"""The flush timeout of an aborted run. On SIGTERM, the rest of the grace period is left to the program's handler."""
_INTERRUPTED_FLUSH_TIMEOUT_SECONDS = 2.0
_MIN_FLUSH_TIMEOUT_SECONDS = 0.5

_context_run: ContextVar[TrackedRun | None] = ContextVar("bq_lineage_run", default=None)
_task_counter = itertools.count()


def generate_task_id() -> str:
    """Return a unique `Task.id`, from which the run id is derived. Each rerun, retry, process and call gets its own."""
    return f"{get_cloud_run_attempt_id() or socket.gethostname()}/{os.getpid()}/{time.time_ns()}/{next(_task_counter)}"


def _get_run_status(error: BaseException | None) -> RunStatus:
    if error is None or isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code):
        return "COMPLETE"
    return "ABORT" if isinstance(error, KeyboardInterrupt | asyncio.CancelledError) else "FAIL"


def _iter_run_and_ancestors(run: TrackedRun | None) -> Iterator[TrackedRun]:
    while run:
        yield run
        run = run.parent


def _find_enclosing_run(candidates: list[TrackedRun]) -> TrackedRun | None:
    """Return the innermost of `candidates` that certainly encloses code in a thread that has no run of its own."""
    candidate_set = set(candidates)

    def find_candidate_parent(run: TrackedRun) -> TrackedRun | None:
        return next((ancestor for ancestor in _iter_run_and_ancestors(run.parent) if ancestor in candidate_set), None)

    enclosing_run = None
    while True:
        children = [run for run in candidates if find_candidate_parent(run) is enclosing_run]
        if len(children) != 1 or (enclosing_run and children[0].thread_id != enclosing_run.thread_id):
            return enclosing_run
        enclosing_run = children[0]


class RunRegistry:
    """The open runs. Only opening and closing take the lock: job submission and the signal handler read copies."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._open_runs: dict[TrackedRun, None] = {}
        self._reporters: set[Reporter] = set()
        self._interceptors: dict[int, ClientInterceptor] = {}
        """The interceptor of each tracked client, by `id(client)`."""
        self._sigterm_time = -_SIGTERM_GRACE_SECONDS
        self._json_log_handler = logging.StreamHandler()
        self._json_log_handler.setFormatter(JsonFormatter())

    def reset_after_fork(self) -> None:
        """Drop the inherited runs in a child process. The parent reports them, and the child must not abort them."""
        for interceptor in self._interceptors.values():
            interceptor.uninstall()
        ChainedSigtermHandler.uninstall()
        self._lock = threading.RLock()
        self._open_runs = {}
        self._reporters = set()
        self._interceptors = {}

    def get_current_run(self) -> TrackedRun | None:
        """Return the innermost run that encloses the caller. A thread that has none inherits the main thread's."""
        for run in _iter_run_and_ancestors(_context_run.get()):
            if run in self._open_runs or run.process_id != os.getpid():
                return run
        main_thread_id = threading.main_thread().ident
        if threading.get_ident() == main_thread_id:
            return None
        return _find_enclosing_run([run for run in self._open_runs.copy() if run.thread_id == main_thread_id])

    def is_client_tracked(self, client: Any) -> bool:
        """Return whether an open run reports the jobs of `client`."""
        return id(client) in self._interceptors

    def _route_submission(self, submission: JobSubmission) -> None:
        client_runs = [run for run in self._open_runs.copy() if run.client is submission.client]
        context_runs = (run for run in _iter_run_and_ancestors(_context_run.get()) if run in client_runs)
        parent = next(context_runs, None) or _find_enclosing_run(client_runs)
        # If concurrent runs share the client and none encloses the job, it is reported without a parent.
        if client_runs and (reporter := (parent or client_runs[0]).reporter):
            reporter.enqueue_submission(submission, parent.reference if parent else None)
            if submission.uploaded_table:
                for run in [parent] if parent else client_runs:
                    run.upload_log.record_upload(submission.uploaded_table)

    def open_run(self, task: Task, client: Any, options: IntegrationOptions, **run_fields: Any) -> TrackedRun:
        """Start a run of `task`, with `run_fields` set on its `Run`.

        A nested run inherits its parent's client if `client` is None, and each option that `options` does not set.
        """
        with self._lock:
            if is_cloud_run() and not log.hasHandlers():
                log.addHandler(self._json_log_handler)
        parent = self.get_current_run()
        client = parent.client if client is None and parent else client
        if client is not None:
            # In the reporter's thread, this import could be interrupted by a fork or use up the SIGTERM grace period.
            import_module("bq_lineage.sql.script")
        reporter = self._get_or_create_reporter(parent, client, options)
        start_time = datetime.now(UTC)
        initial_run = Run(
            status="COMPLETE",
            start_time=start_time,
            end_time=start_time,
            task=task,
            parent=parent.reference if parent else read_parent_from_environment(),
            project=reporter.settings.project,
            location=reporter.settings.location,
        )
        initial_run = replace(initial_run, **run_fields)
        run = TrackedRun(initial_run, reporter, parent, client)
        with self._lock:
            self._reporters.add(reporter)
            reporter.enqueue_start(initial_run)
            self._open_runs[run] = None
            _context_run.set(run)
            with suppress_and_log("Jobs are not tracked, because `client` must be a google.cloud.bigquery.Client"):
                if client is not None and id(client) not in self._interceptors:
                    self._interceptors[id(client)] = ClientInterceptor(client, self._route_submission)
            with suppress_and_log("The SIGTERM handler could not be installed"):
                ChainedSigtermHandler.install(self._handle_sigterm)
        return run

    def _get_or_create_reporter(self, parent: TrackedRun | None, client: Any, options: IntegrationOptions) -> Reporter:
        """Return the reporter of `parent` if that run is open and `options` sets nothing, or else a new reporter."""
        options = cast("IntegrationOptions", {name: value for name, value in options.items() if value is not None})
        if parent and parent.reporter:
            if not options and parent in self._open_runs:
                return parent.reporter
            options = {**parent.reporter.settings.options, **options}
        return Reporter(resolve_settings(options, client))

    def close_run(self, run: TrackedRun, error: BaseException | None) -> None:
        """End `run`, which raised `error` or succeeded. The last run of a reporter waits for delivery."""
        with suppress_and_log("The end of this run could not be reported"):
            if _context_run.get() is run:
                _context_run.set(run.parent)
            reporter = run.reporter
            if run not in self._open_runs or reporter is None:
                return
            status = _get_run_status(error)
            with self._lock:
                run.report_end(status, error if status == "FAIL" else None)
                del self._open_runs[run]
                is_client_in_use = any(other_run.client is run.client for other_run in self._open_runs)
                if not is_client_in_use and id(run.client) in self._interceptors:
                    self._interceptors.pop(id(run.client)).uninstall()
                if any(other_run.reporter is reporter for other_run in self._open_runs):
                    return
            self._close_reporter(reporter, status)

    def _close_reporter(self, reporter: Reporter, status: RunStatus) -> None:
        """Flush and close `reporter`, whose last run ended with `status`."""
        timeout = reporter.settings.flush_timeout
        if status == "ABORT":
            timeout = min(timeout, _ABORT_FLUSH_TIMEOUT_SECONDS)
        wait_for_running_jobs = status == "COMPLETE"
        if (remaining_grace := self._sigterm_time + _SIGTERM_GRACE_SECONDS - time.monotonic()) > 0:
            timeout = min(timeout, max(remaining_grace, _MIN_FLUSH_TIMEOUT_SECONDS))
            wait_for_running_jobs = False
        try:
            reporter.request_flush(timeout, close=True, wait_for_running_jobs=wait_for_running_jobs)()
        except (KeyboardInterrupt, SystemExit):
            reporter.request_flush(_INTERRUPTED_FLUSH_TIMEOUT_SECONDS, close=True)()
            raise
        finally:
            with self._lock:
                self._reporters.discard(reporter)
                if not self._reporters:
                    ChainedSigtermHandler.uninstall()
                    log.removeHandler(self._json_log_handler)

    def _handle_sigterm(self) -> None:
        """Report every open run as aborted. The runs stay open, so later jobs are reported if the program continues."""
        with suppress_and_log("Lineage could not be saved on SIGTERM"):
            self._sigterm_time = time.monotonic()
            for run in reversed(self._open_runs.copy()):
                run.report_end("ABORT")
            waiters = [
                reporter.request_flush(_ABORT_FLUSH_TIMEOUT_SECONDS, close=False) for reporter in self._reporters.copy()
            ]
            for wait_for_flush in waiters:
                wait_for_flush()


run_registry = RunRegistry()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=run_registry.reset_after_fork)


@contextmanager
def close_on_exit(run: TrackedRun) -> Iterator[TrackedRun]:
    """Close the open `run` when the `with` block exits, normally or with an exception."""
    try:
        yield run
    except BaseException as error:
        run_registry.close_run(run, error)
        raise
    run_registry.close_run(run, None)
