"""Translate the exceptions of Google's REST clients into errors that name the resource, the cause and the fix."""

from typing import NamedTuple

from bq_lineage.credentials import LOGIN_HINT
from bq_lineage.errors import LineageError


class GoogleService(NamedTuple):
    """The names that error messages use for one Google API."""

    display_name: str
    """For example, `BigQuery`."""
    api_name: str
    """The argument of `gcloud services enable`."""
    reader_role: str
    """The IAM role that grants read access."""
    not_found_hint: str = "Check the name."


class InaccessibleResourceError(LineageError):
    """One resource cannot be read. Other resources of the same service may still be readable."""


class ResourceNotFoundError(InaccessibleResourceError):
    """The resource does not exist."""


class PermissionDeniedError(InaccessibleResourceError):
    """The caller lacks permission to read the resource."""


class InvalidRequestError(LineageError):
    """The service rejected the request with HTTP 400."""


def translate_google_error(
    error: Exception, service: GoogleService, resource: str, project: str, *, quota_project: str | None = None
) -> LineageError:
    """Return the `LineageError` to raise for `error`, which a call to `service` raised.

    Args:
        error: An exception from google-api-core, google-auth or the HTTP transport.
        service: The API that was called.
        resource: What the call was reading, such as `table p.d.t`.
        project: The project that contains `resource`.
        quota_project: The project that is charged for the call. Defaults to `project`.
    """
    # Imported here because Google's libraries are slow to import, and most commands never call an API.
    from google.api_core import exceptions
    from google.auth.exceptions import GoogleAuthError

    def describe_cause(cause: BaseException | None) -> str:
        return f"HTTP {cause.code}" if isinstance(cause, exceptions.GoogleAPICallError) else type(cause).__name__

    prefix = f"Cannot read {resource}"
    api = f"the {service.display_name} API"
    if isinstance(error, exceptions.Unauthorized | GoogleAuthError):
        return LineageError(f"{prefix}: Google did not accept the credentials. {LOGIN_HINT}")
    if isinstance(error, exceptions.NotFound):
        return ResourceNotFoundError(f"{prefix}: not found. {service.not_found_hint}")
    if isinstance(error, exceptions.RetryError):
        cause = describe_cause(error.cause)
        return LineageError(f"{prefix}: {api} kept failing ({cause}) until the retry timeout. Try again later.")

    error_type = InvalidRequestError if isinstance(error, exceptions.BadRequest) else LineageError
    if isinstance(error, exceptions.GoogleAPICallError):
        details = [detail for detail in (*error.errors, *error.details) if isinstance(detail, dict)]
        metadata_by_reason = {detail.get("reason"): detail.get("metadata", {}) for detail in details}
        if metadata_by_reason.keys() & {"accessNotConfigured", "SERVICE_DISABLED"}:
            # The API must be enabled in the project that is charged for the call, which may not contain the resource.
            consumer = metadata_by_reason.get("SERVICE_DISABLED", {}).get("consumer") or quota_project or project
            command = f"gcloud services enable {service.api_name} --project {consumer.removeprefix('projects/')}"
            return LineageError(f"{prefix}: {api} is disabled. Run `{command}`.")
        if isinstance(error, exceptions.Forbidden) and "quotaExceeded" not in metadata_by_reason:
            return PermissionDeniedError(
                f"{prefix}: permission denied. Grant {service.reader_role} on project {project}."
            )
        if error.errors:  # Without a structured error, the message may be a proxy's HTML page.
            return error_type(f"{prefix}: {api} returned HTTP {error.code}: {error.message}")
    return error_type(
        f"{prefix}: the call to {api} failed ({describe_cause(error)}). "
        "Check the resource name, the location, the network and any proxy."
    )
