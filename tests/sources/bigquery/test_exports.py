"""An export in any form gives the same events as a complete one, or a message that names what it lacks."""

import json
import shutil

import pytest

from bq_lineage import LineageEmitter, LineagePayloadBuilder, read_stored
from tests.command import run_cli
from tests.history import HISTORY, ORDERS, build_query_job, to_audit_entry, to_jobs_view_row, to_legacy_audit_entry
from tests.spec import parse_events
from tests.work import FIXTURES

ROWS = [to_jobs_view_row(job) for job in HISTORY]
JOB_EVENT = {
    "eventTime": "2026-03-02T01:00:00Z",
    "producer": "https://example.com/producer",
    "schemaURL": "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/JobEvent",
    "job": {"namespace": "static", "name": "load", "facets": {"sql": {"query": "SELECT 'private'"}}},
    "inputs": [{"namespace": "bigquery", "name": "p.raw.readings"}],
    "outputs": [{"namespace": "bigquery", "name": "p.mart.hot"}],
}


def replay_records(records, *options):
    return run_cli("replay", "-", *options, input=json.dumps(list(records)))


def drop_nulls(row):
    return {column: value for column, value in row.items() if value is not None}


def drop_column(row, column):
    return {name: value for name, value in row.items() if name != column}


def flatten_column(row, column, fields, prefix):
    return drop_column(row, column) | {prefix + field: (row[column] or {}).get(field) for field in fields}


def expand_error_result(row):
    """Return `row` as after `SELECT error_result.*`, which has a `location` field of its own."""
    error = row["error_result"] and row["error_result"] | {"location": "query"}
    row = drop_column(row, "location") | {"error_result": error}
    return flatten_column(row, "error_result", ("reason", "location", "debug_info", "message"), "")


ROW_CONVERTERS = {
    "unchanged": dict,
    **{
        f"error fields as {prefix}FIELD": (
            lambda row, prefix=prefix: flatten_column(row, "error_result", ("reason", "message"), prefix)
        )
        for prefix in ("", "error_", "error_result_", "error_result.")
    },
    "error_result.*": expand_error_result,
    "error_result AS error": lambda row: drop_column(row, "error_result") | {"error": row["error_result"]},
    "error flag": lambda row: row | {"has_error": str(bool(row["error_result"])).lower()},
    "destination fields": lambda row: flatten_column(
        row, "destination_table", ("project_id", "dataset_id", "table_id"), "destination_table."
    ),
    "JSON text": lambda row: {
        column: json.dumps(value) if isinstance(value, dict | list) or column == "error_result" else value
        for column, value in row.items()
    },
}


@pytest.mark.parametrize("convert_nulls", [dict, drop_nulls])
@pytest.mark.parametrize("form", ROW_CONVERTERS)
def test_flattened_rows_give_same_events_as_nested_rows(form, convert_nulls):
    expected = replay_records(ROWS)
    result = replay_records((convert_nulls(ROW_CONVERTERS[form](row)) for row in ROWS), "--location", "US")
    assert {"FAIL", "ABORT"} < {event["eventType"] for event in parse_events(result.stdout)}
    assert (result.exit_code, result.stdout, result.stderr) == (0, expected.stdout, expected.stderr)


@pytest.mark.parametrize("extra_columns", [{}, {"failed": True}])
def test_cancelled_job_without_error_result_column_is_invalid(extra_columns):
    [row] = (row for row in ROWS if row["job_id"] == "cancelled_delete")
    result = replay_records([drop_column(row, "error_result") | extra_columns])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "error_result" in result.stderr


@pytest.mark.parametrize("column", ["error_result", "destination_table"])
def test_column_missing_from_export_that_omits_nulls_logs_warning(column):
    assert f"No row has the {column} column" in replay_records(drop_nulls(drop_column(r, column)) for r in ROWS).stderr


def test_export_of_successful_jobs_that_omits_nulls_logs_no_warning():
    result = replay_records(drop_nulls(row) for row in ROWS if not row["error_result"])
    assert result.exit_code == 0
    assert "No row has" not in result.stderr


@pytest.mark.parametrize("row_count", [99, 100, 101])
def test_exactly_100_rows_logs_warning(row_count):
    jobs = (build_query_job(f"job_{index}", "SELECT 1", "SELECT", [ORDERS]) for index in range(row_count))
    assert ("--max_rows" in replay_records(map(to_jobs_view_row, jobs)).stderr) == (row_count == 100)


def test_listing_without_its_last_page_logs_warning():
    first_page = {"jobs": HISTORY[:1], "nextPageToken": "1"}
    assert "last page of the listing is missing" in replay_records([first_page]).stderr
    assert "last page" not in replay_records([first_page, {"jobs": HISTORY[1:2]}]).stderr


def test_stored_page_with_unreachable_locations_exits_1():
    result = replay_records([{"jobs": HISTORY[:1], "unreachable": ["europe-west1"]}])
    assert (result.exit_code, len(parse_events(result.stdout))) == (1, 2)
    assert "`unreachable`" in result.stderr


def to_log_analytics_row(entry, encode_json_column):
    names = {"metadata": "metadata", "serviceData": "service_data"}
    audit_log = {column: encode_json_column(entry["protoPayload"].get(member)) for member, column in names.items()}
    return {
        "log_name": entry["logName"],
        "resource": {"labels": encode_json_column(entry["resource"]["labels"])},
        "proto_payload": {"audit_log": audit_log},
    }


def encode_payload_members(entry):
    return {member: json.dumps(value) for member, value in entry["protoPayload"].items()}


ENTRY_CONVERTERS = {
    "Log Analytics": lambda entry: to_log_analytics_row(entry, lambda value: value),
    "Log Analytics with JSON text": lambda entry: to_log_analytics_row(entry, json.dumps),
    "members as text": lambda entry: entry | {"protoPayload": encode_payload_members(entry)},
    "payload as text": lambda entry: entry | {"protoPayload": json.dumps(entry["protoPayload"])},
    "members as columns": lambda entry: {"resource": entry["resource"], **encode_payload_members(entry)},
}


@pytest.mark.parametrize("build_entry", [to_audit_entry, to_legacy_audit_entry])
@pytest.mark.parametrize("form", ENTRY_CONVERTERS)
def test_queried_log_rows_give_same_events_as_log_entries(form, build_entry):
    entries = [build_entry(job) for job in HISTORY]
    result = replay_records(map(ENTRY_CONVERTERS[form], entries))
    assert parse_events(result.stdout)
    assert (result.exit_code, result.stdout) == (0, replay_records(entries).stdout)


@pytest.mark.parametrize(
    ("payload", "expected_exit_code"),
    [
        (None, 1),
        ({"methodName": "google.cloud.bigquery.v2.JobService.InsertJob"}, 1),
        ({"metadata": '{"jobChange": {"jo'}, 1),
        ({"metadata": "[object Object]"}, 1),
        ({"methodName": "google.cloud.bigquery.v2.JobService.InsertJob", "status": {"code": 7}}, 0),
        ({"methodName": "storage.objects.get"}, 0),
    ],
)
def test_audit_entry_that_lost_its_job_is_invalid(payload, expected_exit_code):
    assert replay_records([to_audit_entry(HISTORY[0]) | {"protoPayload": payload}]).exit_code == expected_exit_code


@pytest.mark.parametrize("extra_members", [{}, {"eventType": "START"}, {"run": None}])
def test_job_event_is_masked_tagged_and_passed_through(extra_members):
    result = replay_records([JOB_EVENT | extra_members], "--tag", "team:data", "--final-only")
    event = json.loads(result.stdout)
    assert drop_column(event, "job") == drop_column(JOB_EVENT, "job")
    assert event["job"]["facets"]["tags"]["tags"][0]["key"] == "team"
    assert "private" not in result.stdout


def test_job_event_belongs_to_one_shard():
    outputs = [replay_records([JOB_EVENT], "--shard", f"{index}/3").stdout for index in range(3)]
    assert sum(map(bool, outputs)) == 1


def test_run_event_without_run_is_invalid():
    assert replay_records([drop_column(JOB_EVENT, "schemaURL") | {"eventType": "COMPLETE"}]).exit_code == 1


def test_new_output_file_in_input_directory_is_not_read(tmp_path):
    jobs_file = shutil.copy(FIXTURES / "jobs/resources.json", tmp_path / "a.json")
    assert run_cli("replay", tmp_path, "--to", tmp_path / "z.jsonl").exit_code == 0
    assert (tmp_path / "z.jsonl").read_text() == run_cli("replay", jobs_file).stdout


def test_events_appended_to_an_input_file_are_not_read_back(tmp_path):
    shutil.copy(FIXTURES / "jobs/resources.json", tmp_path / "a.json")
    line_counts = []
    for _ in range(2):
        with LineageEmitter(tmp_path / "z.jsonl") as emitter:
            for _, run in zip(range(1000), read_stored(tmp_path), strict=False):
                emitter.emit(LineagePayloadBuilder().build(run))
        line_counts.append(emitter.report.sent)
    assert line_counts[1] == 2 * line_counts[0] == 2 * len(run_cli("replay", tmp_path / "a.json").stdout.splitlines())
