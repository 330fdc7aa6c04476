"""The delivery of one command's events: emitter setup, signal handling, the summary and the exit code."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bq_lineage.cli.terminal import log, log_summary, show_progress
from bq_lineage.credentials import CredentialsConfig
from bq_lineage.delivery.emitter import LineageEmitter
from bq_lineage.environment import read_parent_from_environment
from bq_lineage.errors import LineageError, OutputWriteError, UnroutableEventError
from bq_lineage.events.builder import LineagePayloadBuilder
from bq_lineage.masking.modes import MaskingMode
from bq_lineage.model import Event, Run, RunIdVersion, Tags
from bq_lineage.runtime.options import format_cli_options
from bq_lineage.runtime.summary import log_pending_events
from bq_lineage.tally import Tally

_RETRY_EXIT_CODE = 75  # EX_TEMPFAIL
_SHUTDOWN_TIMEOUT_SECONDS = 4
"""The time for sending after SIGTERM. Cloud Run sends SIGKILL after 10 seconds, and saving the outbox takes time."""


class DeliveryCommand:
    """Builds and delivers the events of one command.

    The arguments are the command's parsed options. Those that the source needs are kept in `reader_arguments`. With
    `count_actions`, the summary also counts Dataform actions.
    """

    def __init__(
        self,
        *,
        to: Sequence[str],
        project: str | None,
        location: str | None,
        endpoints: Sequence[str],
        state: str | None,
        rate: float | None,
        timeout: float | None,
        batch_size: int | None,
        dry_run: bool,
        final_only: bool = False,
        column_links: bool = False,
        repeat_interval: float | None = None,
        sql: MaskingMode | None = None,
        tags: Tags = (),
        origin: str = "CUSTOM",
        run_id_version: RunIdVersion = 5,
        declared: bool = False,
        count_actions: bool = False,
        **reader_options: Any,
    ) -> None:
        self.tally = Tally()
        self._to = to
        self._state_directory = state
        self._dry_run = dry_run
        self._allow_declared = declared
        self._count_actions = count_actions
        self._action_count = 0
        self._started_run_id: str | None = None
        self._flush_command_prefix = ""
        self._has_logged_summary = False
        self._builder_arguments: dict[str, Any] = {
            "sql": sql,
            "tags": tags,
            "origin": origin,
            "run_id_version": run_id_version,
        }
        self._builder = LineagePayloadBuilder(parent=read_parent_from_environment(), **self._builder_arguments)
        shard = reader_options.get("shard")
        self._emitter_arguments: dict[str, Any] = {
            "to": to,
            "project": project,
            "location": location,
            "endpoints": endpoints,
            "state": state,
            "rate": rate,
            "timeout": timeout,
            "batch_size": batch_size,
            "dry_run": dry_run,
            "final_only": final_only,
            "column_links": column_links,
            "repeat_interval": repeat_interval,
            "tasks": shard[1] if shard else None,
        }
        reader_options |= {"project": project, "location": location, "tally": self.tally}
        self.reader_arguments = {name: value for name, value in reader_options.items() if value is not None}

    def create_emitter(
        self, credentials: CredentialsConfig | None = None, credentials_directory: str = "."
    ) -> LineageEmitter:
        """Create the emitter with `credentials`, from the `.df-credentials.json` in `credentials_directory`.

        `flush` reads that file from its working directory, so the logged `flush` command changes to that directory.
        """
        if credentials and not credentials.is_default and os.path.abspath(credentials_directory) != os.getcwd():
            self._flush_command_prefix = f"cd {shlex.quote(credentials_directory)} && "
        return LineageEmitter(credentials=credentials, **self._emitter_arguments)

    def check_state_directory(self) -> None:
        """Raise LineageError if the --state option names a directory that cannot be written."""
        from bq_lineage.delivery.state.store import StateStore

        if self._state_directory is not None and not self._dry_run:
            StateStore(self._state_directory).check_writable()

    def require_existing_state(self) -> None:
        """Raise LineageError if the --state option names no state directory, which would look like an empty outbox."""
        from bq_lineage.delivery.state.store import StateStore

        if self._state_directory:
            StateStore(self._state_directory).check_exists()

    def require_destination(self) -> None:
        """Raise LineageError if events would go to standard output by default.

        Call it where standard output has another use, or where a successful exit would be mistaken for delivery.
        """
        if not (self._to or self._dry_run):
            with LineageEmitter(dry_run=True) as emitter:
                if emitter.uses_default_destination:
                    raise LineageError("No destination is set. Set --to or BQ_LINEAGE_TO to gcp, a URL or a file.")

    def format_delivery_options(self) -> list[str]:
        """Return the options with which another command sends the same events to the same destinations."""
        return format_cli_options(self._emitter_arguments | self._builder_arguments)

    def emit_start(self, emitter: LineageEmitter, run: Run) -> None:
        """Emit the START of `run`, which is in progress. Later calls do nothing, and `emit_run` omits that event."""
        if self._started_run_id is None:
            event = self._builder.build_start_event(run)
            emitter.emit(event)
            self._started_run_id = event["run"]["runId"]

    def emit_run(self, emitter: LineageEmitter, run: Run | Event) -> None:
        """Build and emit the events of `run`."""
        events = self._builder.build(run)
        is_started = self._started_run_id and events[0]["run"]["runId"] == self._started_run_id
        self._action_count += isinstance(run, Run) and run.kind == "action"
        emitter.emit(events[1:] if is_started else events)

    def deliver_runs(
        self,
        emitter: LineageEmitter,
        runs: Iterable[Run | Event] | None,
        recovery_hint: str = "Run the command again.",
        *,
        is_shutting_down: bool = False,
        resend_rejected: bool = False,
    ) -> int:
        """Send `runs`, or the outbox if `runs` is None. Close `emitter`, log the summary and return the exit code.

        `recovery_hint` is logged if events are neither delivered nor saved. `is_shutting_down` limits the time for
        sending to a few seconds. `resend_rejected` adds the rejected events to the outbox.
        """
        writes_to_stdout = "-" in self._to or not (self._to or emitter.has_remote_destination)
        prints_events_on_terminal = writes_to_stdout and sys.stdout.isatty()
        was_interrupted = False
        try:
            with (
                _interrupt_on_sigterm(),
                show_progress(lambda: emitter.report, is_enabled=not prints_events_on_terminal),
                _close_unless_interrupted(emitter, _SHUTDOWN_TIMEOUT_SECONDS if is_shutting_down else None),
            ):
                if runs is None:
                    emitter.resend(rejected=resend_rejected)
                else:
                    for run in runs:
                        self._check_declared_run(emitter, run)
                        self._emit_or_record_invalid(emitter, run)
        except KeyboardInterrupt:
            was_interrupted = True
            emitter.close(_SHUTDOWN_TIMEOUT_SECONDS)
        except Exception as error:
            if emitter.report.built and not isinstance(error, OutputWriteError):  # the summary would repeat that error
                self._log_outcome(emitter, recovery_hint)
            raise
        self._log_outcome(emitter, recovery_hint)
        if was_interrupted:
            log.warning("The command was interrupted, so some input may not have been read. %s", recovery_hint)
        report = emitter.report
        if was_interrupted or report.waiting or self.tally.unreachable:
            return _RETRY_EXIT_CODE
        return 1 if report.rejected or self.tally.refused else 0

    def finish_delivery(self, emitter: LineageEmitter, recovery_hint: str) -> None:
        """Close `emitter` within a few seconds and log the summary, unless `deliver_runs` has done both."""
        if not self._has_logged_summary:
            try:
                emitter.close(_SHUTDOWN_TIMEOUT_SECONDS)
            finally:
                self._log_outcome(emitter, recovery_hint)

    def _emit_or_record_invalid(self, emitter: LineageEmitter, run: Run | Event) -> None:
        """Emit `run`. Each job and stored event has its own project and location, so a missing one affects no other."""
        try:
            self.emit_run(emitter, run)
        except UnroutableEventError as error:
            if isinstance(run, dict):
                position = f"an event of job {run['job']['name'][:200]}"
            elif run.jobs and not self._count_actions:
                position = f"job {run.project}:{run.jobs[-1].id}"
            else:
                raise
            self.tally.record_invalid(position, str(error))

    def _check_declared_run(self, emitter: LineageEmitter, run: Run | Event) -> None:
        is_declared = isinstance(run, Run) and run.declared
        if is_declared and emitter.has_remote_destination and not (self._allow_declared or self._dry_run):
            raise LineageError(
                "The input has no execution results, so its events would report runs that may not have happened. "
                "Pass the output of a Dataform run with --results, or set --declared to send the events anyway."
            )

    def _log_outcome(self, emitter: LineageEmitter, recovery_hint: str) -> None:
        self._has_logged_summary = True
        report = emitter.report
        action_count = self._action_count if self._count_actions else None
        log_summary(report, self.tally, dry_run=self._dry_run, action_count=action_count)
        log_pending_events(report, recovery_hint, command_prefix=self._flush_command_prefix)


@contextmanager
def _close_unless_interrupted(emitter: LineageEmitter, timeout: float | None) -> Iterator[None]:
    """Close `emitter` on exit, also after an error, so that the events before an invalid record are delivered."""
    try:
        yield
    except Exception:
        emitter.close(timeout)
        raise
    emitter.close(timeout)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt. Only the main thread can set a signal handler."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
