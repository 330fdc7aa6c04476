"""The fields that a job record can have in any format, and their conversion to a BigQueryJob.

A `RecordFormat` maps each field to its path in the record. Nothing else is read from a record, so query parameters
and users' email addresses are discarded here.
"""

import functools
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, AliasPath, Field, PlainValidator, TypeAdapter
from typing_extensions import TypedDict

from bq_lineage.model import BigQueryJob, Dataset, LifecycleChange, OutputStatistics, RunStatus, Tags
from bq_lineage.sources.bigquery.formats import values
from bq_lineage.sources.bigquery.formats.schemas import parse_schema

_Timestamp = Annotated[datetime | None, PlainValidator(values.parse_timestamp)]
_OptionalTable = Annotated[Dataset | None, PlainValidator(values.parse_table)]
_Tables = Annotated[tuple[Dataset, ...], PlainValidator(values.parse_tables)]
_Files = Annotated[tuple[Dataset, ...], PlainValidator(values.parse_files)]
_Count = Annotated[int, Field(ge=0, lt=2**56)] | None


class _ErrorResult(TypedDict, total=False):
    reason: str | None
    code: int | None
    message: str | None


class JobFields(TypedDict, total=False):
    """The validated fields of one job record. A key is absent if the record does not have the field."""

    id: str | None
    project: str | None
    location: Annotated[str | None, PlainValidator(values.parse_location)]
    parent_id: str | None
    child_count: _Count
    session_id: str | None
    transaction_id: str | None
    type: str | None
    statement_type: str | None
    dry_run: bool | None
    state: Literal["PENDING", "RUNNING", "DONE", "JOB_STATE_UNSPECIFIED"] | None
    error: _ErrorResult | None
    creation_time: Any
    """Parsed only if the job has no start time."""
    start_time: _Timestamp
    end_time: _Timestamp
    labels: Annotated[Tags, PlainValidator(values.parse_labels)]
    sql: str | None
    sql_truncated: bool | None
    legacy_sql: bool | None
    dialect: str | None
    default_dataset: Annotated[tuple[str | None, str] | None, PlainValidator(values.parse_dataset_reference)]
    external_tables: Annotated[
        tuple[tuple[str, tuple[Dataset, ...]], ...], PlainValidator(values.parse_external_tables)
    ]
    source_tables: _Tables
    referenced_views: _Tables
    source_files: _Files
    lists_truncated: bool | None
    destination: _OptionalTable
    raw_destination: Any
    """The destination's name, including any partition decorator."""
    destination_files: _Files
    write_disposition: str | None
    ddl_target: _OptionalTable
    ddl_operation: str | None
    renamed_to: _OptionalTable
    schema: Any
    schema_truncated: bool | None
    row_count: _Count
    result_row_count: _Count
    inserted_row_count: _Count
    updated_row_count: _Count
    deleted_row_count: _Count
    size_bytes: _Count
    file_counts: list[Annotated[int, Field(ge=0, lt=2**32)]] | None


class RecordFormat:
    """The paths of the `JobFields` in one record format.

    Each value of `field_paths` is a space-separated list of dotted paths, and the first path that exists is used.
    The path segment `last` selects the last element of a list.
    """

    def __init__(self, **field_paths: str) -> None:
        self._field_paths = field_paths

    @functools.cached_property
    def _validator(self) -> Any:
        field_types = {}
        for name, paths in self._field_paths.items():
            aliases = AliasChoices(*map(_parse_alias_path, paths.split()))
            field_types[name] = Annotated[JobFields.__annotations__[name], Field(validation_alias=aliases)]
        return TypeAdapter(TypedDict("RecordFields", field_types, total=False)).validator  # type: ignore[operator]

    def extract_fields(self, record: Mapping[str, Any]) -> JobFields:
        """Return the fields of `record`. Raises ValueError if a field has the wrong type."""
        fields: JobFields = self._validator.validate_python(record)
        return fields


def _parse_alias_path(dotted_path: str) -> AliasPath:
    root, *segments = dotted_path.split(".")
    return AliasPath(root, *(-1 if segment == "last" else segment for segment in segments))


class UnfinishedJob(NamedTuple):
    """A job that was pending or running when the record was written."""

    project: str
    id: str
    parent_id: str | None


class SkippedRecord(NamedTuple):
    """A valid record that produces no event."""

    reason: str


DRY_RUN = SkippedRecord("dry run")
NO_DETAIL = SkippedRecord("no detail")
"""A job without SQL or tables, because it is redacted or comes from a minimal listing."""

ParsedRecord = BigQueryJob | UnfinishedJob | SkippedRecord

_JOB_TYPES: dict[str | None, Literal["QUERY", "LOAD", "COPY", "EXTRACT"]] = {
    "QUERY": "QUERY",
    "LOAD": "LOAD",
    "IMPORT": "LOAD",
    "COPY": "COPY",
    "EXTRACT": "EXTRACT",
    "EXPORT": "EXTRACT",
}
_DDL_LIFECYCLE_CHANGES: dict[str | None, LifecycleChange] = {
    "CREATE": "CREATE",
    "REPLACE": "OVERWRITE",
    "ALTER": "ALTER",
    "DROP": "DROP",
}
_DIALECT_PREFIX_PATTERN = re.compile(r"\s*#(legacy|standard)sql", re.IGNORECASE)
_RPC_CODE_CANCELLED = 1


def build_job(
    fields: JobFields, default_project: str | None = None, default_location: str | None = None
) -> ParsedRecord:
    """Convert `fields` to a job, an unfinished job or a skipped record. Raises ValueError if they are invalid."""
    if fields.get("dry_run"):
        return DRY_RUN
    job_id = fields.get("id")
    project = fields.get("project") or default_project
    parent_id = fields.get("parent_id") or None
    if not job_id:
        raise ValueError("the job has no id")
    if not project:
        raise ValueError("the job has no project. Export the project_id column, or pass --project")
    end_time = fields.get("end_time")
    state = fields.get("state")
    if state != "DONE" and (state or not end_time):
        if not (state or fields.get("creation_time") or fields.get("start_time")):
            raise ValueError("the job has no state and no timestamps. Export it with its status and statistics")
        return UnfinishedJob(project, job_id, parent_id)
    start_time = fields.get("start_time") or values.parse_timestamp(fields.get("creation_time")) or end_time
    if not start_time:
        raise ValueError("the job has no timestamps. Export it with its creation, start and end time")

    sql = fields.get("sql") or None
    statement_type = fields.get("statement_type") or None
    if statement_type and statement_type.endswith("UNSPECIFIED"):
        statement_type = None
    job_type = _JOB_TYPES.get(fields.get("type")) or ("QUERY" if sql or statement_type else None)
    inputs = fields.get("source_tables") or fields.get("source_files") or ()
    target = fields.get("ddl_target") or fields.get("destination")
    if job_type is None or not (sql or inputs or target):
        return NO_DETAIL
    if job_type == "COPY":
        statement_type = statement_type or "COPY"
    may_be_select = statement_type in (None, "SELECT")
    lifecycle_change = _get_lifecycle_change(fields, job_type != "QUERY" or may_be_select)
    if target and (new_table := fields.get("renamed_to")):
        inputs = (target,)
        target = new_table
        lifecycle_change = "RENAME"
    status, error_message = _parse_error_result(fields.get("error"))
    default_dataset = fields.get("default_dataset")
    raw_schema = None if fields.get("schema_truncated") else fields.get("schema")
    return BigQueryJob(
        id=job_id,
        project=project,
        location=fields.get("location") or default_location,
        type=job_type,
        statement_type=statement_type,
        status=status,
        error=error_message,
        skipped=target is not None and fields.get("ddl_operation") == "SKIP",
        start_time=start_time,
        end_time=max(start_time, end_time or start_time),
        sql=sql,
        sql_truncated=bool(fields.get("sql_truncated")),
        legacy_sql=sql is not None and may_be_select and not parent_id and _is_legacy_sql(fields, sql),
        default_dataset=(default_dataset[0] or project, default_dataset[1]) if default_dataset else None,
        input_datasets=inputs,
        referenced_views=fields.get("referenced_views", ()),
        output_datasets=(target,) if target else fields.get("destination_files", ()),
        lists_truncated=bool(fields.get("lists_truncated")),
        external_tables=fields.get("external_tables", ()),
        lifecycle_change=lifecycle_change,
        schema=parse_schema(raw_schema) if raw_schema else None,
        output_statistics=_build_output_statistics(fields, statement_type),
        labels=fields.get("labels", ()),
        parent_id=parent_id,
        child_count=fields.get("child_count"),
        session_id=fields.get("session_id") or None,
        transaction_id=None if statement_type == "SCRIPT" else fields.get("transaction_id") or None,
    )


def _parse_error_result(error: _ErrorResult | None) -> tuple[RunStatus, str | None]:
    """Return the status and error message of a finished job."""
    if not error or not any(error.values()):
        return "COMPLETE", None
    message = error.get("message") or error.get("reason")
    is_cancelled = (
        error.get("reason") == "stopped"
        or error.get("code") == _RPC_CODE_CANCELLED
        or (message or "").startswith("Job execution was cancelled")
    )
    return "ABORT" if is_cancelled else "FAIL", message


def _is_legacy_sql(fields: JobFields, sql: str) -> bool:
    if prefix := _DIALECT_PREFIX_PATTERN.match(sql):
        return prefix[1].lower() == "legacy"
    return bool(fields.get("legacy_sql")) or "LEGACY" in (fields.get("dialect") or "")


def _get_lifecycle_change(fields: JobFields, uses_write_disposition: bool) -> LifecycleChange | None:
    """Return the change to the target table. DML and DDL jobs have a write disposition too, but ignore it."""
    if not uses_write_disposition:
        return _DDL_LIFECYCLE_CHANGES.get(fields.get("ddl_operation"))
    truncates = fields.get("write_disposition") in ("WRITE_TRUNCATE", "WRITE_TRUNCATE_DATA")
    # Replacing one partition leaves the rest of the table unchanged.
    return "OVERWRITE" if truncates and "$" not in str(fields.get("raw_destination")) else None


def _build_output_statistics(fields: JobFields, statement_type: str | None) -> OutputStatistics | None:
    row_count = fields.get("row_count")
    size_bytes = fields.get("size_bytes")
    file_counts = fields.get("file_counts")
    inserted_count = fields.get("inserted_row_count")
    updated_count = fields.get("updated_row_count")
    has_dml_counts = (inserted_count, updated_count, fields.get("deleted_row_count")) != (None, None, None)
    # BigQuery's affected row count includes deleted rows, and OpenLineage's written row count does not.
    if has_dml_counts or (row_count and statement_type in ("DELETE", "TRUNCATE_TABLE")):
        row_count = (inserted_count or 0) + (updated_count or 0)
    elif row_count is None and statement_type in ("SELECT", "CREATE_TABLE_AS_SELECT"):
        row_count = fields.get("result_row_count")
    if row_count is None and size_bytes is None and not file_counts:
        return None
    return OutputStatistics(row_count, size_bytes, sum(file_counts) if file_counts else None)
