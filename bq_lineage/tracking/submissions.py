"""Convert job submissions to finished runs, from the client's responses or by fetching the jobs from BigQuery."""

from collections.abc import Container
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice

from bq_lineage.errors import LineageError
from bq_lineage.model import BigQueryJob, Run
from bq_lineage.sources.bigquery.client import BigQueryClient
from bq_lineage.sources.bigquery.formats.job_resource import parse_finished_job
from bq_lineage.sources.bigquery.runs import build_job_run
from bq_lineage.tracking.interceptor import JobSubmission

_MAX_CLOCK_SKEW_SECONDS = 2.0
"""The tolerated difference between this machine's clock and BigQuery's."""
_MAX_LISTED_JOBS = 500
_LIST_TIMEOUT_SECONDS = 5


def build_run_from_response(submission: JobSubmission) -> Run | None:
    """Build a run from the responses to `submission` alone. Return None if they do not show that the job finished."""
    if submission.resource:
        job = parse_finished_job(submission.resource)
        return build_job_run(job) if job else None
    status_code = getattr(submission.error, "code", None)
    has_failed = submission.job_id is None and isinstance(status_code, int) and status_code < 500
    request = submission.query_request
    if not request or not (submission.end_time or has_failed):
        return None
    end_time = submission.end_time or submission.submit_time
    job_id = submission.job_id or request["requestId"]
    job = parse_finished_job(
        {
            "jobReference": {"projectId": submission.project, "location": submission.location, "jobId": job_id},
            "configuration": {"query": request, "labels": request.get("labels")},
            "statistics": {"creationTime": int(submission.submit_time * 1000), "endTime": int(end_time * 1000)},
            "status": {"state": "DONE"},
        }
    )
    if job is None or not has_failed:
        return build_job_run(job) if job else None
    # The error has no job id. The request id identifies the run, but is not reported as a job id.
    return replace(build_job_run(job._replace(status="FAIL", error=submission.error.message)), job_ids=())


def needs_fetch(submission: JobSubmission) -> bool:
    """Return whether the responses to `submission` lack its final state, its statistics or its child jobs."""
    if submission.resource is None:
        return not submission.is_jobless
    return bool(submission.resource.get("statistics", {}).get("numChildJobs"))


def fetch_run(bigquery: BigQueryClient, submission: JobSubmission, known_job_ids: Container[str]) -> Run | None:
    """Fetch the run of `submission`. Return None if the job is unfinished or cannot be fetched.

    If `submission` has no job id, its job is searched for among those that are not in `known_job_ids`.
    """
    try:
        job_id = submission.job_id or _find_job_id(submission, known_job_ids)
        job = bigquery.fetch_job((submission.project, submission.location, job_id)) if job_id else None
    except LineageError:
        return None
    return build_job_run(job) if isinstance(job, BigQueryJob) else None


def _find_job_id(submission: JobSubmission, known_job_ids: Container[str]) -> str | None:
    """Find the job of a `jobs.query` call that raised. A script may have committed writes before it failed."""
    try:
        listing = submission.client.list_jobs(
            submission.project,
            min_creation_time=datetime.fromtimestamp(submission.submit_time - _MAX_CLOCK_SKEW_SECONDS, UTC),
            max_creation_time=datetime.fromtimestamp(submission.submit_time + _MAX_CLOCK_SKEW_SECONDS, UTC),
            retry=None,
            timeout=_LIST_TIMEOUT_SECONDS,
        )
        jobs = list(islice(listing, _MAX_LISTED_JOBS))
    except Exception:  # Listing jobs requires a permission that running a query does not.
        return None
    candidates = [
        job
        for job in jobs
        if getattr(job, "query", None) == submission.query_request["query"]
        and job.job_id not in known_job_ids
        and (job.error_result or not submission.end_time)
    ]
    if len(candidates) != 1:
        return None
    submission.location = candidates[0].location
    return str(candidates[0].job_id)
