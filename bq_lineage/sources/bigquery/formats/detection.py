"""Detect the format of a stored record from its keys, and unwrap the pages and envelopes around it."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, TypeAdapter
from typing_extensions import TypedDict

from bq_lineage.json_utils import MAX_ENVELOPE_DEPTH, unwrap_envelope
from bq_lineage.model import Event
from bq_lineage.sources.bigquery.formats import values
from bq_lineage.sources.bigquery.formats.audit_log import extract_audit_fields
from bq_lineage.sources.bigquery.formats.job_fields import ParsedRecord, SkippedRecord, build_job
from bq_lineage.sources.bigquery.formats.job_resource import extract_resource_fields
from bq_lineage.sources.bigquery.formats.jobs_view import extract_row_fields, get_job_row
from bq_lineage.sources.json_records import InvalidRecord, validate_record

_Facets = dict[str, dict[str, Any]]


class _StoredJobOrDataset(TypedDict):
    namespace: str
    name: str
    facets: NotRequired[_Facets]
    inputFacets: NotRequired[_Facets]
    outputFacets: NotRequired[_Facets]


class _StoredRun(TypedDict):
    runId: str
    facets: NotRequired[_Facets]


class _StoredJobEvent(TypedDict):
    eventTime: Annotated[str, AfterValidator(values.parse_timestamp)]
    job: _StoredJobOrDataset
    inputs: NotRequired[list[_StoredJobOrDataset]]
    outputs: NotRequired[list[_StoredJobOrDataset]]


class _StoredRunEvent(_StoredJobEvent):
    eventType: Literal["START", "RUNNING", "COMPLETE", "ABORT", "FAIL", "OTHER"]
    run: _StoredRun


_JOB_EVENT_ADAPTER = TypeAdapter(_StoredJobEvent)
_RUN_EVENT_ADAPTER = TypeAdapter(_StoredRunEvent)


def parse_stored_record(
    record: dict[str, Any] | InvalidRecord, project: str | None, location: str | None, depth: int = 0
) -> Iterator[ParsedRecord | Event | InvalidRecord]:
    """Yield the job or event in `record`, or one for each item if it is a page.

    `project` and `location` are the defaults for a job that lacks them. `depth` counts the enclosing envelopes.
    """
    if isinstance(record, InvalidRecord):
        yield record
        return
    try:
        parsed = _parse_job_or_event(record, project, location)
        items = _unwrap_items(record) if parsed is None else []
    except ValueError as error:
        yield InvalidRecord(values.describe_record_error(error))
        return
    if parsed is not None:
        yield parsed
    elif depth == MAX_ENVELOPE_DEPTH:
        yield InvalidRecord(f"wrapped in more than {MAX_ENVELOPE_DEPTH} envelopes")
    else:
        for item_number, item in enumerate(items, 1):
            for parsed_item in parse_stored_record(validate_record(item), project, location, depth + 1):
                if isinstance(parsed_item, InvalidRecord) and len(items) > 1:
                    yield InvalidRecord(f"item {item_number}: {parsed_item.reason}")
                else:
                    yield parsed_item


def _parse_job_or_event(
    record: dict[str, Any], project: str | None, location: str | None
) -> ParsedRecord | Event | None:
    """Return None if `record` has none of the job or event formats."""
    if "jobReference" in record:
        return build_job(extract_resource_fields(record), project, location)
    if row := get_job_row(record):
        return build_job(extract_row_fields(row), project, location)
    if "eventTime" in record:
        return _validate_event(record)
    fields = extract_audit_fields(record)
    return fields if fields is None or isinstance(fields, SkippedRecord) else build_job(fields, project, location)


def _validate_event(record: dict[str, Any]) -> Event | SkippedRecord:
    # Some producers give every event an `eventType`. Without this schema, such an event is a run event with no run.
    has_static_schema = str(record.get("schemaURL")).endswith(("JobEvent", "DatasetEvent"))
    if record.get("run") is None and (has_static_schema or not record.get("eventType")):
        if "dataset" in record and "job" not in record:
            return SkippedRecord("dataset event")
        _JOB_EVENT_ADAPTER.validate_python(record)
        return {key: value for key, value in record.items() if key not in ("run", "eventType")}
    record.setdefault("eventType", "OTHER")  # The OpenLineage spec makes it optional.
    _RUN_EVENT_ADAPTER.validate_python(record)
    return record


def _unwrap_items(record: dict[str, Any]) -> list[Any]:
    """Return the items of the page or envelope `record`. Raises ValueError if it is neither."""
    if isinstance(jobs := record.get("jobs"), list):
        return jobs
    if record.get("kind") == "bigquery#jobList":  # An empty page of jobs.list has no `jobs` key.
        return []
    if (items := unwrap_envelope(record)) is None:
        raise ValueError(
            "not a Job resource, an INFORMATION_SCHEMA.JOBS row, an audit log entry or an OpenLineage event"
        )
    return items
