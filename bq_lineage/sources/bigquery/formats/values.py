"""Parse timestamps, tables and labels in each format that BigQuery's tools write. Errors never quote the value."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from pydantic import ValidationError

from bq_lineage import names
from bq_lineage.json_utils import get_first_field_error
from bq_lineage.model import Dataset, Tags

BQ_DEFAULT_MAX_ROWS = 100
"""`bq query` silently truncates its output here unless --max_rows is set."""

_TABLE_PATH_PATTERN = re.compile(r"projects/([^/]+)/datasets/([^/]+)/(?:tables|models)/(.+)")
_LOCATION_PATTERN = re.compile(r"\s*(?:region-)?([A-Za-z0-9-]+)\s*")
_DATASET_REFERENCE_PATTERN = re.compile(r"projects/([^/]+)/datasets/([^/]+)|(?:(.+)[.:])?(\w+)")


def format_row_limit_warning(file_name: str, content: str) -> str:
    """Return the warning for a file of exactly `BQ_DEFAULT_MAX_ROWS` rows. `content` is what the rows describe."""
    return (
        f"{file_name} has exactly {BQ_DEFAULT_MAX_ROWS} rows, which is the default limit of `bq query`, so {content} "
        "may be missing. Export it with --max_rows."
    )


def describe_record_error(error: ValueError) -> str:
    """Return the message for `error`. For a validation error, it names the path of the first invalid field."""
    if not isinstance(error, ValidationError):
        return str(error)
    field_error = get_first_field_error(error, max_path_length=8)
    path = field_error.path or "the record"
    return f"{path} is missing" if field_error.type == "missing" else f"{path}: {field_error.message}"


def parse_timestamp(value: Any) -> datetime | None:
    """Parse ISO or SQL text, which defaults to UTC, or a Unix time, whose unit is inferred from its magnitude.

    >>> parse_timestamp("2026-03-01 04:05:06.5 UTC") == parse_timestamp("1772337906500")
    True
    >>> parse_timestamp("1772337906500") == parse_timestamp(1.7723379065e9)
    True
    """
    if value is None or value == "":
        return None
    try:
        if isinstance(value, dict):  # the Node.js client's BigQueryTimestamp
            value = value["value"]
        if isinstance(value, str) and ":" in value:
            timestamp = datetime.fromisoformat(value.removesuffix("UTC").strip())
            return timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
        ticks = float(value)
        if ticks == 0:  # protobuf's value for an unset timestamp
            return None
        if ticks > 1e9:
            ticks_per_second = 1 if ticks < 1e11 else 1e3 if ticks < 1e14 else 1e6 if ticks < 1e17 else 1e9
            return datetime.fromtimestamp(ticks / ticks_per_second, UTC)
    except (ValueError, TypeError, KeyError, OverflowError, OSError):
        pass
    raise ValueError("not a timestamp such as 2026-03-01 04:05:06 UTC")


@functools.lru_cache(maxsize=2**13)
def _build_table(project: object, dataset: object, name: object) -> Dataset | None:
    """Return the table, or None if all parts are empty. Raises TypeError if only some parts are valid."""
    if project and dataset and name and isinstance(project, str) and isinstance(dataset, str) and isinstance(name, str):
        return names.make_table_dataset(project, dataset, name)
    if project or dataset or name:
        raise TypeError
    return None


def parse_table(value: Any) -> Dataset | None:
    """Parse a table or model reference. Return None for an empty one, which SQL and protobuf write for no table."""
    try:
        if isinstance(value, dict):
            if "datasetId" in value:
                table_id = value.get("tableId") or value.get("modelId")
                return _build_table(value["projectId"], value["datasetId"], table_id)
            return _build_table(value.get("project_id"), value.get("dataset_id"), value.get("table_id"))
        if not value:
            return None
        if match := _TABLE_PATH_PATTERN.fullmatch(value):
            return _build_table(*match.groups())
    except (TypeError, KeyError):
        pass
    raise ValueError("not a table reference with a project, a dataset and a table")


def _parse_datasets(parse_item: Callable[[Any], Dataset | None], value: Any) -> tuple[Dataset, ...]:
    if not value:
        return ()
    return tuple(dict.fromkeys(filter(None, map(parse_item, value if isinstance(value, list) else [value]))))


def _parse_file(uri: Any) -> Dataset:
    if not isinstance(uri, str) or "://" not in uri:
        raise ValueError("not a URI")
    return names.make_file_dataset(uri)


def parse_tables(value: Any) -> tuple[Dataset, ...]:
    """Parse one table reference or a list of them, removing duplicates."""
    return _parse_datasets(parse_table, value)


def parse_files(value: Any) -> tuple[Dataset, ...]:
    """Parse one URI or a list of them, removing duplicates."""
    return _parse_datasets(_parse_file, value)


def parse_location(value: Any) -> str | None:
    """Parse a location. A `region-` prefix is accepted, because the export query also spells the region that way."""
    if not value:
        return None
    if not isinstance(value, str) or not (match := _LOCATION_PATTERN.fullmatch(value)):
        raise ValueError("not a location such as US or europe-west1")
    return match[1]


def parse_dataset_reference(value: Any) -> tuple[str | None, str] | None:
    """Parse a dataset reference into `(project, dataset_id)`. The project is None if `value` omits it."""
    if isinstance(value, dict):
        value = ".".join(str(value[key]) for key in ("projectId", "datasetId") if value.get(key))
    if not value:
        return None
    if not isinstance(value, str) or not (match := _DATASET_REFERENCE_PATTERN.fullmatch(value)):
        raise ValueError("not a dataset reference")
    return match[1] or match[3], match[2] or match[4]


def parse_labels(value: Any) -> Tags:
    """Parse a map, or SQL's list of key-value structs, into sorted pairs."""
    if not value:
        return ()
    try:
        pairs = value.items() if isinstance(value, dict) else [(label["key"], label.get("value")) for label in value]
        return tuple(sorted([(str(key), str(label_value or "")) for key, label_value in pairs]))
    except (TypeError, KeyError):
        raise ValueError("not a map or a list of key-value pairs") from None


def parse_external_tables(value: Any) -> tuple[tuple[str, tuple[Dataset, ...]], ...]:
    """Parse a query's temporary external tables, which are a map by name or, in audit logs, a list."""
    if not value:
        return ()
    try:
        pairs = value.items() if isinstance(value, dict) else [(definition["name"], definition) for definition in value]
        return tuple(sorted((str(name), parse_files(definition.get("sourceUris"))) for name, definition in pairs))
    except (TypeError, KeyError, AttributeError):
        raise ValueError("not a map or a list of table definitions") from None
