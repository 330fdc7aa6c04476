"""Test access to the Data Lineage API with a call that stores nothing, or with a test event that is then deleted."""

import re
import time
import uuid
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from google.api_core.exceptions import GoogleAPICallError, RetryError
from google.api_core.retry import Retry
from google.cloud.datacatalog_lineage_v1 import LineageClient, LineageEvent, ProcessOpenLineageRunEventResponse
from google.cloud.datacatalog_lineage_v1.services.lineage.transports import LineageGrpcTransport

from bq_lineage.credentials import CallerIdentity
from bq_lineage.delivery.destinations.google import endpoints, links
from bq_lineage.delivery.destinations.google.calls import format_parent
from bq_lineage.delivery.destinations.google.channels import open_channel
from bq_lineage.delivery.destinations.google.errors import ApiFailure, classify_error, describe_failure
from bq_lineage.delivery.protocol import Route
from bq_lineage.doctor.result import CheckResult
from bq_lineage.model import Event
from bq_lineage.spec import EVENT_SCHEMA_URL

_API_ERRORS = (GoogleAPICallError, RetryError)
_CALL_TIMEOUT_SECONDS = 10
_MAX_RETRY_SECONDS = 10
_DELETE_TIMEOUT_SECONDS = 60
_SEARCH_INTERVAL_SECONDS = 2
_PARENT_ERROR_PATTERN = re.compile(r"project|location|\bparent\b|resource name", re.IGNORECASE)
"""Matches an error about the request's `parent`. An empty event has nothing else that these words could refer to."""


class GoogleProbe:
    """Check that `caller` can send to `route`. `timeout` limits the retries of a call, and the wait for the link."""

    def __init__(self, caller: CallerIdentity, route: Route, timeout: float) -> None:
        self._caller = caller
        self._route = route
        self._timeout = timeout
        self._retry = Retry(_is_retryable, initial=0.2, maximum=2, timeout=min(timeout, _MAX_RETRY_SECONDS))

    def run_checks(self, *, round_trip: bool, column_links: bool) -> Iterator[CheckResult]:
        """Check access. With `round_trip`, also send, find and delete a test event and, if set, its `column_links`."""
        location = self._route.location or ""
        while True:
            endpoint = endpoints.get_active_endpoint(self._route.urls, location)
            with closing(open_channel(endpoint, self._caller)) as channel:
                client = LineageClient(transport=LineageGrpcTransport(channel=channel))
                failure = self._send_empty_event(client)
                if (
                    failure
                    and failure.should_fall_back
                    and endpoints.advance_endpoint(endpoint, self._route.urls, location, failure.message)
                ):
                    continue
                yield from self._build_access_results(failure, endpoint)
                if round_trip and not failure:
                    yield from self._check_round_trip(client, endpoint, column_links)
                return

    def _send_empty_event(self, client: LineageClient) -> ApiFailure | None:
        """Return the failure, if any. INVALID_ARGUMENT about the event is a success: it follows every other check."""
        try:
            self._send_event(client, {})
        except _API_ERRORS as error:
            failure = _classify_api_error(error)
            if failure.status in ("INVALID_ARGUMENT", "NOT_FOUND") and _PARENT_ERROR_PATTERN.search(str(error)):
                cause = f"{format_parent(self._route)} is invalid ({failure.message})"
                return ApiFailure("project_unusable", f"{cause}. Check --project and --location.")
            return None if failure.status == "INVALID_ARGUMENT" else failure
        return None

    def _send_event(self, client: LineageClient, event: Event) -> ProcessOpenLineageRunEventResponse:
        request = {"parent": format_parent(self._route), "open_lineage": event, "request_id": str(uuid.uuid4())}
        return client.process_open_lineage_run_event(request, retry=self._retry, timeout=_CALL_TIMEOUT_SECONDS)

    def _build_access_results(self, failure: ApiFailure | None, endpoint: str) -> Iterator[CheckResult]:
        """Yield the checks in the order in which a call must pass them, up to the one that caused `failure`."""
        if failure and failure.kind == "retryable":
            message = describe_failure(failure._replace(is_network_error=True), self._route, endpoint, "")
            yield CheckResult("endpoint", False, message)
            return
        credentials_message = "not sent to a plaintext endpoint" if endpoints.is_plaintext(endpoint) else "accepted"
        for check_name, failure_kinds, success_message in (
            ("endpoint", ("endpoint_unavailable",), f"{endpoint} responds"),
            ("credentials", ("unauthenticated",), credentials_message),
            ("project", ("project_unusable",), None),
            ("API", ("api_disabled",), f"enabled in {self._route.project}"),
            ("permission", ("permission_denied", "rejected"), f"a call to {self._route.label} was not denied"),
        ):
            if failure and failure.kind in failure_kinds:
                message = describe_failure(failure, self._route, endpoint, self._caller.iam_member)
                yield CheckResult(check_name, False, message)
                return
            if success_message:
                yield CheckResult(check_name, True, success_message)

    def _describe_error(self, error: GoogleAPICallError | RetryError, endpoint: str, role: str) -> str:
        return describe_failure(_classify_api_error(error), self._route, endpoint, self._caller.iam_member, role)

    def _check_round_trip(self, client: LineageClient, endpoint: str, column_links: bool) -> Iterator[CheckResult]:
        run_id = str(uuid.uuid4())
        job_name = f"bq-lineage-doctor-{run_id}"
        try:
            response = self._send_event(client, _build_test_event(run_id, job_name))
        except _API_ERRORS as error:
            yield CheckResult("send", False, self._describe_error(error, endpoint, "producer"))
            return
        process_name = response.process
        results = [CheckResult("send", True, "the test event was accepted")]
        try:
            results.append(self._check_table_link(client, endpoint, job_name))
            if column_links:
                results.append(self._check_column_link(client, endpoint, job_name, response.run))
        finally:  # Delete even after an interrupt, so that the test event does not stay in the user's lineage graph.
            try:
                operation = client.delete_process(name=process_name, retry=self._retry, timeout=_CALL_TIMEOUT_SECONDS)
                operation.result(timeout=_DELETE_TIMEOUT_SECONDS)
                results.append(CheckResult("delete", True, "the test event was deleted"))
            except _API_ERRORS as error:
                cause = self._describe_error(error, endpoint, "editor")
                message = f"The test process {process_name} remains for 30 days. {cause}"
                results.append(CheckResult("delete", False, message))
            except TimeoutError:
                results.append(CheckResult("delete", False, f"The test process {process_name} is still being deleted."))
        yield from results

    def _check_table_link(self, client: LineageClient, endpoint: str, job_name: str) -> CheckResult:
        try:
            if self._wait_for_link(client, {"fully_qualified_name": f"custom:{job_name}-target"}):
                return CheckResult("search", True, "the test event's link was found")
        except _API_ERRORS as error:
            return CheckResult("search", False, self._describe_error(error, endpoint, "viewer"))
        message = f"the test event's link was not found within {self._timeout:g} seconds. Increase --timeout."
        return CheckResult("search", False, message)

    def _check_column_link(self, client: LineageClient, endpoint: str, job_name: str, run_name: str) -> CheckResult:
        """Write one column link under `run_name`, and report whether the search API returns it with its fields."""
        link = links.ColumnLink(f"custom:{job_name}-source", ("id",), f"custom:{job_name}-target", ("id",), True)
        (lineage_event,) = links.build_lineage_events(run_name, [link], None)
        request = {
            "parent": run_name,
            "lineage_event": LineageEvent.wrap(lineage_event),
            "request_id": str(uuid.uuid4()),
        }
        try:
            client.create_lineage_event(request, retry=self._retry, timeout=_CALL_TIMEOUT_SECONDS)
        except _API_ERRORS as error:
            cause = self._describe_error(error, endpoint, "producer")
            return CheckResult("columns", False, f"the test column link was not accepted. {cause}")
        try:
            if self._wait_for_link(client, {"fully_qualified_name": link.target_fqn, "field": link.target_path}):
                return CheckResult("columns", True, "the test column link was accepted and found")
        except _API_ERRORS as error:
            return CheckResult("columns", False, self._describe_error(error, endpoint, "viewer"))
        message = (
            f"the test column link was accepted, but not found within {self._timeout:g} seconds. Increase --timeout. "
            "If the result is the same, Google does not show custom column links: do not set --column-links."
        )
        return CheckResult("columns", False, message)

    def _wait_for_link(self, client: LineageClient, target: dict[str, Any]) -> bool:
        """Poll the search API for a link to the entity `target`. Return False if the timeout expires first."""
        request = {"parent": format_parent(self._route), "target": target}
        deadline = time.monotonic() + self._timeout
        while True:
            found_links = client.search_links(request, retry=self._retry, timeout=_CALL_TIMEOUT_SECONDS)
            # A server that ignores `field` would return the table link, which proves nothing about the column link.
            if any("field" not in target or link.target.field for link in found_links):
                return True
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(_SEARCH_INTERVAL_SECONDS, remaining_seconds))


def _classify_api_error(error: GoogleAPICallError | RetryError) -> ApiFailure:
    return classify_error(error.cause if isinstance(error, RetryError) else error)


def _is_retryable(error: Exception) -> bool:
    return isinstance(error, GoogleAPICallError) and classify_error(error).kind == "retryable"


def _build_test_event(run_id: str, job_name: str) -> Event:
    return {
        "eventType": "COMPLETE",
        "eventTime": datetime.now(UTC).isoformat(),
        "producer": "urn:bq-lineage:doctor",
        "schemaURL": EVENT_SCHEMA_URL,
        "run": {"runId": run_id},
        "job": {"namespace": "bq-lineage", "name": job_name},
        "inputs": [{"namespace": "custom", "name": f"{job_name}-source"}],
        "outputs": [{"namespace": "custom", "name": f"{job_name}-target"}],
    }
