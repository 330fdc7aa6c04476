"""Extract the job fields from a Cloud Audit Logs entry: BigQueryAuditMetadata, or the legacy AuditData."""

import re
from typing import Any

from bq_lineage.json_utils import decode_embedded_json, get_nested
from bq_lineage.sources.bigquery.formats.job_fields import DRY_RUN, JobFields, RecordFormat, SkippedRecord

NOT_A_JOB = SkippedRecord("not a job")

_JOB_NAME_PATTERN = re.compile(r"projects/([^/]+)/(?:locations/[^/]+/)?jobs/([^/]*)")
# The legacy format has no truncation flag, so SQL that reaches the current format's limit is assumed to be truncated.
_LEGACY_MAX_SQL_BYTES = 50_000
# The names of each member in a log entry, in a log sink's BigQuery table and in Log Analytics.
_PAYLOAD_KEYS = ("protoPayload", "protopayload_auditlog", "proto_payload", "audit_log")
_METADATA_KEYS = ("metadata", "metadataJson")
_SERVICE_DATA_KEYS = ("serviceData", "servicedata_v1_bigquery", "service_data")
_LOG_NAME_KEYS = ("logName", "log_name")
_JOB_METHOD_PATTERN = re.compile(r"JobService\.(?:InsertJob|Query)$|^jobservice\.(?:jobcompleted|insert)$")


def _build_paths(field: str, *prefixes: str) -> str:
    return " ".join(f"{prefix}.{field}" for prefix in prefixes)


_QUERY = "jobConfig.queryConfig"
_LOAD = "jobConfig.loadConfig"
_COPY = "jobConfig.tableCopyConfig"
_EXTRACT = "jobConfig.extractConfig"
_METADATA_FORMAT = RecordFormat(
    id="jobName",
    parent_id="jobStats.parentJobName",
    type="jobConfig.type",
    statement_type=f"{_QUERY}.statementType {_COPY}.operationType",
    state="jobStatus.jobState",
    error="jobStatus.errorResult",
    creation_time="jobStats.createTime",
    start_time="jobStats.startTime",
    end_time="jobStats.endTime",
    labels="jobConfig.labels",
    sql=f"{_QUERY}.query",
    sql_truncated=f"{_QUERY}.queryTruncated",
    default_dataset=f"{_QUERY}.defaultDataset",
    external_tables=f"{_QUERY}.tableDefinitions",
    source_tables=(
        f"{_COPY}.sourceTables {_EXTRACT}.sourceTable {_EXTRACT}.sourceModel jobStats.queryStats.referencedTables"
    ),
    referenced_views="jobStats.queryStats.referencedViews",
    source_files=f"{_LOAD}.sourceUris",
    destination=_build_paths("destinationTable", _QUERY, _LOAD, _COPY),
    raw_destination=_build_paths("destinationTable", _QUERY, _LOAD, _COPY),
    destination_files=f"{_EXTRACT}.destinationUris",
    write_disposition=_build_paths("writeDisposition", _QUERY, _LOAD, _COPY),
    lists_truncated=f"{_LOAD}.sourceUrisTruncated {_COPY}.sourceTablesTruncated {_EXTRACT}.destinationUrisTruncated",
    schema=f"{_LOAD}.schemaJson",
    schema_truncated=f"{_LOAD}.schemaJsonTruncated",
    result_row_count="jobStats.queryStats.outputRowCount",
    size_bytes="jobStats.loadStats.totalOutputBytes",
)

_LEGACY_JOB_TYPES = {"query": "QUERY", "load": "LOAD", "tableCopy": "COPY", "extract": "EXTRACT"}
_LEGACY_QUERY = "jobConfiguration.query"
_LEGACY_LOAD = "jobConfiguration.load"
_LEGACY_COPY = "jobConfiguration.tableCopy"
_LEGACY_EXTRACT = "jobConfiguration.extract"
_LEGACY_FORMAT = RecordFormat(
    id="jobName.jobId",
    project="jobName.projectId",
    location="jobName.location",
    dry_run="jobConfiguration.dryRun",
    statement_type=f"{_LEGACY_QUERY}.statementType",
    state="jobStatus.state",
    error="jobStatus.error",
    creation_time="jobStatistics.createTime",
    start_time="jobStatistics.startTime",
    end_time="jobStatistics.endTime",
    labels="jobConfiguration.labels",
    sql=f"{_LEGACY_QUERY}.query",
    default_dataset=f"{_LEGACY_QUERY}.defaultDataset",
    external_tables=f"{_LEGACY_QUERY}.tableDefinitions",
    source_tables=f"{_LEGACY_COPY}.sourceTables {_LEGACY_EXTRACT}.sourceTable jobStatistics.referencedTables",
    referenced_views="jobStatistics.referencedViews",
    source_files=f"{_LEGACY_LOAD}.sourceUris",
    destination=_build_paths("destinationTable", _LEGACY_QUERY, _LEGACY_LOAD, _LEGACY_COPY),
    raw_destination=_build_paths("destinationTable.tableId", _LEGACY_QUERY, _LEGACY_LOAD, _LEGACY_COPY),
    destination_files=f"{_LEGACY_EXTRACT}.destinationUris",
    write_disposition=_build_paths("writeDisposition", _LEGACY_QUERY, _LEGACY_LOAD, _LEGACY_COPY),
    schema=f"{_LEGACY_LOAD}.schemaJson",
    result_row_count="jobStatistics.queryOutputRowCount",
    size_bytes="jobStatistics.totalLoadOutputBytes",
)


def is_log_row(record: dict[str, Any]) -> bool:
    """Return whether `record` is a log entry in the form that only a query returns."""
    return any(key in record for key in (*_PAYLOAD_KEYS[1:], "metadataJson"))


def _find_member(keys: tuple[str, ...], *owners: Any) -> Any:
    """Return the first value under one of `keys` in `owners`. SQL exports write a JSON column as text."""
    for owner in owners:
        for key in keys if isinstance(owner, dict) else ():
            if value := owner.get(key):
                return decode_embedded_json(value) if isinstance(value, str) and value.lstrip()[:1] == "{" else value
    return None


def extract_audit_fields(entry: dict[str, Any]) -> JobFields | SkippedRecord | None:
    """Return the job fields in `entry`, or None if it is not a log entry. Most entries describe no job.

    Raises ValueError if the export omits the part of `entry` that describes the job.
    """
    payload = _find_member(_PAYLOAD_KEYS, entry)
    payload = _find_member(("audit_log",), payload) or payload
    # A query can select these members as columns of their own.
    metadata = _find_member(_METADATA_KEYS, payload, entry)
    service_data = _find_member(_SERVICE_DATA_KEYS, payload, entry)
    if fields := _extract_job_fields(entry, metadata or entry, service_data or entry):
        return fields
    log_name = _find_member(_LOG_NAME_KEYS, entry)
    if not (payload or log_name or "BigQueryAuditMetadata" in str(get_nested(metadata, "@type"))):
        return None
    if any(member not in (None, "null") and not isinstance(member, dict) for member in (payload, metadata)):
        raise ValueError("the entry's payload or metadata is not a JSON object")
    if not (isinstance(metadata, dict) or service_data):
        is_job_call = _JOB_METHOD_PATTERN.search(str(_find_member(("methodName", "method_name"), payload, entry)))
        is_rejected_call = get_nested(payload, "status", "code")  # It created no job.
        if (is_job_call and not is_rejected_call) or (not payload and "cloudaudit" in str(log_name)):
            raise ValueError("the audit log entry has neither metadata nor serviceData. Export its whole payload")
    return NOT_A_JOB


def _extract_job_fields(entry: dict[str, Any], metadata: Any, service_data: Any) -> JobFields | SkippedRecord | None:
    """Return the job fields in the `metadata` or legacy `service_data` of `entry`, or None if they have no job."""
    if job := get_nested(metadata, "jobChange", "job") or get_nested(metadata, "jobInsertion", "job"):
        fields = _METADATA_FORMAT.extract_fields(job)
        project, fields["id"] = _split_job_name(fields.get("id"), "jobName")
        if not fields["id"]:  # A dry run creates no job, so it has no id.
            return DRY_RUN
        fields["project"] = project
        if parent := fields.get("parent_id"):
            fields["parent_id"] = _split_job_name(parent, "jobStats.parentJobName")[1]
        if isinstance(location := get_nested(_find_member(("labels",), entry.get("resource")), "location"), str):
            fields["location"] = location
        return fields
    completed_job = get_nested(service_data, "jobCompletedEvent", "job")
    if job := completed_job or get_nested(service_data, "jobInsertResponse", "resource"):
        fields = _LEGACY_FORMAT.extract_fields(job)
        # A log sink's table has the columns of every job type in every row, and the unused ones are null.
        job_types = (
            job_type for key, job_type in _LEGACY_JOB_TYPES.items() if get_nested(job, "jobConfiguration", key)
        )
        fields["type"] = next(job_types, None)
        fields["sql_truncated"] = len((fields.get("sql") or "").encode()) >= _LEGACY_MAX_SQL_BYTES
        return fields
    return None


def _split_job_name(name: str | None, field: str) -> tuple[str, str]:
    """Return the project and job id in `name`. `field` is its path, for the error message."""
    if not (match := _JOB_NAME_PATTERN.fullmatch(name or "")):
        raise ValueError(f"{field} does not match projects/PROJECT/jobs/ID")
    return match[1], match[2]
