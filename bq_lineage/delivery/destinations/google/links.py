"""Express the edges of an event as Data Lineage API links, which name their ends by fully qualified name (FQN)."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from hashlib import blake2b
from typing import Any, NamedTuple

from google.cloud import datacatalog_lineage_v1 as api

from bq_lineage import names
from bq_lineage.delivery.edges import iter_column_edges
from bq_lineage.delivery.message import encode_json
from bq_lineage.model import Dataset, Event

SUPPORTS_COLUMN_LINKS = hasattr(api, "DependencyInfo")
"""False before google-cloud-datacatalog-lineage 0.7. Airflow environments pin older versions."""
MAX_LINKS_PER_CALL = 100
MAX_FIELD_DEPTH = 20
MAX_FIELD_NAME_LENGTH = 500

_RESERVED_CHARACTER_PATTERN = re.compile(r"[:.\s`]")
_FQN_PREFIX_BY_SCHEME = {"gs": "gcs", "s3": "s3", "s3a": "s3", "s3n": "s3"}


class ColumnLink(NamedTuple):
    source_fqn: str
    source_path: tuple[str, ...]
    target_fqn: str
    target_path: tuple[str, ...]
    is_exact_copy: bool


def format_fqn(namespace: str, name: str) -> str | None:
    """Return the FQN of a dataset from `normalize_dataset_name`, or None if the mapping of `namespace` is unknown.

    >>> format_fqn("bigquery", "example.com:acme.shop.order lines")
    'bigquery:`example.com:acme`.shop.`order lines`'
    """
    if namespace == "custom":
        return f"custom:{name}"
    scheme, _, bucket = namespace.partition("://")
    segments: Sequence[str]
    if namespace == names.BIGQUERY_NAMESPACE:
        prefix, segments = namespace, names.split_table_name(Dataset(namespace, name))
    elif scheme in _FQN_PREFIX_BY_SCHEME:
        prefix, segments = _FQN_PREFIX_BY_SCHEME[scheme], (bucket, name.strip("/"))
    else:
        return None
    return f"{prefix}:{'.'.join(_escape_segment(segment) for segment in segments if segment)}"


def _escape_segment(segment: str) -> str:
    return f"`{segment.replace('`', '``')}`" if _RESERVED_CHARACTER_PATTERN.search(segment) else segment


def list_column_links(event: Event) -> list[ColumnLink]:
    """Return the sorted column links of `event`, whose dataset names must be normalized.

    A path that is too deep for the API is replaced with its deepest allowed ancestor.
    """
    is_exact_by_link: dict[tuple[str, tuple[str, ...], str, tuple[str, ...]], bool] = {}
    for input_field, output, column_name in iter_column_edges(event):
        source_fqn = format_fqn(input_field["namespace"], input_field["name"])
        target_fqn = format_fqn(*output)
        source_path = tuple(input_field["field"].split("."))
        target_path = tuple(column_name.split("."))
        has_valid_names = all(0 < len(name) <= MAX_FIELD_NAME_LENGTH for name in source_path + target_path)
        if source_fqn and target_fqn and has_valid_names:
            key = source_fqn, source_path[:MAX_FIELD_DEPTH], target_fqn, target_path[:MAX_FIELD_DEPTH]
            is_exact = _is_identity(input_field) and max(len(source_path), len(target_path)) <= MAX_FIELD_DEPTH
            is_exact_by_link[key] = is_exact and is_exact_by_link.get(key, True)
    return sorted(ColumnLink(*key, is_exact) for key, is_exact in is_exact_by_link.items())


def _is_identity(input_field: dict[str, Any]) -> bool:
    transformations = input_field.get("transformations") or ()
    return bool(transformations) and all(
        transformation.get("subtype") == "IDENTITY" and not transformation.get("masking")
        for transformation in transformations
    )


def build_lineage_events(run_name: str, links: Sequence[ColumnLink], event_time: Any) -> Iterator[Any]:
    """Yield protobuf LineageEvents under `run_name` that contain `links`.

    Each is named after its links, so it cannot be stored twice even after the API has forgotten its request id.
    """
    timestamp = datetime.now(UTC)
    with suppress(TypeError, ValueError):
        timestamp = datetime.fromisoformat(event_time)
    for start in range(0, len(links), MAX_LINKS_PER_CALL):
        chunk = links[start : start + MAX_LINKS_PER_CALL]
        digest = blake2b(encode_json([list(link) for link in chunk]), digest_size=16).hexdigest()
        lineage_event = api.LineageEvent.pb()(
            name=f"{run_name}/lineageEvents/columns-{digest}", links=[_convert_link(link) for link in chunk]
        )
        lineage_event.start_time.FromDatetime(timestamp)
        lineage_event.end_time.FromDatetime(timestamp)
        yield lineage_event


def _convert_link(link: ColumnLink) -> dict[str, Any]:
    return {
        "source": {"fully_qualified_name": link.source_fqn, "field": link.source_path},
        "target": {"fully_qualified_name": link.target_fqn, "field": link.target_path},
        "dependency_info": {"dependency_type": "EXACT_COPY" if link.is_exact_copy else "OTHER"},
    }
