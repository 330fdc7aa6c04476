"""Adapt an event to the Data Lineage API's rules for dataset names and its limits on depth, size and link count.

Facets may be dropped, but table edges never are: an event that is still too large is split into several requests.
"""

import re
import uuid
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

from bq_lineage.delivery.destinations.google.wire import NestingTooDeepError, serialize_event, serialize_request
from bq_lineage.delivery.edges import get_own_facet
from bq_lineage.delivery.message import encode_json
from bq_lineage.model import Event

MAX_REQUEST_BYTES = 5_000_000
MAX_LINK_COUNT = 1000
MAX_NAME_LENGTH = 4000
MAX_DISPLAY_NAME_LENGTH = 200

_MAX_EVENT_BYTES = MAX_REQUEST_BYTES - 1000
"""The request limit, minus a margin for the request's other fields."""
_FACET_WRAPPER_BYTES = 40
"""The size of the nesting that `_drop_oversized_facets` adds to a facet to measure it."""
_SUPPORTED_NAMESPACE_PATTERN = re.compile(
    r"custom|file|pubsub|dataproc_metastore|arn:aws:glue:.+|(gs|s3[an]?|abfss|wasbs|mysql|postgres|oracle|db2|snowflake"
    r"|redshift|trino|cassandra|kafka|hdfs|dbfs|awsathena|azurecosmos|azurekusto)://.+"
)
_BIGQUERY_NAME_PATTERN = re.compile(r"(?:[^:\s]+:)?[^.:\s]+\.[^.:\s]+(?:\.[^.]+)?")
"""Google lists no mapping for a name with four parts, such as that of a Lakehouse table."""
_INVALID_DISPLAY_CHARACTER_PATTERN = re.compile(r"[^\w \-:&.]")
_CONSOLE_FACETS = {"externalQuery", "parent", "jobType", "gcp_lineage", "gcp_bq_pipelines_job", "gcp_bq_pipelines_run"}
"""The facets from which the Google Cloud console builds its links and labels. They are dropped last."""


class UnsendableEventError(Exception):
    """The API rejects the event or its column links, even with its facets dropped and its datasets split."""


def build_requests(event: Event, parent: str, request_id: str) -> list[bytes]:
    """Return the serialized requests that send `event` to the resource `parent`. The names in `event` are modified."""
    try:
        if not event["run"]["runId"]:
            raise KeyError
        _normalize_names(event)
        _normalize_gcp_lineage_facet(event, parent)
        parts = list(_fit_to_limits(event))
    except (AttributeError, KeyError, TypeError):
        raise UnsendableEventError(
            "The Data Lineage API accepts only run events with a runId, a job, and a name for each dataset."
        ) from None
    except NestingTooDeepError:
        raise UnsendableEventError("The event exceeds the nesting limit of the Data Lineage API.") from None
    if len(parts) == 1:
        return [serialize_request(parent, parts[0][1], request_id)]
    return [serialize_request(parent, serialized, _derive_part_id(request_id, part)) for part, serialized in parts]


def _derive_part_id(request_id: str, part: Event) -> str:
    """Derive a request id from the datasets in `part`, because a rerun with other facets may split differently."""
    dataset_names = [
        [(dataset["namespace"], dataset["name"]) for dataset in part.get(key) or ()] for key in ("inputs", "outputs")
    ]
    return str(uuid.uuid5(uuid.UUID(request_id), encode_json(dataset_names).decode()))


def _list_datasets(event: Event) -> list[dict[str, Any]]:
    return [*(event.get("inputs") or ()), *(event.get("outputs") or ())]


def _normalize_names(event: Event) -> None:
    """Replace the dataset names in `event` with ones that the API accepts."""
    new_names = {}
    for dataset in _list_datasets(event):
        old_name = dataset["namespace"], dataset["name"]
        if (new_name := normalize_dataset_name(*old_name)) != old_name:
            new_names[old_name] = new_name
            dataset["namespace"], dataset["name"] = new_name
    for output in (event.get("outputs") or ()) if new_names else ():
        lineage = (output.get("facets") or {}).get("columnLineage") or {}
        source_lists = [column["inputFields"] for column in (lineage.get("fields") or {}).values()]
        for sources in [*source_lists, lineage.get("dataset") or ()]:
            for source in sources:
                old_name = source["namespace"], source["name"]
                source["namespace"], source["name"] = new_names.get(old_name, old_name)


def _normalize_gcp_lineage_facet(event: Event, parent: str) -> None:
    """Make the display name in `event` valid, and name its origin after `parent`, as a type other than CUSTOM needs."""
    facet = (event["job"].get("facets") or {}).get("gcp_lineage") or {}
    origin = facet.get("origin") or {}
    if origin.get("sourceType", "CUSTOM") != "CUSTOM" and get_own_facet(event) is not None:
        origin["name"] = parent
    if display_name := facet.get("displayName"):
        facet["displayName"] = _INVALID_DISPLAY_CHARACTER_PATTERN.sub("_", display_name)[:MAX_DISPLAY_NAME_LENGTH]


def normalize_dataset_name(namespace: str, name: str) -> tuple[str, str]:
    """Return a `(namespace, name)` that the API accepts. One unsupported name makes it reject the whole event.

    >>> normalize_dataset_name("hive://metastore:9083", "sales.orders")
    ('custom', 'hive://metastore:9083/sales.orders')
    """
    if namespace == "bigquery":
        is_supported = _BIGQUERY_NAME_PATTERN.fullmatch(name)
    else:
        is_supported = _SUPPORTED_NAMESPACE_PATTERN.fullmatch(namespace)
    # The limit applies after the API's own escaping, which can double the length of a name.
    max_length = MAX_NAME_LENGTH - 50
    if is_supported and name and _get_escaped_length(namespace + name) < max_length:
        return namespace, name
    if namespace != "custom":
        name = f"{namespace}/{name.lstrip('/')}" if "://" in namespace else f"{namespace}:{name}"
    if _get_escaped_length(name) >= max_length:
        name = f"{name[:1900]}~{blake2b(name.encode(), digest_size=8).hexdigest()}"
    return "custom", name


def _get_escaped_length(name: str) -> int:
    return len(name) + name.count("`")


def _fit_to_limits(event: Event) -> Iterator[tuple[Event, bytes]]:
    """Return the parts of `event`, each with its serialized form. Exceeding only the link limit drops no facet."""
    if _count_links(event) <= MAX_LINK_COUNT:
        try:
            if len(serialized := serialize_event(event)) <= _MAX_EVENT_BYTES:
                return iter([(event, serialized)])
        except NestingTooDeepError:
            pass
    _drop_oversized_facets(event)
    return _split_event(event)


def _count_links(event: Event) -> int:
    return len(event.get("inputs") or ()) * len(event.get("outputs") or ())


def _drop_oversized_facets(event: Event) -> None:
    """Drop the facets of `event` that are nested too deeply, then the largest ones until it fits the size limit."""
    candidates = []
    for owner in (event["run"], event["job"], *_list_datasets(event)):
        for facets in filter(None, map(owner.get, ("facets", "inputFacets", "outputFacets"))):
            for name in list(facets):
                try:
                    # The wrapper gives the facet the depth that it has in an event.
                    size_bytes = len(serialize_event({"": [{"": {name: facets[name]}}]}))
                    candidates.append((name in _CONSOLE_FACETS, size_bytes, name, facets))
                except NestingTooDeepError:
                    del facets[name]
    candidates.sort(key=lambda candidate: (candidate[0], -candidate[1]))
    excess_bytes = len(serialize_event(event)) - _MAX_EVENT_BYTES
    for is_console_facet, size_bytes, name, facets in candidates:
        if excess_bytes <= 0 or (is_console_facet and size_bytes < _MAX_EVENT_BYTES / 10):
            break
        del facets[name]
        excess_bytes -= size_bytes - _FACET_WRAPPER_BYTES


def _split_event(event: Event) -> Iterator[tuple[Event, bytes]]:
    """Split the inputs of `event`, or else its outputs, until each part is within the link and size limits."""
    has_too_many_links = _count_links(event) > MAX_LINK_COUNT
    if not has_too_many_links and len(serialized := serialize_event(event)) <= _MAX_EVENT_BYTES:
        yield event, serialized
        return
    split_key, other_key = ("inputs", "outputs") if len(event.get("inputs") or ()) > 1 else ("outputs", "inputs")
    datasets = event.get(split_key) or []
    if len(datasets) < 2:
        raise UnsendableEventError(
            f"The event exceeds the Data Lineage API's limit of {MAX_REQUEST_BYTES:,} bytes even without its facets."
        )
    part_size = max(1, MAX_LINK_COUNT // len(event[other_key])) if has_too_many_links else (len(datasets) + 1) // 2
    datasets = sorted(datasets, key=lambda dataset: (dataset["namespace"], dataset["name"]))
    for start in range(0, len(datasets), part_size):
        yield from _split_event({**event, split_key: datasets[start : start + part_size]})
