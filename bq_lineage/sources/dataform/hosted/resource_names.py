"""Extract the name of a hosted repository or invocation from an argument or a completion log entry."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bq_lineage.errors import InputFileError
from bq_lineage.json_utils import MAX_ENVELOPE_DEPTH, unwrap_envelope
from bq_lineage.sources.files import StrPath, get_display_name, peek_text

MAX_LOG_ENTRY_BYTES = 2**18
"""The maximum size of a file with a completion log entry. A typical entry has about 1 KB."""

_COMPLETION_LOG_NAME = re.compile(r'"logName": *+"[^"]{0,400}workflow_invocation_completion"')
# The client library does not escape names in the URL, so each segment is restricted to the characters of a valid id.
_ID_PATTERN = r"\w[\w.:-]{0,254}"
_RESOURCE_NAME = re.compile(
    rf"(?:(?:https:)?//dataform\.googleapis\.com/(?:v1(?:beta1)?/)?|/)?projects/(?P<project>{_ID_PATTERN})"
    rf"/locations/(?P<location>{_ID_PATTERN})/repositories/(?P<repository>{_ID_PATTERN})"
    rf"(?:/workflowInvocations/(?P<id>{_ID_PATTERN}))?/?",
    re.ASCII,
)
_CONSOLE_URL = re.compile(
    rf"https://console\.[\w.]+/bigquery/dataform/locations/(?P<location>{_ID_PATTERN})"
    rf"/repositories/(?P<repository>{_ID_PATTERN})(?:/workflows/(?P<id>{_ID_PATTERN}))?"
    rf"[\w/;=-]*\?(?:[^&#]*&)*?project=(?P<project>{_ID_PATTERN})(?:[&#].*)?",
    re.ASCII,
)


def parse_resource_name(text: str) -> str | None:
    """Return the canonical repository or invocation name for `text`, a resource name or console URL, or else None.

    >>> parse_resource_name("//dataform.googleapis.com/projects/acme/locations/europe-west1/repositories/shop/")
    'projects/acme/locations/europe-west1/repositories/shop'
    """
    match = _RESOURCE_NAME.fullmatch(text.strip()) or _CONSOLE_URL.fullmatch(text.strip())
    if match is None:
        return None
    name = f"projects/{match['project']}/locations/{match['location'].lower()}/repositories/{match['repository']}"
    return f"{name}/workflowInvocations/{match['id']}" if match["id"] else name


def format_workflow_name(project: str, repository_id: str) -> str:
    """Return the OpenLineage job name of a repository's invocations.

    `repository_id` is normalized like a BigQuery label, so that stored jobs yield the same name as the Dataform API.
    """
    return f"{project}.{repository_id.lower()[:63]}"


def read_invocation_name(path: StrPath) -> str | None:
    """Return the invocation name in the completion log entry at `path`, or None if the file contains no such entry.

    The entry may be wrapped in a Pub/Sub message or a CloudEvent.
    """
    text = peek_text(path, MAX_LOG_ENTRY_BYTES + 1)
    file_name = get_display_name(path)
    document = _try_parse_json(text) if len(text) <= MAX_LOG_ENTRY_BYTES else None
    if document is None and _COMPLETION_LOG_NAME.search(text):
        raise InputFileError(
            file_name,
            f"contains a completion log entry, but is not one JSON value of up to {MAX_LOG_ENTRY_BYTES >> 10} KiB. "
            "Pass a single, unmodified entry.",
        )
    names = {_extract_invocation_name(entry, file_name) for entry in _find_completion_entries(document, 0)}
    if len(names) > 1:
        raise InputFileError(
            file_name, f"refers to {len(names)} invocations. Pass one invocation, or their repository with --since."
        )
    return names.pop() if names else None


def _try_parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _find_completion_entries(value: Any, depth: int) -> Iterator[dict[str, Any]]:
    """Yield the completion log entries in `value`, which is inside `depth` envelopes."""
    if depth > MAX_ENVELOPE_DEPTH:
        return
    payloads: list[Any] = []
    if isinstance(value, list):  # the output of `gcloud logging read` and `gcloud pubsub subscriptions pull`
        payloads = value
    elif isinstance(value, dict):
        if "workflow_invocation_completion" in str(value.get("logName")):
            yield value
        try:
            payloads = unwrap_envelope(value) or []
        except ValueError:
            return
    for payload in payloads:
        yield from _find_completion_entries(payload, depth + 1)


def _extract_invocation_name(entry: dict[str, Any], file_name: str) -> str:
    try:
        labels = entry["resource"]["labels"]
        # `logName` contains the project id, whereas the `resource_container` label contains the project number.
        segments = {
            "projects": entry["logName"].split("/")[1],
            "locations": labels["location"],
            "repositories": labels["repository_id"],
            "workflowInvocations": entry["jsonPayload"]["workflowInvocationId"],
        }
        name = parse_resource_name("/".join(map("/".join, segments.items())))
    except (LookupError, TypeError, AttributeError):
        name = None
    if name is None or "/workflowInvocations/" not in name:
        raise InputFileError(
            file_name,
            "the completion log entry has a missing or invalid location, repository_id or workflowInvocationId. "
            "Pass the complete entry from Cloud Logging.",
        )
    return name
