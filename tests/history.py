"""A sample job history, and helpers that write any history in each of BigQuery's record formats.

Jobs are Job resources. `RECORD_FORMATS` converts a job to a record, `ENVELOPES` wraps a record, and `LAYOUTS`
serializes records. `EDGES` is the expected lineage of `HISTORY`, and no value in `SECRETS` may appear in an event.
"""

import base64
import hashlib
import itertools
import json
from datetime import UTC, datetime, timedelta

from tests.fakes.bigquery import build_table_reference

PROJECT = "acme-billing"
START_TIME = datetime(2026, 3, 2, 1, 0, tzinfo=UTC)
USER = "nightly-etl@acme-billing.iam.gserviceaccount.com"
ANONYMOUS_TABLE = f"{PROJECT}._5d41402abc4b2a76b9719d911017c592ae1b0f3c.anon7d793037a0760186574b0282f2f435e7"
SECRETS = (USER, "c-4471@example.com", "4111111111111111", "ticket 88213", "parameter-9f3a", "not-a-number-77")
_MILLISECOND = timedelta(milliseconds=1)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def build_job(
    job_id,
    job_type,
    settings,
    statistics=None,
    *,
    start_offset_seconds=0,
    duration_seconds=5,
    state="DONE",
    error=None,
    parent=None,
    **options,
):
    """Return a Job resource that starts `start_offset_seconds` after `START_TIME`. `options` join its configuration."""
    start_milliseconds = (START_TIME + timedelta(seconds=start_offset_seconds) - _EPOCH) // _MILLISECOND
    times = {"creationTime": str(start_milliseconds - 120), "startTime": str(start_milliseconds)}
    if state == "DONE":
        times["endTime"] = str(start_milliseconds + round(duration_seconds * 1000))
    failure = {"errorResult": dict(zip(("reason", "message"), error, strict=True))} if error else {}
    return {
        "kind": "bigquery#job",
        "id": f"{PROJECT}:US.{job_id}",
        "jobReference": {"projectId": PROJECT, "jobId": job_id, "location": "US"},
        "user_email": USER,
        "configuration": {"jobType": job_type.upper(), job_type: settings, **options},
        "statistics": {**times, job_type: statistics or {}, **({"parentJobId": parent} if parent else {})},
        "status": {"state": state, **failure},
    }


def build_query_job(job_id, sql, statement_type, reads=(), writes=None, *, views=(), rows=None, settings=(), **options):
    """Return a query job with the statistics that BigQuery reports for `statement_type`."""
    query_settings = {"query": sql, "useLegacySql": False, "priority": "INTERACTIVE", **dict(settings)}
    statistics = {"statementType": statement_type, "totalBytesBilled": "10485760", "cacheHit": False}
    for key, tables in (("referencedTables", reads), ("referencedLogicalViews", views)):
        if tables:
            statistics[key] = [build_table_reference(table) for table in tables]
    if writes or statement_type == "SELECT":
        query_settings["destinationTable"] = build_table_reference(writes or ANONYMOUS_TABLE)
    if statement_type.startswith("CREATE"):
        statistics["ddlTargetTable"] = build_table_reference(writes)
    if rows is not None:
        verb = {"DELETE": "deleted", "UPDATE": "updated"}.get(statement_type, "inserted")
        statistics |= {"numDmlAffectedRows": str(rows), "dmlStats": {f"{verb}RowCount": str(rows)}}
    return build_job(job_id, "query", query_settings, statistics, **options)


def build_script_jobs(job_id, sql, steps, *, start_offset_seconds=0, error=None, **options):
    """Return a script job, followed by one child job for each of `steps`.

    A step is `(sql, statement_type, reads, writes)`. `error` fails the script and its last step.
    """
    id_hash = hashlib.sha256(job_id.encode()).hexdigest()[:32]
    parent = build_query_job(
        job_id,
        sql,
        "SCRIPT",
        start_offset_seconds=start_offset_seconds,
        duration_seconds=2 * len(steps) + 2,
        error=error,
        **options,
    )
    parent["statistics"]["numChildJobs"] = str(len(steps))
    children = []
    for index, step in enumerate(steps):
        failure = error if index == len(steps) - 1 else None
        timing = {"start_offset_seconds": start_offset_seconds + 1 + 2 * index, "duration_seconds": 1}
        children.append(build_query_job(f"script_job_{id_hash}_{index}", *step, parent=job_id, error=failure, **timing))
    return [parent, *children]


ORDERS = "acme-raw.webshop.orders"
CUSTOMERS = "acme-raw.webshop.customers"
CHARGES = "acme-raw.payments.charges"
_BOOKS_DATASET = "acme-finance.books"
RATES = f"{_BOOKS_DATASET}.rates"
REVENUE = f"{_BOOKS_DATASET}.revenue"
PAID = f"{_BOOKS_DATASET}.paid_orders"
LEDGER = f"{_BOOKS_DATASET}.ledger"
ARCHIVE = f"{_BOOKS_DATASET}.ledger_archive"
CLONE = f"{_BOOKS_DATASET}.ledger_dev"
BALANCES = f"{_BOOKS_DATASET}.balances"
CONTACTS = f"{_BOOKS_DATASET}.contacts"
REFUNDS = f"{_BOOKS_DATASET}.refunds"
AUDIT = f"{_BOOKS_DATASET}.audit"
_TEMPORARY_TABLE = f"{PROJECT}._script9c1185a5c5e9fc54612808977ee8f548b2258d31.spent"

_SPENT_SQL = (
    f"CREATE TEMP TABLE spent AS\nSELECT customer_id, SUM(amount) AS total FROM `{LEDGER}` GROUP BY customer_id"
)
_BALANCE_SQL = f"INSERT INTO `{BALANCES}` (customer_id, total)\nSELECT customer_id, total FROM spent"
_REFUND_SQL = f"INSERT INTO `{REFUNDS}` (order_id, amount)\nSELECT order_id, amount FROM `{CHARGES}` WHERE amount < 0"
_AUDIT_SQL = f"INSERT INTO `{AUDIT}` (reference)\nSELECT CAST(order_id AS INT64) FROM `{REFUNDS}`"

HISTORY = [
    build_job(
        "load_rates",
        "load",
        {
            "sourceUris": ["gs://acme-in/rates/2026-03-01-*.csv"],
            "destinationTable": build_table_reference(RATES),
            "writeDisposition": "WRITE_TRUNCATE",
            "schema": {"fields": [{"name": "currency", "type": "STRING"}, {"name": "rate", "type": "NUMERIC"}]},
        },
        {"outputRows": "31", "outputBytes": "744"},
    ),
    build_query_job(
        "build_revenue",
        f"CREATE OR REPLACE TABLE `{REVENUE}` AS\nSELECT o.order_date, SUM(o.total * r.rate) AS revenue\n"
        f"FROM `{PAID}` AS o JOIN `{RATES}` AS r ON r.currency = o.currency\n"
        "WHERE o.order_date >= '2026-01-01'\nGROUP BY o.order_date",
        "CREATE_TABLE_AS_SELECT",
        [ORDERS, RATES],
        REVENUE,
        views=[PAID],
        start_offset_seconds=60,
        labels={"team": "finance", "pipeline": "nightly"},
    ),
    build_query_job(
        "merge_ledger",
        f"MERGE `{LEDGER}` AS l\nUSING (SELECT id, customer_id, amount FROM `{CHARGES}` "
        "WHERE card != '4111111111111111' AND batch = @batch) AS c\nON l.id = c.id\n"
        "WHEN NOT MATCHED THEN INSERT (id, customer_id, amount) VALUES (c.id, c.customer_id, c.amount)",
        "MERGE",
        [CHARGES, LEDGER],
        LEDGER,
        rows=1204,
        start_offset_seconds=120,
        settings={"queryParameters": [{"name": "batch", "parameterValue": {"value": "parameter-9f3a"}}]},
    ),
    build_query_job(
        "select_contacts",
        "-- leave out the address in ticket 88213\nSELECT id, email FROM customers WHERE email != 'c-4471@example.com'",
        "SELECT",
        [CUSTOMERS, CONTACTS],
        CONTACTS,
        start_offset_seconds=180,
        settings={
            "defaultDataset": {"projectId": "acme-raw", "datasetId": "webshop"},
            "writeDisposition": "WRITE_TRUNCATE",
        },
    ),
    *build_script_jobs(
        "script_balances",
        f"{_SPENT_SQL};\n{_BALANCE_SQL};",
        [
            (_SPENT_SQL, "CREATE_TABLE_AS_SELECT", [LEDGER], _TEMPORARY_TABLE),
            (_BALANCE_SQL, "INSERT", [_TEMPORARY_TABLE], BALANCES),
        ],
        start_offset_seconds=240,
    ),
    *build_script_jobs(
        "script_refunds",
        f"{_REFUND_SQL};\n{_AUDIT_SQL};",
        [(_REFUND_SQL, "INSERT", [CHARGES], REFUNDS), (_AUDIT_SQL, "INSERT", [REFUNDS], AUDIT)],
        start_offset_seconds=300,
        error=("invalidQuery", "Bad int64 value: not-a-number-77"),
    ),
    build_job(
        "copy_ledger",
        "copy",
        {
            "sourceTables": [build_table_reference(LEDGER)],
            "destinationTable": build_table_reference(ARCHIVE),
            "operationType": "COPY",
        },
        {"copiedRows": "88410", "copiedLogicalBytes": "2121840"},
        start_offset_seconds=360,
    ),
    build_job(
        "clone_ledger",
        "copy",
        {
            "sourceTables": [build_table_reference(LEDGER)],
            "destinationTable": build_table_reference(CLONE),
            "operationType": "CLONE",
        },
        start_offset_seconds=380,
    ),
    build_job(
        "extract_revenue",
        "extract",
        {"sourceTable": build_table_reference(REVENUE), "destinationUris": ["gs://acme-out/revenue/part-*.csv"]},
        {"destinationUriFileCounts": ["2"]},
        start_offset_seconds=420,
    ),
    build_query_job(
        "read_revenue", f"SELECT * FROM `{REVENUE}` LIMIT 10", "SELECT", [REVENUE], start_offset_seconds=480
    ),
    build_query_job(
        "cancelled_delete",
        f"DELETE FROM `{ARCHIVE}` WHERE id IN (SELECT id FROM `{CHARGES}`)",
        "DELETE",
        [],
        ARCHIVE,
        start_offset_seconds=540,
        error=("stopped", "Job execution was cancelled: User requested cancellation"),
    ),
    build_query_job(
        "still_running",
        f"INSERT INTO `{AUDIT}` SELECT id FROM `{ORDERS}`",
        "INSERT",
        start_offset_seconds=600,
        state="RUNNING",
    ),
]

FILE_EDGES = {("gs://acme-in/rates", RATES), (REVENUE, "gs://acme-out/revenue")}
"""INFORMATION_SCHEMA.JOBS has no URI columns, so its rows cannot produce these edges."""
EDGES = FILE_EDGES | {
    (PAID, REVENUE),
    (RATES, REVENUE),
    (CHARGES, LEDGER),
    (CUSTOMERS, CONTACTS),
    (LEDGER, BALANCES),
    (CHARGES, REFUNDS),
    (LEDGER, ARCHIVE),
    (LEDGER, CLONE),
}


def _drop_empty_fields(**fields):
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _split_resource(resource):
    job_type = resource["configuration"]["jobType"].lower()
    return job_type, resource["configuration"][job_type], resource["statistics"][job_type]


def _format_times(resource, names, format_time):
    values = (resource["statistics"].get(key) for key in ("creationTime", "startTime", "endTime"))
    return {
        name: time and format_time(_EPOCH + int(time) * _MILLISECOND) for name, time in zip(names, values, strict=True)
    }


def _format_audit_times(resource):
    return _format_times(
        resource,
        ("createTime", "startTime", "endTime"),
        lambda timestamp: f"{timestamp:%Y-%m-%dT%H:%M:%S.%f}"[:-3] + "Z",
    )


def to_jobs_view_row(resource, format_time=lambda timestamp: f"{timestamp:%Y-%m-%d %H:%M:%S.%f} UTC"):
    """Convert `resource` to an INFORMATION_SCHEMA.JOBS row, as exported by the query in docs/replay.md."""
    _, settings, statistics = _split_resource(resource)
    snake_case_keys = {"projectId": "project_id", "datasetId": "dataset_id", "tableId": "table_id"}
    snake_case_keys |= {f"{verb}RowCount": f"{verb}_row_count" for verb in ("inserted", "updated", "deleted")}

    def to_struct(value):
        return value and {snake_case_keys[key]: part for key, part in value.items()}

    sources = settings.get("sourceTables") or filter(None, [settings.get("sourceTable")])
    return {
        "project_id": resource["jobReference"]["projectId"],
        "location": resource["jobReference"]["location"],
        "job_id": resource["jobReference"]["jobId"],
        "parent_job_id": resource["statistics"].get("parentJobId"),
        "job_type": resource["configuration"]["jobType"],
        "statement_type": statistics.get("statementType"),
        "state": resource["status"]["state"],
        "error_result": resource["status"].get("errorResult"),
        **_format_times(resource, ("creation_time", "start_time", "end_time"), format_time),
        "user_email": resource["user_email"],
        "query": settings.get("query"),
        "destination_table": to_struct(settings.get("destinationTable")),
        "referenced_tables": [to_struct(table) for table in statistics.get("referencedTables", sources)],
        "referenced_logical_views": [to_struct(view) for view in statistics.get("referencedLogicalViews", [])],
        "labels": [{"key": key, "value": value} for key, value in resource["configuration"].get("labels", {}).items()],
        "dml_statistics": to_struct(statistics.get("dmlStats")),
    }


def _build_audit_settings(settings, statistics):
    audit_settings = {
        key: value for key, value in settings.items() if key not in ("schema", "useLegacySql", "queryParameters")
    }
    schema = settings.get("schema")
    return audit_settings | _drop_empty_fields(
        statementType=statistics.get("statementType"), schemaJson=schema and json.dumps(schema)
    )


def _build_audit_error(resource):
    error = resource["status"].get("errorResult")
    return error and {"code": 1 if error["reason"] == "stopped" else 3, "message": error["message"]}


def _build_log_entry(resource, labels, **payload):
    return {
        "logName": f"projects/{PROJECT}/logs/cloudaudit.googleapis.com%2Fdata_access",
        "resource": {"labels": {"project_id": PROJECT, **labels}},
        "protoPayload": {
            "serviceName": "bigquery.googleapis.com",
            "authenticationInfo": {"principalEmail": resource["user_email"]},
            **payload,
        },
    }


def _convert_references_to_paths(value):
    if isinstance(value, list):
        return [_convert_references_to_paths(item) for item in value]
    if isinstance(value, dict) and "datasetId" in value:
        table = f"/tables/{value['tableId']}" if "tableId" in value else ""
        return f"projects/{value['projectId']}/datasets/{value['datasetId']}{table}"
    return (
        {key: _convert_references_to_paths(item) for key, item in value.items()} if isinstance(value, dict) else value
    )


def to_audit_entry(resource):
    """Convert `resource` to a BigQueryAuditMetadata entry: a jobChange, or a jobInsertion if it is unfinished."""
    job_type, settings, statistics = _split_resource(resource)
    job_reference = resource["jobReference"]
    parent = resource["statistics"].get("parentJobId")
    jobs_path = f"projects/{job_reference['projectId']}/jobs"
    query_statistics = _drop_empty_fields(
        referencedTables=statistics.get("referencedTables"), referencedViews=statistics.get("referencedLogicalViews")
    )
    body = {
        "jobName": f"{jobs_path}/{job_reference['jobId']}",
        "jobConfig": _drop_empty_fields(
            type={"load": "IMPORT", "extract": "EXPORT"}.get(job_type, job_type.upper()),
            labels=resource["configuration"].get("labels"),
            **{f"{job_type.replace('copy', 'tableCopy')}Config": _build_audit_settings(settings, statistics)},
        ),
        "jobStatus": _drop_empty_fields(jobState=resource["status"]["state"], errorResult=_build_audit_error(resource)),
        "jobStats": _drop_empty_fields(
            **_format_audit_times(resource),
            parentJobName=parent and f"{jobs_path}/{parent}",
            queryStats=query_statistics,
        ),
    }
    event = "jobChange" if resource["status"]["state"] == "DONE" else "jobInsertion"
    return _build_log_entry(
        resource, {"location": job_reference["location"]}, metadata={event: {"job": _convert_references_to_paths(body)}}
    )


def to_legacy_audit_entry(resource):
    """Convert `resource` to an AuditData entry, which has no parent id."""
    job_type, settings, statistics = _split_resource(resource)
    query_settings = {
        key: value for key, value in _build_audit_settings(settings, statistics).items() if key != "operationType"
    }
    body = {
        "jobName": resource["jobReference"],
        "jobConfiguration": _drop_empty_fields(
            labels=resource["configuration"].get("labels"), **{job_type.replace("copy", "tableCopy"): query_settings}
        ),
        "jobStatus": {"state": resource["status"]["state"], "error": _build_audit_error(resource) or {}},
        "jobStatistics": _drop_empty_fields(
            **_format_audit_times(resource),
            referencedTables=statistics.get("referencedTables"),
            referencedViews=statistics.get("referencedLogicalViews"),
        ),
    }
    is_done = resource["status"]["state"] == "DONE"
    data = {"jobCompletedEvent": {"job": body}} if is_done else {"jobInsertResponse": {"resource": body}}
    return _build_log_entry(resource, {}, serviceData=data)


def to_log_sink_row(resource):
    """Convert `resource` to the row that a log sink writes to a BigQuery table."""
    entry = to_audit_entry(resource)
    entry["protopayload_auditlog"] = {"metadataJson": json.dumps(entry.pop("protoPayload")["metadata"])}
    return entry


def to_python_client_resource(resource):
    """Convert the timestamps of `resource` to floats, as the Python client does."""
    times = {key: float(value) for key, value in resource["statistics"].items() if key.endswith("Time")}
    return {**resource, "statistics": {**resource["statistics"], **times}}


RECORD_FORMATS = {
    "resource": lambda resource: resource,
    "python client": to_python_client_resource,
    "row": to_jobs_view_row,
    "bq row": lambda resource: to_jobs_view_row(resource, lambda timestamp: f"{timestamp:%Y-%m-%d %H:%M:%S}"),
    "audit": to_audit_entry,
    "legacy audit": to_legacy_audit_entry,
    "sink row": to_log_sink_row,
}


def _wrap_in_pubsub_message(record):
    message = {"data": base64.b64encode(json.dumps(record).encode()).decode(), "messageId": "1"}
    return {"message": message, "subscription": f"projects/{PROJECT}/subscriptions/jobs"}


def _wrap_in_cloud_event(data):
    return {"specversion": "1.0", "id": "1", "type": "google.cloud.audit.log.v1.written", "data": data}


ENVELOPES = {
    "bare": lambda record: record,
    "pubsub": _wrap_in_pubsub_message,
    "cloud event": _wrap_in_cloud_event,
    "pubsub in a cloud event": lambda record: _wrap_in_cloud_event(_wrap_in_pubsub_message(record)),
}


def _serialize_as_pages(records):
    items = iter(records)
    pages = iter(lambda: list(itertools.islice(items, 4)), [])
    return "".join(json.dumps({"kind": "bigquery#jobList", "jobs": page}, indent=1) + "\n" for page in pages)


LAYOUTS = {
    "lines": lambda records: "".join(json.dumps(record) + "\n" for record in records),
    "array": lambda records: json.dumps(list(records), separators=(",", ":")),
    "pretty array": lambda records: json.dumps(list(records), indent=2) + "\n",
    "pretty objects": lambda records: "".join(json.dumps(record, indent=2) + "\n" for record in records),
    "pages": _serialize_as_pages,
}


def write_jobs(path, jobs=HISTORY, record_format="resource", layout="lines", envelope="bare"):
    """Write `jobs` to `path`, and return `path`."""
    path.write_text(LAYOUTS[layout](ENVELOPES[envelope](RECORD_FORMATS[record_format](resource)) for resource in jobs))
    return path
