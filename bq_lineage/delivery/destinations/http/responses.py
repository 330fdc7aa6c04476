"""Convert an HTTP response, or a request error, to a `SendResult` for each event in the request."""

import re
import ssl
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from http.client import responses as reason_phrases
from itertools import islice
from typing import Any, NamedTuple

import orjson

from bq_lineage.delivery.destinations.http.error_body import iter_error_reasons
from bq_lineage.delivery.protocol import ACCEPTED, SendResult
from bq_lineage.masking import mask_error
from bq_lineage.masking.credentials import mask_values

UNKNOWN_PATH_STATUSES = (404, 405)
INVALID_CONTENT_STATUSES = (400, 409, 413, 422)
"""The statuses that reject the events. Any other 4xx status is a setup error, which leaves them in the outbox."""

_MAX_RETRY_AFTER_SECONDS = 3600
_MAX_HTML_SEARCH_BYTES = 2**16
_MAX_ERROR_BODY_BYTES = 8192
_MAX_MESSAGE_CHARACTERS = 300
_MAX_REASON_COUNT = 4
_MAX_CAUSE_DEPTH = 10
_UUID7_ERROR_PATTERN = re.compile(r"UUID ?(?:v|version )?7", re.IGNORECASE)
_HTML_TAG_PATTERN = re.compile(rb"<(?:!doctype html|html|head|body|form|script|meta)\b", re.IGNORECASE)
_TLS_SETUP_ERROR_PATTERN = re.compile(r"CERTIFICATE|WRONG_VERSION_NUMBER|UNKNOWN_CA|RECORD_LAYER_FAILURE")


class HttpResponse(NamedTuple):
    url: str
    """The request URL, without credentials."""
    status: int
    headers: Mapping[str, str]
    body: bytes
    secrets: Sequence[str]
    """The credentials in the request, which the response may echo."""


def classify_response(response: HttpResponse, event_count: int, retry_statuses: frozenset[int]) -> list[SendResult]:
    """Return a result for each of the `event_count` events in the request."""
    if 200 <= response.status < 300 and not _is_html_page(response.body):
        return _classify_success_response(response, event_count)
    return [_classify_error_response(response, retry_statuses)] * event_count


def _is_html_page(body: bytes) -> bool:
    """Detect HTML from `body`. Content-Type is unreliable, because some frameworks label all text as HTML."""
    starts_with_tag = body.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"<"
    return starts_with_tag and _HTML_TAG_PATTERN.search(body, 0, _MAX_HTML_SEARCH_BYTES) is not None


def _classify_success_response(response: HttpResponse, event_count: int) -> list[SendResult]:
    """Apply the `failed_events` of a 2xx response. If that list is incomplete, the unlisted events are retried."""
    body = _parse_json_object(response.body)
    ambiguous_result = SendResult(
        "retry", f"HTTP {response.status}, but the response does not identify the accepted events"
    )
    if body is None:
        is_truncated_json = event_count > 1 and response.body.lstrip()[:1] == b"{"
        return [ambiguous_result if is_truncated_json else ACCEPTED] * event_count
    failed_events = body.get("failed_events") or []
    failures_by_index: dict[int, SendResult] = {}
    for entry in failed_events if isinstance(failed_events, list) else ():
        if isinstance(entry, dict) and type(entry.get("index")) is int and 0 <= entry["index"] < event_count:
            reason = _sanitize_message(entry.get("reason"), response) or "the backend returned no reason"
            if entry.get("retriable") in (True, "true"):
                failures_by_index[entry["index"]] = SendResult("retry", reason, _parse_retry_after(response))
            else:
                failures_by_index[entry["index"]] = SendResult("rejected", _add_rejection_hint(reason))
    summary = body.get("summary")
    failed_count = summary.get("failed") if isinstance(summary, dict) else None
    lists_all_failures = (
        isinstance(failed_events, list)
        and len(failures_by_index) == len(failed_events) >= (failed_count if isinstance(failed_count, int) else 0)
        and (failures_by_index or body.get("status") != "partial_success")
    )
    default_result = ACCEPTED if lists_all_failures else ambiguous_result
    return [failures_by_index.get(index, default_result) for index in range(event_count)]


def _classify_error_response(response: HttpResponse, retry_statuses: frozenset[int]) -> SendResult:
    status = response.status
    status_line = f"HTTP {status} {reason_phrases.get(status, '')}".strip()
    if status < 300:
        description = "an HTML page"
        hint = "It may be a login page: check the URL and the credentials."
    elif status < 400:
        location = re.split(r"[?#;]", response.headers.get("Location", ""))[0]
        description = f"{status_line}, a redirect to {_sanitize_message(location, response) or 'an unspecified URL'}"
        hint = "Redirects are not followed. Use the final URL or, if it is a login page, add credentials."
    else:
        message = _extract_error_message(response)
        description = f"{status_line}: {message}" if message else status_line
        if status in retry_statuses:
            return SendResult("throttled" if status == 429 else "retry", description, _parse_retry_after(response))
        if status in INVALID_CONTENT_STATUSES:
            return SendResult("rejected", _add_rejection_hint(description))
        if status in (401, 403):
            hint = "Set valid credentials for this URL in the OpenLineage config or in --to."
        elif status == 407:
            hint = "Add the proxy's user name and password to HTTP_PROXY or HTTPS_PROXY."
        elif status in UNKNOWN_PATH_STATUSES:
            hint = "Check the URL: it must be the backend's base URL or its full endpoint URL."
        else:
            hint = "Check the backend and its settings."
    return SendResult("stop", f"{response.url}: returned {description.rstrip('.')}. {hint}")


def _parse_json_object(body: bytes) -> dict[str, Any] | None:
    with suppress(orjson.JSONDecodeError):
        if body and isinstance(value := orjson.loads(body), dict):
            return value
    return None


def _extract_error_message(response: HttpResponse) -> str:
    """Return the masked error message in the body of `response`, or an empty string."""
    value: Any = _parse_json_object(response.body)
    if value is None:
        if _is_html_page(response.body):
            return ""
        return _sanitize_message(response.body[:_MAX_ERROR_BODY_BYTES].decode(errors="replace"), response)
    # Each message is masked separately, because masking removes everything after a prefix such as `Invalid request:`.
    reasons = (
        ": ".join(filter(None, (mask_values(field_path, response.secrets), _sanitize_message(message, response))))
        for message, field_path in islice(iter_error_reasons(value), _MAX_REASON_COUNT)
    )
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def _add_rejection_hint(reason: str) -> str:
    """Return `reason`, followed by the option that resolves it if the server requires UUIDv7 run ids."""
    if not _UUID7_ERROR_PATTERN.search(reason):
        return reason
    hint = "Pass --run-id-version 7, or run_id_version=7 in Python."
    if "parent" in reason and not re.search(r"(?<![\w.])run\.runId", reason):
        hint += " A parent run from OPENLINEAGE_CONTEXT or OPENLINEAGE_PARENT_ID must have a UUIDv7 too."
    return f"{reason.rstrip('.')}. {hint}"


def _sanitize_message(text: Any, response: HttpResponse) -> str:
    """Return `text` as one short printable line, with data values and the request's credentials masked."""
    if not isinstance(text, str):
        return ""
    line = " ".join(mask_error(mask_values(text, response.secrets)).split())
    return "".join(filter(str.isprintable, line[:_MAX_MESSAGE_CHARACTERS]))


def _parse_retry_after(response: HttpResponse) -> float | None:
    """Return the Retry-After header in seconds. A date is relative to the server's Date header, if there is one."""
    header = response.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header):
        return min(float(header), _MAX_RETRY_AFTER_SECONDS)
    with suppress(ValueError, OverflowError):
        if retry_date := parsedate_tz(header):
            server_date = parsedate_tz(response.headers.get("Date", ""))
            now = mktime_tz(server_date) if server_date else time.time()
            return min(max(0, mktime_tz(retry_date) - now), _MAX_RETRY_AFTER_SECONDS)
    return None


def classify_request_error(error: BaseException, label: str, retry_prefix: str = "") -> SendResult:
    """Return the result of a request that received no response.

    Only the root cause is reported, because the libraries' messages contain full URLs with their credentials.
    The reason of a `stop` result starts with `label`, and that of a `retry` result with `retry_prefix`.
    """
    causes = list(_iter_causes(error))
    for cause in causes:
        if isinstance(cause, ssl.SSLError):
            reason = getattr(cause, "reason", None) or ""
            if _TLS_SETUP_ERROR_PATTERN.search(reason):
                detail = getattr(cause, "verify_message", None) or reason.lower().replace("_", " ")
                return SendResult(
                    "stop",
                    f"{label}: TLS failed: {detail.rstrip('.')}. Check the URL's scheme and host. For a private CA, "
                    "set REQUESTS_CA_BUNDLE. For a client certificate, set `sslContext` in the OpenLineage config.",
                )
        if tunnel_match := re.match(r"Tunnel connection failed: (40[37])", str(cause)):
            return SendResult(
                "stop", f"{label}: the proxy returned HTTP {tunnel_match[1]}. Check HTTPS_PROXY and NO_PROXY."
            )
    root_cause = causes[-1]
    if isinstance(root_cause, TimeoutError):
        description = "timed out"
    else:
        description = getattr(root_cause, "strerror", None) or type(root_cause).__name__
    is_proxy_error = any(type(cause).__name__ == "ProxyError" for cause in causes)
    return SendResult("retry", f"{retry_prefix}{'proxy: ' if is_proxy_error else ''}{description}")


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and then its chain of causes."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return
        yield error
        wrapped_error = next((argument for argument in error.args if isinstance(argument, BaseException)), None)
        error = error.__cause__ or wrapped_error or error.__context__
