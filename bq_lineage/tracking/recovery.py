"""Log lineage errors instead of raising them, with the command that recovers the undelivered lineage."""

import logging
import shlex
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from bq_lineage.delivery.report import Report
from bq_lineage.errors import LineageError
from bq_lineage.masking.exceptions import format_masked_exception
from bq_lineage.model import Run
from bq_lineage.runtime.options import IntegrationSettings, format_cli_options
from bq_lineage.runtime.summary import log_delivery_errors, log_pending_events
from bq_lineage.tracking.interceptor import JobSubmission

log = logging.getLogger("bq_lineage")

_MAX_JOB_IDS_PER_COMMAND = 200
"""With more jobs than this, a recovery command uses `--since` instead of job ids."""
_SINCE_MARGIN_SECONDS = 60


def log_error(consequence: str, error: Exception) -> None:
    """Log `error` after the phrase `consequence`. The text of any exception but a `LineageError` is masked."""
    message = str(error) if isinstance(error, LineageError) else format_masked_exception(error)
    log.error("%s: %s", consequence, message)


@contextmanager
def suppress_and_log(consequence: str) -> Iterator[None]:
    """Log an exception after the phrase `consequence`, so that a lineage error does not fail the user's code."""
    try:
        yield
    except Exception as error:
        log_error(consequence, error)


class RecoveryLog:
    """The jobs and errors that one reporter has seen, from which it builds recovery commands."""

    def __init__(self, settings: IntegrationSettings) -> None:
        self.job_locations: dict[str, tuple[str, str | None] | None] = {}
        """The project and location by job id, or None for a query that ran without a job."""
        self._settings = settings
        self._start_time = time.time()
        self._error_messages: set[str] = set()

    def record_submissions(self, submissions: Iterable[JobSubmission]) -> None:
        """Record the `submissions` that have a job id."""
        for submission in submissions:
            if submission.job_id and not submission.is_rejected:
                job_location = None if submission.is_jobless else (submission.project, submission.location)
                self.job_locations[submission.job_id] = job_location

    def record_run(self, run: Run) -> None:
        """Record the job of `run`, whose id may have been found only by listing jobs."""
        for job in run.jobs if run.job_ids else ():
            self.job_locations.setdefault(job.id, (job.project, job.location))

    def record_error(self, error: Exception) -> None:
        """Record an `error` that lost events. Each distinct message is logged once."""
        if str(error) not in self._error_messages:
            self._error_messages.add(str(error))
            log_error("Some lineage could not be reported", error)

    def log_timeout(self, pending: list[JobSubmission]) -> None:
        """Log that a flush timed out with the `pending` jobs unreported and the delivery result unknown."""
        self.record_submissions(pending)
        log.error("Reporting timed out, so some lineage may be missing. %s", self._format_recovery_hint())

    def log_result(self, report: Report | None, pending: list[JobSubmission], *, is_location_missing: bool) -> None:
        """Log everything that requires action after a flush. `report` is None if no emitter could be created."""
        self.record_submissions(pending)
        if is_location_missing:
            log.error("Google's Data Lineage API requires a location, and no job specified one. Pass location=.")
        has_unsaved_events = False
        if report:
            log_delivery_errors(report)
            log_pending_events(report, self._format_recovery_hint())
            has_unsaved_events = bool(report.waiting) and not report.saved
        if (report is None or self._error_messages) and not has_unsaved_events:
            log.error("Lineage is missing. %s", self._format_recovery_hint())
        if running_job_ids := [submission.job_id for submission in pending if submission.job_id]:
            command = self._format_job_ids_command(running_job_ids)
            log.warning(
                "%d BigQuery jobs are not known to have ended. When they have, run: %s", len(running_job_ids), command
            )
        if submissions_without_id := [submission for submission in pending if not submission.job_id]:
            command = self._format_since_commands({submission.project for submission in submissions_without_id})
            log.warning(
                "%d queries received no response and may have run. To report them, run: %s",
                len(submissions_without_id),
                command,
            )

    def _format_recovery_hint(self) -> str:
        if command := self._format_job_ids_command(list(self.job_locations.copy())):
            return f"To report the BigQuery jobs, run: {command}"
        return "No BigQuery job ran, so only running the code again can report it."

    def _format_job_ids_command(self, job_ids: list[str]) -> str:
        """Return the command that reports `job_ids`, or an empty string if none of them can be fetched."""
        jobs = [(*job_location, job_id) for job_id in job_ids if (job_location := self.job_locations.get(job_id))]
        if len(jobs) > _MAX_JOB_IDS_PER_COMMAND:
            return self._format_since_commands({project for project, _, _ in jobs})
        references = [f"{project}:{f'{location}.' if location else ''}{job_id}" for project, location, job_id in jobs]
        return self._format_jobs_command(*references) if references else ""

    def _format_since_commands(self, projects: set[str]) -> str:
        since = datetime.fromtimestamp(self._start_time - _SINCE_MARGIN_SECONDS, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return "; ".join(
            self._format_jobs_command("--since", since, "--project", project) for project in sorted(projects)
        )

    def _format_jobs_command(self, *arguments: str) -> str:
        return shlex.join(["bq-lineage", "jobs", *arguments, *format_cli_options(vars(self._settings))])
