"""Observe the jobs that a BigQuery client submits, without changing or delaying its calls.

The interceptor wraps the client's connection instead of its public methods. Only there do `query_and_wait`, the
DB-API and the jobs that `result()` retries under a new id all pass through one function.
"""

import logging
import re
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bq_lineage import names
from bq_lineage.model import Dataset
from bq_lineage.sources.bigquery import private_api

log = logging.getLogger("bq_lineage")

_JOB_PATH_PATTERN = re.compile(r"/projects/([^/]+)/(jobs|queries)(?:/([^/]+))?")


@dataclass(eq=False)
class JobSubmission:
    """A job that a client submitted, with the latest state from the responses that the client received."""

    client: Any
    project: str
    location: str | None
    job_id: str | None = None
    """None for a `jobs.query` call until it succeeds."""
    query_request: dict[str, Any] = field(default_factory=dict)
    """The body of a `jobs.query` call."""
    uploaded_table: Dataset | None = None
    """The destination of a load job whose data the client uploads."""
    submit_time: float = field(default_factory=time.time)
    end_time: float | None = None
    """The time at which the client received a response that shows the job as finished."""
    resource: dict[str, Any] | None = None
    """The Job resource, once its state is DONE."""
    error: Any = None
    """The exception from the latest attempt to submit the job."""
    is_acknowledged: bool = False
    """Whether BigQuery has returned a successful response about the job."""
    is_jobless: bool = False
    """Whether BigQuery ran the query without creating a job."""
    is_rejected: bool = False
    """Whether BigQuery rejected the request to create the job."""


class AttributePatch:
    """Replaces the attribute `name` of `target` with `wrap(original)` until `undo` is called."""

    def __init__(self, target: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._target = target
        self._name = name
        self._original = vars(target).get(name)
        self._wrapper = wrap(getattr(target, name))
        setattr(target, name, self._wrapper)

    def undo(self) -> None:
        """Restore the original attribute, unless that would discard a patch that other code has applied since."""
        if vars(self._target).get(self._name) is not self._wrapper:
            return
        if self._original is None:
            delattr(self._target, self._name)
        else:
            setattr(self._target, self._name, self._original)


class ClientInterceptor:
    """Calls `on_submit` in the submitting thread for each new job of `client`, until `uninstall` is called."""

    def __init__(self, client: Any, on_submit: Callable[[JobSubmission], None]) -> None:
        self._client = client
        self._on_submit = on_submit
        self._is_uninstalled = False
        self._submissions_by_id: weakref.WeakValueDictionary[str, JobSubmission] = weakref.WeakValueDictionary()
        # Uploads bypass the connection. Loads from JSON and from dataframes are uploads too.
        self._patches = [
            AttributePatch(private_api.get_connection(client), private_api.REQUEST_METHOD_NAME, self._wrap_request),
            AttributePatch(client, "load_table_from_file", self._wrap_upload),
        ]

    def uninstall(self) -> None:
        """Restore the client's original methods."""
        self._is_uninstalled = True
        for patch in self._patches:
            patch.undo()

    def _call_hook(self, hook: Callable[..., Any], *args: Any) -> Any:
        """Call `hook`, logging any exception so that the client's call is unaffected."""
        try:
            return None if self._is_uninstalled else hook(*args)
        except Exception as error:
            log.warning("A BigQuery call could not be tracked (%s), so its job may be missing.", type(error).__name__)
            return None

    def _wrap_request(self, send_request: Callable[..., Any]) -> Callable[..., Any]:
        def intercept_request(*args: Any, **request: Any) -> Any:
            submission = self._call_hook(self._record_request, request)
            if submission is None:
                return send_request(*args, **request)
            try:
                response = send_request(*args, **request)
            except Exception as error:
                self._call_hook(self._record_error, submission, request, error)
                raise
            self._call_hook(self._record_response, submission, response)
            return response

        return intercept_request

    def _wrap_upload(self, load_table: Callable[..., Any]) -> Callable[..., Any]:
        def load_table_from_file(*args: Any, **kwargs: Any) -> Any:
            job = load_table(*args, **kwargs)
            self._call_hook(self._record_upload, job)
            return job

        return load_table_from_file

    def _register_submission(self, key: str, submission: JobSubmission) -> JobSubmission:
        self._submissions_by_id[key] = submission
        self._on_submit(submission)
        return submission

    def _record_upload(self, job: Any) -> None:
        table = names.make_table_dataset(job.destination.project, job.destination.dataset_id, job.destination.table_id)
        submission = JobSubmission(self._client, job.project, job.location, job.job_id, uploaded_table=table)
        self._register_submission(job.job_id, submission)
        self._record_response(submission, private_api.get_resource(job))

    def _record_request(self, request: dict[str, Any]) -> JobSubmission | None:
        """Return the submission that `request` creates or polls, or None if it concerns no tracked job."""
        match = _JOB_PATH_PATTERN.fullmatch(request.get("path", ""))
        if match is None:
            return None
        project, collection, job_id = match.groups()
        if request["method"] != "POST":
            return self._submissions_by_id.get(job_id) if job_id else None
        body = request["data"]
        if body.get("configuration", body).get("dryRun"):
            return None
        # Register before sending, because the job can run even if the response is lost or a signal arrives first.
        if collection == "queries":
            key = body["requestId"]
            submission = JobSubmission(self._client, project, body.get("location"), query_request=dict(body))
        else:
            key = body["jobReference"]["jobId"]
            submission = JobSubmission(self._client, project, body["jobReference"].get("location"), job_id=key)
        return self._submissions_by_id.get(key) or self._register_submission(key, submission)

    def _record_error(self, submission: JobSubmission, request: dict[str, Any], error: Exception) -> None:
        if request["method"] != "POST":
            return
        status_code = getattr(error, "code", None)
        is_client_error = isinstance(status_code, int) and status_code < 500
        # After an attempt that received no response, "already exists" means that the attempt succeeded.
        if is_client_error and submission.job_id and submission.error is None:
            submission.is_rejected = True
            del self._submissions_by_id[submission.job_id]
        submission.error = error
        if status_code in (400, 404) and not submission.job_id:
            submission.end_time = time.time()

    def _record_response(self, submission: JobSubmission, response: dict[str, Any]) -> None:
        reference = response.get("jobReference", {})
        submission.location = reference.get("location") or response.get("location") or submission.location
        submission.error = None
        submission.is_acknowledged = True
        if submission.job_id is None:
            submission.is_jobless = not reference
            job_id = reference.get("jobId") or response.get("queryId") or submission.query_request["requestId"]
            submission.job_id = job_id
            self._submissions_by_id[job_id] = submission
        if response.get("status", {}).get("state") == "DONE":
            submission.resource = response
        if submission.resource or response.get("jobComplete"):
            submission.end_time = submission.end_time or time.time()
