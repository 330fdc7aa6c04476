"""Parse a Job resource, as returned by `jobs.get`, `jobs.list`, `bq` and the Python client."""

from collections.abc import Mapping
from typing import Any

from bq_lineage.errors import LineageError
from bq_lineage.model import BigQueryJob
from bq_lineage.sources.bigquery.formats.job_fields import JobFields, ParsedRecord, RecordFormat, build_job
from bq_lineage.sources.bigquery.formats.values import describe_record_error

_COMMON_FIELD_PATHS = {
    "id": "jobReference.jobId",
    "project": "jobReference.projectId",
    "location": "jobReference.location",
    "parent_id": "statistics.parentJobId",
    "session_id": "statistics.sessionInfo.sessionId",
    "transaction_id": "statistics.transactionInfo.transactionId",
    "dry_run": "configuration.dryRun",
    "labels": "configuration.labels",
    "state": "status.state state",
    "error": "status.errorResult errorResult",
    "creation_time": "statistics.creationTime",
    "start_time": "statistics.startTime",
    "end_time": "statistics.endTime",
}


def _get_destination_paths(job_type: str) -> dict[str, str]:
    return {
        "destination": f"configuration.{job_type}.destinationTable",
        "raw_destination": f"configuration.{job_type}.destinationTable.tableId",
        "write_disposition": f"configuration.{job_type}.writeDisposition",
    }


# `query` is last, because jobs of other types can have `statistics.query` too.
_FORMATS_BY_JOB_TYPE = {
    "load": RecordFormat(
        **_COMMON_FIELD_PATHS,
        **_get_destination_paths("load"),
        source_files="configuration.load.sourceUris",
        schema="configuration.load.schema",
        row_count="statistics.load.outputRows",
        size_bytes="statistics.load.outputBytes",
    ),
    "copy": RecordFormat(
        **_COMMON_FIELD_PATHS,
        **_get_destination_paths("copy"),
        statement_type="configuration.copy.operationType",
        source_tables="configuration.copy.sourceTables configuration.copy.sourceTable",
        row_count="statistics.copy.copiedRows",
        size_bytes="statistics.copy.copiedLogicalBytes",
    ),
    "extract": RecordFormat(
        **_COMMON_FIELD_PATHS,
        source_tables="configuration.extract.sourceTable configuration.extract.sourceModel",
        destination_files="configuration.extract.destinationUris configuration.extract.destinationUri",
        file_counts="statistics.extract.destinationUriFileCounts",
    ),
    "query": RecordFormat(
        **_COMMON_FIELD_PATHS,
        **_get_destination_paths("query"),
        sql="configuration.query.query",
        legacy_sql="configuration.query.useLegacySql",
        default_dataset="configuration.query.defaultDataset",
        external_tables="configuration.query.tableDefinitions",
        child_count="statistics.numChildJobs",
        statement_type="statistics.query.statementType",
        source_tables="statistics.query.referencedTables",
        referenced_views="statistics.query.referencedLogicalViews",
        ddl_target="statistics.query.ddlTargetTable",
        ddl_operation="statistics.query.ddlOperationPerformed",
        renamed_to="statistics.query.ddlDestinationTable",
        row_count="statistics.query.numDmlAffectedRows",
        result_row_count="statistics.query.queryPlan.last.recordsWritten",
        inserted_row_count="statistics.query.dmlStats.insertedRowCount",
        updated_row_count="statistics.query.dmlStats.updatedRowCount",
        deleted_row_count="statistics.query.dmlStats.deletedRowCount",
    ),
}


def extract_resource_fields(resource: Mapping[str, Any]) -> JobFields:
    """Return the job fields of `resource`. In a minimal listing, it has statistics but no configuration."""
    sections = resource.get("configuration") or resource.get("statistics") or {}
    if not isinstance(sections, dict):
        raise ValueError("the job's configuration or statistics is not an object")
    for job_type in _FORMATS_BY_JOB_TYPE:
        if sections.get(job_type):
            break
    fields = _FORMATS_BY_JOB_TYPE[job_type].extract_fields(resource)
    fields["type"] = job_type.upper()
    fields.setdefault("legacy_sql", True)  # the API's default
    return fields


def parse_job_resource(resource: Mapping[str, Any]) -> ParsedRecord:
    """Parse a `resource` that the BigQuery API returned. Raises `LineageError` if it is invalid."""
    try:
        return build_job(extract_resource_fields(resource))
    except ValueError as error:
        raise LineageError(f"BigQuery returned an invalid job: {describe_record_error(error)}.") from None


def parse_finished_job(resource: Mapping[str, Any]) -> BigQueryJob | None:
    """Parse `resource`, or return None if the job is unfinished, redacted or a dry run."""
    record = parse_job_resource(resource)
    return record if isinstance(record, BigQueryJob) else None
