"""Extract the job fields from a row of INFORMATION_SCHEMA.JOBS."""

from collections.abc import Mapping
from typing import Any

from bq_lineage.sources.bigquery.formats.job_fields import JobFields, RecordFormat
from bq_lineage.sources.bigquery.formats.row_layout import detect_row_layout, restore_structs

# The view has no location column. The export query in the docs adds one.
_ROW_FORMAT = RecordFormat(
    id="job_id",
    project="project_id",
    location="location",
    parent_id="parent_job_id",
    transaction_id="transaction_id",
    type="job_type",
    statement_type="statement_type",
    state="state",
    error="error_result",
    creation_time="creation_time",
    start_time="start_time",
    end_time="end_time",
    labels="labels",
    sql="query",
    dialect="query_dialect",
    source_tables="referenced_tables",
    referenced_views="referenced_logical_views",
    destination="destination_table",
    result_row_count="job_stages.last.records_written output_rows",
    inserted_row_count="dml_statistics.inserted_row_count",
    updated_row_count="dml_statistics.updated_row_count",
    deleted_row_count="dml_statistics.deleted_row_count",
)


def get_job_row(record: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """Return `record` with lower-case column names if it is a row of the view, and otherwise None."""
    if "job_id" in record:
        return record
    # Query results keep the case in which column names were typed.
    return {key.lower(): value for key, value in record.items()} if "JOB_ID" in record else None


def has_null_column(row: Mapping[str, Any]) -> bool:
    """Return whether `row` comes from a tool that writes null columns. BigQuery's own JSON export omits them."""
    return None in row.values()


def has_result_statistics(row: Mapping[str, Any]) -> bool:
    """Return whether `row` has statistics that BigQuery usually omits for a failed job."""
    return any(row.get(column) for column in ("dml_statistics", "referenced_tables"))


def extract_row_fields(row: Mapping[str, Any]) -> JobFields:
    """Return the job fields of `row`. Raises ValueError if one is invalid, or if the job's outcome was not exported."""
    layout = detect_row_layout(tuple(row))
    row = restore_structs(row, layout)
    fields = _ROW_FORMAT.extract_fields(row)
    if not layout.error_columns and fields.get("end_time") and has_null_column(row) and not has_result_statistics(row):
        raise ValueError("the row has no error_result column, so the job may have failed. Export that column")
    fields["lists_truncated"] = fields.get("type") in ("LOAD", "EXTRACT")  # The view has no URI columns.
    return fields
