"""Classify a failed Data Lineage API call, and describe it with a suggested fix."""

import re
from typing import Literal, NamedTuple

from google.api_core import exceptions
from google.api_core.retry import if_exception_type
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo

from bq_lineage.credentials import LOGIN_HINT
from bq_lineage.delivery.destinations.google import endpoints
from bq_lineage.delivery.protocol import Route, SendResult
from bq_lineage.masking import mask_error
from bq_lineage.masking.credentials import mask_credentials

FailureKind = Literal[
    "retryable",
    "endpoint_unavailable",
    "unauthenticated",
    "project_unusable",
    "api_disabled",
    "permission_denied",
    "rejected",
]


class _Denial(NamedTuple):
    """A setup error that no Data Lineage role fixes."""

    kind: FailureKind
    template: str
    """The cause and the fix. It may refer to `project`, `consumer`, `location`, `member` and `violation_id`."""
    message_regex: str | None = None
    """The wording by which the error is recognized if the response has no ErrorInfo."""


_DENIALS_BY_REASON = {
    "USER_PROJECT_DENIED": _Denial(
        "project_unusable",
        "the credentials may not use their quota project. Run: gcloud projects add-iam-policy-binding {consumer} "
        "--member={member} --role=roles/serviceusage.serviceUsageConsumer. To use another quota project, run: "
        "gcloud auth application-default set-quota-project {project}",
        r"does not have required permission to use project",
    ),
    "SECURITY_POLICY_VIOLATED": _Denial(
        "project_unusable",
        "VPC Service Controls denied the call{violation_id}. Run inside the service perimeter, or ask its "
        "administrator for an ingress rule that allows {member} to call datalineage.googleapis.com.",
        r"vpcServiceControlsUniqueIdentifier",
    ),
    "ACCESS_TOKEN_SCOPE_INSUFFICIENT": _Denial(
        "unauthenticated",
        "the access token lacks the OAuth scope https://www.googleapis.com/auth/cloud-platform. On a VM or node pool, "
        "set --scopes=cloud-platform. For user credentials, run: gcloud auth application-default login",
        r"insufficient authentication scopes",
    ),
    "BILLING_DISABLED": _Denial(
        "project_unusable",
        "billing is disabled. Run: gcloud billing projects link {consumer} --billing-account=ACCOUNT_ID",
        r"requires billing to be enabled",
    ),
    "CONSUMER_INVALID": _Denial(
        "project_unusable",
        "the project {consumer} does not exist or was deleted. Check --project, --to and the quota project.",
    ),
    "RESOURCE_PROJECT_INVALID": _Denial(
        "project_unusable",
        "the project {project} is invalid or was deleted. Check --project and --to.",
        r"Invalid resource field value in the request|^Project \S+ (?:is not found|not found|has been deleted)",
    ),
    "LOCATION_POLICY_VIOLATED": _Denial(
        "project_unusable",
        "the organization policy gcp.resourceLocations does not allow the location {location}. "
        "Set --to gcp://{project}/LOCATION with an allowed location.",
    ),
    "ENDPOINT_USAGE_RESTRICTION_VIOLATED": _Denial(
        "project_unusable",
        "the organization policy gcp.restrictEndpointUsage does not allow this endpoint. "
        "Set --endpoint datalineage.{location}.rep.googleapis.com, and give this network a route to it.",
    ),
    "LINEAGE_INGESTION_DISABLED": _Denial(
        "api_disabled",
        "lineage ingestion is disabled by the Data Lineage config of the project, its folder or its organization. "
        "Ask an administrator to enable it.",
    ),
    "SERVICE_DISABLED": _Denial(
        "api_disabled",
        "the Data Lineage API is disabled. Run: gcloud services enable datalineage.googleapis.com --project={consumer}",
        r"SERVICE_DISABLED|has not been used in project|API .{0,80}is (disabled|not enabled)",
    ),
}
# Google reports this as SERVICE_DISABLED in gcloud's own project, in which the user cannot enable the API.
_MISSING_QUOTA_PROJECT = _Denial(
    "project_unusable",
    "the user credentials have no quota project. Run: gcloud auth application-default set-quota-project {project}",
)
_MISSING_QUOTA_PROJECT_TEXT = "requires a quota project"

# gRPC reports a dropped connection as UNKNOWN or CANCELLED, and a proxy's HTTP 500 as UNKNOWN.
_is_retryable = if_exception_type(
    exceptions.DeadlineExceeded,
    exceptions.ResourceExhausted,
    exceptions.Aborted,
    exceptions.InternalServerError,
    exceptions.ServiceUnavailable,
    exceptions.Unknown,
    exceptions.Cancelled,
)

# gRPC gives these conditions no status code of their own, so only its message text distinguishes them.
_UNKNOWN_HOST_PATTERN = re.compile(r"Domain name not found|NXDOMAIN|Name or service not known|nodename nor servname")
_REDIRECT_PATTERN = re.compile(r"http2 header with status: 30[12]\b")
_TOKEN_FETCH_FAILED_TEXT = "metadata from plugin failed"
_INVALID_GRANT_PATTERN = re.compile(r"invalid_(grant|client|scope)|unauthorized_client|Reauth")
_CERTIFICATE_MISMATCH_PATTERN = re.compile(
    r"Hostname Verification Check failed|is not in peer certificate|No match found for server name"
)
_CONNECTION_ERROR_PATTERN = re.compile(
    r"(?:failed to connect to all addresses|connections to all backends failing)(?:; last error: (?:[A-Z_]+: )?)?"
)
"""The start of gRPC's message for a call that was never sent. The rest of it therefore contains no event data."""
_NETWORK_ERROR_PATTERN = re.compile(
    r"Connection refused|Connection reset|Deadline Exceeded|DNS server [a-z ]+|Timeout while contacting DNS servers"
    r"|Could not contact DNS servers|http2 header with status: \d+|Socket closed|(?i:ssl|tls) handshake failed"
)
"""gRPC's descriptions of network errors. They contain no event data, so they are shown without masking."""


class ApiFailure(NamedTuple):
    """A classified error from the Data Lineage API."""

    kind: FailureKind
    message: str
    """The masked description, which may be logged and stored."""
    should_fall_back: bool = False
    """Whether to try the next endpoint."""
    is_throttled: bool = False
    retry_after_seconds: float | None = None
    consumer_project: str | None = None
    """The project that the error names. For user credentials, this is the quota project."""
    denial: _Denial | None = None
    violation_id: str | None = None
    """The id under which VPC Service Controls logged the denial."""
    is_network_error: bool = False
    status: str = ""
    """The name of the gRPC status code, if `kind` is `rejected`."""


def _classify_denial(error: exceptions.GoogleAPICallError) -> ApiFailure | None:
    """Return the failure for `error` if it is one of `_DENIALS_BY_REASON`."""
    raw_message = str(error.message)
    for detail in error.details:
        if isinstance(detail, ErrorInfo) and (denial := _DENIALS_BY_REASON.get(detail.reason)):
            if _MISSING_QUOTA_PROJECT_TEXT in raw_message:
                denial = _MISSING_QUOTA_PROJECT
            consumer_match = re.fullmatch(r"projects/([a-z0-9.:-]+)", detail.metadata.get("consumer", ""))
            violation_match = re.fullmatch(r"[\w-]{1,200}", detail.metadata.get("uid", ""))
            return ApiFailure(
                denial.kind,
                detail.reason,
                consumer_project=consumer_match and consumer_match[1],
                denial=denial,
                violation_id=violation_match and violation_match[0],
            )
    # Any other error may quote the event, so only the start of its message is matched.
    is_denied = isinstance(error, exceptions.PermissionDenied | exceptions.FailedPrecondition)
    find_match = re.search if is_denied else re.match
    for reason, denial in _DENIALS_BY_REASON.items():
        if denial.message_regex and find_match(denial.message_regex, raw_message):
            return ApiFailure(denial.kind, reason, denial=denial)
    return None


def _find_network_cause(error: exceptions.GoogleAPICallError) -> str | None:
    """Return the cause of `error` if it is a network error."""
    raw_message = str(error.message)
    if isinstance(error, exceptions.ServiceUnavailable) and (match := _CONNECTION_ERROR_PATTERN.match(raw_message)):
        return mask_credentials(raw_message[match.end() :]) or match[0]
    match = _NETWORK_ERROR_PATTERN.search(raw_message)
    return match and match[0]


def classify_error(error: exceptions.GoogleAPICallError) -> ApiFailure:
    if failure := _classify_denial(error):
        return failure
    raw_message = str(error.message)
    status = error.grpc_status_code.name if error.grpc_status_code else "ERROR"
    network_cause = _find_network_cause(error)
    message = f"{status}: {' '.join((network_cause or mask_error(raw_message)).split())[:500]}"
    if isinstance(error, exceptions.PermissionDenied):
        return ApiFailure("permission_denied", message)
    if isinstance(error, exceptions.Unauthenticated):
        return ApiFailure("unauthenticated", message)
    if isinstance(error, exceptions.ServiceUnavailable) and _TOKEN_FETCH_FAILED_TEXT in raw_message:
        if _INVALID_GRANT_PATTERN.search(raw_message):
            return ApiFailure("unauthenticated", "the credentials have expired or were revoked")
        # A DNS error in this message is about the token server, so it must not cause a fallback to another region.
        return ApiFailure("retryable", "no access token could be fetched")
    if isinstance(error, exceptions.ServiceUnavailable) and _UNKNOWN_HOST_PATTERN.search(raw_message):
        return ApiFailure("endpoint_unavailable", "has no DNS record", should_fall_back=True)
    if isinstance(error, exceptions.ServiceUnavailable) and _CERTIFICATE_MISMATCH_PATTERN.search(raw_message):
        # Private Google Access resolves a regional endpoint to a front end that does not serve it.
        return ApiFailure("endpoint_unavailable", "has a certificate for another host name", should_fall_back=True)
    if _REDIRECT_PATTERN.search(raw_message) and _is_retryable(error):
        return ApiFailure("endpoint_unavailable", "responds with a redirect", should_fall_back=True)
    if isinstance(error, exceptions.MethodNotImplemented):
        return ApiFailure("endpoint_unavailable", "does not serve the Data Lineage API")
    is_throttled = isinstance(error, exceptions.ResourceExhausted)
    if not _is_retryable(error) or (is_throttled and "larger than max" in raw_message):
        return ApiFailure("rejected", message, status=status)
    retry_delays = [
        detail.retry_delay.ToTimedelta().total_seconds() for detail in error.details if isinstance(detail, RetryInfo)
    ]
    return ApiFailure(
        "retryable",
        message,
        is_throttled=is_throttled,
        retry_after_seconds=max(retry_delays, default=None),
        is_network_error=network_cause is not None,
    )


def describe_failure(failure: ApiFailure, route: Route, endpoint: str, iam_member: str, role: str = "producer") -> str:
    """Return the cause of `failure` and its fix. If permission is denied, the fix grants `role` to `iam_member`."""
    if failure.denial:
        return f"{route.label}: " + failure.denial.template.format(
            project=route.project,
            consumer=failure.consumer_project or route.project,
            location=route.location,
            member=iam_member,
            violation_id=f" (id {failure.violation_id})" if failure.violation_id else "",
        )
    if failure.kind == "permission_denied":
        return f"{route.label}: {failure.message.rstrip('.')}. Run: {format_grant_command(route, iam_member, role)}"
    if failure.kind == "unauthenticated":
        return f"{route.label}: {failure.message.rstrip('.')}. {LOGIN_HINT}"
    if failure.kind == "endpoint_unavailable":
        fix = f"Check --location, --endpoint and this machine's DNS.{_suggest_endpoint(endpoint, route)}"
        return f"{route.label}: {endpoint} {failure.message}. {fix}"
    if failure.is_network_error:
        fix = f"Check the network, the proxy and --endpoint.{_suggest_endpoint(endpoint, route)}"
        return f"{endpoint}: {failure.message.rstrip('.')}. {fix}"
    return f"{endpoint}: {failure.message}"


def format_grant_command(route: Route, iam_member: str, role: str) -> str:
    """Return the command that grants the Data Lineage `role` to `iam_member` in the project of `route`."""
    return (
        f"gcloud projects add-iam-policy-binding {route.project} --member={iam_member} --role=roles/datalineage.{role}"
    )


def _suggest_endpoint(failed_endpoint: str, route: Route) -> str:
    """Return a sentence with the `--endpoint` that avoids `failed_endpoint`, or "" if there is none."""
    if endpoints.is_regional_endpoint(failed_endpoint):
        return (
            " Private Google Access does not reach regional endpoints. "
            f"To use the global one, set --endpoint {endpoints.GLOBAL_ENDPOINT}"
        )
    later_endpoints = route.urls[route.urls.index(failed_endpoint) + 1 :]
    return f" To skip this endpoint, set --endpoint {later_endpoints[0]}" if later_endpoints else ""


def build_send_result(failure: ApiFailure, route: Route, endpoint: str, iam_member: str) -> SendResult:
    """Convert `failure` to a result that rejects the message, retries it or suspends `route`."""
    if failure.kind == "rejected":
        return SendResult("rejected", failure.message)
    reason = describe_failure(failure, route, endpoint, iam_member)
    if failure.kind == "retryable":
        return SendResult("throttled" if failure.is_throttled else "retry", reason, failure.retry_after_seconds)
    return SendResult("stop", reason)
