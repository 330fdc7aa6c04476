import gzip
import io
import json
import os
import random
import sys
from datetime import UTC, datetime

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.model import OutputStatistics
from bq_lineage.sources.bigquery.stored import read_stored_runs
from bq_lineage.tally import Tally
from tests import history
from tests.history import HISTORY, LEDGER, ORDERS, RECORD_FORMATS, build_query_job, build_script_jobs, write_jobs

INSERT_STEP = (f"INSERT `{LEDGER}` SELECT * FROM `{ORDERS}`", "INSERT", [ORDERS], LEDGER)
SINGLE_JOB = build_query_job("plain", *INSERT_STEP)
SCRIPT_JOBS = build_script_jobs("parent", f"{INSERT_STEP[0]};\n{INSERT_STEP[0]};", [INSERT_STEP, INSERT_STEP])
EVENT = {
    "eventType": "COMPLETE",
    "eventTime": "2026-03-02T01:00:00Z",
    "run": {"runId": "0b0e9d0c-6f0e-4c55-9d53-0d7a4f1f6a11"},
    "job": {"namespace": "spark", "name": "nightly"},
}


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def read_runs(tally):
    def read_runs(*paths, project=None, location=None, is_in_shard=None):
        return list(read_stored_runs(paths, project=project, location=location, is_in_shard=is_in_shard, tally=tally))

    return read_runs


@pytest.fixture
def read_records_as_jobs(read_runs, tmp_path):
    """A function that writes its arguments to a file and returns the top-level jobs read from it."""

    def read_records_as_jobs(*records, **options):
        return [run.jobs[0] for run in read_runs(write_jobs(tmp_path / "jobs.json", records), **options)]

    return read_records_as_jobs


def get_id_tree(job):
    return {job.id: [get_id_tree(child) for child in job.children]} if job.children else job.id


def get_common_fields(job):
    """Return the fields of `job` that every record format has."""
    tables = [
        [dataset for dataset in datasets if dataset.namespace == "bigquery"]
        for datasets in (job.input_datasets, job.referenced_views, job.output_datasets)
    ]
    fields = (
        job.id,
        job.project,
        job.location,
        job.type,
        job.status,
        job.error,
        job.start_time,
        job.end_time,
        job.labels,
    )
    return fields, job.sql, job.legacy_sql, job.parent_id, tables, [get_common_fields(child) for child in job.children]


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_each_record_format_produces_same_jobs(read_runs, tally, tmp_path, record_format):
    expected = sorted(get_common_fields(run.jobs[0]) for run in read_runs(write_jobs(tmp_path / "a.json")))
    assert (
        sorted(
            get_common_fields(run.jobs[0])
            for run in read_runs(write_jobs(tmp_path / "b.json", record_format=record_format))
        )
        == expected
    )
    assert (len(expected), tally.unfinished, tally.refused) == (11, 2, 0)


@pytest.mark.parametrize("record_format", ["audit", "legacy audit"])
def test_audit_entries_have_files_schemas_and_default_dataset(read_records_as_jobs, record_format):
    def get_fields_by_id(jobs):
        return {
            job.id: (job.input_datasets, job.output_datasets, job.schema, job.default_dataset, job.lifecycle_change)
            for job in jobs
        }

    assert get_fields_by_id(read_records_as_jobs(*map(RECORD_FORMATS[record_format], HISTORY))) == get_fields_by_id(
        read_records_as_jobs(*HISTORY)
    )


@pytest.mark.parametrize("layout", history.LAYOUTS)
@pytest.mark.parametrize("envelope", history.ENVELOPES)
def test_layout_and_envelope_do_not_change_result(read_runs, tmp_path, layout, envelope):
    wrapped = write_jobs(tmp_path / "a.json", record_format="audit", layout=layout, envelope=envelope)
    assert read_runs(wrapped) == read_runs(write_jobs(tmp_path / "b.json", record_format="audit")) != []


def test_run_has_fields_of_its_job(read_runs, tmp_path):
    [run] = read_runs(
        write_jobs(
            tmp_path / "a.json",
            [build_query_job("j", *INSERT_STEP, error=("invalidQuery", "Bad."), duration_seconds=7)],
        )
    )
    assert (run.status, run.error, run.project, run.location) == ("FAIL", "Bad.", "acme-billing", "US")
    assert (run.start_time, (run.end_time - run.start_time).seconds) == (history.START_TIME, 7)
    assert (run.statements, run.job_ids) == ((INSERT_STEP[0],), ("j",))


def test_directories_globs_gzip_and_standard_input_are_read(read_runs, tmp_path, monkeypatch):
    expected = read_runs(write_jobs(tmp_path / "all.json"))
    (tmp_path / "parts/inner").mkdir(parents=True)
    write_jobs(tmp_path / "parts/a-000000", HISTORY[:6])
    (tmp_path / "parts/inner/b.gz").write_bytes(gzip.compress(history.LAYOUTS["array"](HISTORY[6:]).encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "all.json").read_bytes())))
    assert read_runs(tmp_path / "parts") == read_runs(tmp_path / "parts/**") == read_runs("-") == expected


@pytest.mark.parametrize(
    "timestamp",
    [
        "2026-03-02 01:00:05.25",
        "2026-03-02 01:00:05.250000 UTC",
        "2026-03-02 01:00:05.25+00",
        "2026-03-02T01:00:05.250000000Z",
        "2026-03-01T17:00:05.250-08:00",
        {"value": "2026-03-02T01:00:05.250Z"},
        "1.77241320525E9",
        1772413205.25,
        "1772413205250",
        1772413205250.0,
        1772413205250000,
    ],
    ids=str,
)
def test_each_timestamp_format_parses_to_same_time(read_records_as_jobs, timestamp):
    [job] = read_records_as_jobs(history.to_jobs_view_row(SINGLE_JOB) | {"end_time": timestamp})
    assert job.end_time == datetime(2026, 3, 2, 1, 0, 5, 250000, UTC)


@pytest.mark.parametrize("count", [12, "12", 12.0, "12.0"])
def test_counts_may_be_strings_or_floats(read_records_as_jobs, count):
    dml_statistics = {"inserted_row_count": count, "updated_row_count": "3", "deleted_row_count": None}
    assert read_records_as_jobs(history.to_jobs_view_row(SINGLE_JOB) | {"dml_statistics": dml_statistics})[
        0
    ].output_statistics == OutputStatistics(15)


def test_rows_with_null_structs_or_upper_case_columns_are_read(read_records_as_jobs):
    row = history.to_jobs_view_row(SINGLE_JOB)
    nulls = {"error_result": {"reason": None, "message": None}, "referenced_logical_views": None}
    assert (
        read_records_as_jobs(row | nulls)
        == read_records_as_jobs({key.upper(): value for key, value in row.items()})
        == read_records_as_jobs(row)
    )


@pytest.mark.parametrize("location", ["us", " us ", "region-us"])
def test_row_location_ignores_whitespace_and_region_prefix(read_records_as_jobs, location):
    assert read_records_as_jobs(history.to_jobs_view_row(SINGLE_JOB) | {"location": location})[0].location == "us"


def test_empty_export_logs_warning_and_is_not_invalid(read_records_as_jobs, tally, caplog):
    assert (read_records_as_jobs(), tally.refused) == ([], 0)
    assert "contains no records" in caplog.text


def test_project_and_location_apply_only_to_rows_that_lack_them(read_records_as_jobs, caplog):
    partial_row = {
        key: value
        for key, value in history.to_jobs_view_row(SINGLE_JOB).items()
        if key not in ("project_id", "location")
    }
    jobs = read_records_as_jobs(partial_row, history.to_jobs_view_row(SINGLE_JOB), project="other", location="EU")
    assert [(job.project, job.location) for job in jobs] == [("other", "EU"), ("acme-billing", "US")]
    assert read_records_as_jobs(partial_row) == []
    assert "--project" in caplog.text


def test_sql_truncated_by_audit_log_is_flagged(read_records_as_jobs):
    entry = history.to_audit_entry(SINGLE_JOB)
    entry["protoPayload"]["metadata"]["jobChange"]["job"]["jobConfig"]["queryConfig"]["queryTruncated"] = True
    long_entry = history.to_legacy_audit_entry(build_query_job("long", "SELECT 1" + " " * 50_000, "SELECT"))
    assert [
        job.sql_truncated
        for job in read_records_as_jobs(
            entry, long_entry, history.to_audit_entry(build_query_job("whole", *INSERT_STEP))
        )
    ] == [False, True, True]


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_query_parameters_and_email_addresses_are_discarded(read_records_as_jobs, record_format):
    jobs_text = repr(read_records_as_jobs(*map(RECORD_FORMATS[record_format], HISTORY)))
    assert "MERGE" in jobs_text
    assert history.USER not in jobs_text
    assert "parameter-9f3a" not in jobs_text


@pytest.mark.parametrize("record_format", ["resource", "row", "audit", "legacy audit"])
def test_children_join_their_script_in_any_order_and_across_files(
    read_runs, read_records_as_jobs, tmp_path, record_format
):
    jobs = build_script_jobs("long", f"LOOP {INSERT_STEP[0]}; END LOOP", [INSERT_STEP] * 12)
    expected = {"long": [job["jobReference"]["jobId"] for job in jobs[1:]]}
    for seed in range(3):
        shuffled = random.Random(seed).sample(jobs, len(jobs))
        [run] = read_runs(
            write_jobs(tmp_path / "a", shuffled[:5], record_format),
            write_jobs(tmp_path / "b", shuffled[5:], record_format),
        )
        assert get_id_tree(run.jobs[0]) == expected


def test_children_with_equal_timestamps_are_sorted_by_id_suffix(read_records_as_jobs):
    children = [build_query_job(f"script_job_ab_{number}", *INSERT_STEP, parent="parent") for number in (10, 2, 9)]
    assert get_id_tree(*read_records_as_jobs(SCRIPT_JOBS[0], *children)) == {
        "parent": [f"script_job_ab_{number}" for number in (2, 9, 10)]
    }


def test_nested_scripts_keep_their_own_children(read_records_as_jobs):
    inner, leaf = (
        build_query_job("inner", "CALL d.p()", "SCRIPT", parent="parent"),
        build_query_job("leaf", *INSERT_STEP, parent="inner"),
    )
    assert get_id_tree(*read_records_as_jobs(*map(history.to_jobs_view_row, (leaf, SCRIPT_JOBS[0], inner)))) == {
        "parent": [{"inner": ["leaf"]}]
    }


def test_children_without_script_become_one_run_with_script_id(read_records_as_jobs, caplog):
    [job] = read_records_as_jobs(*SCRIPT_JOBS[1:])
    assert (job.id, job.statement_type, job.sql, job.status) == ("parent", "SCRIPT", None, "COMPLETE")
    assert job.children == read_records_as_jobs(*SCRIPT_JOBS)[0].children
    assert "without their script" in caplog.text


def test_children_of_running_script_are_not_reported(read_records_as_jobs, tally):
    assert read_records_as_jobs(*SCRIPT_JOBS[1:], build_query_job("parent", "...", "SCRIPT", state="RUNNING")) == []
    assert tally.unfinished == 1


def test_legacy_children_join_script_that_contains_their_sql(read_records_as_jobs):
    other_step = ("DELETE d.t WHERE true", "DELETE", [], "p.d.t")
    other_jobs = build_script_jobs("other", f"{other_step[0]}; {other_step[0]}", [other_step] * 2)
    assert read_records_as_jobs(*map(history.to_legacy_audit_entry, SCRIPT_JOBS + other_jobs)) == [
        job._replace(child_count=None) for job in read_records_as_jobs(*SCRIPT_JOBS, *other_jobs)
    ]


def test_legacy_children_join_script_with_truncated_sql(read_records_as_jobs):
    truncated_jobs = build_script_jobs("cut", "-- " + "x" * 50_000, [INSERT_STEP, INSERT_STEP])
    assert [
        (job.id, len(job.children)) for job in read_records_as_jobs(*map(history.to_legacy_audit_entry, truncated_jobs))
    ] == [("cut", 2)]


def test_legacy_children_matching_two_scripts_join_neither(read_records_as_jobs):
    duplicate_jobs = build_script_jobs(
        "twin", SCRIPT_JOBS[0]["configuration"]["query"]["query"], [INSERT_STEP, INSERT_STEP]
    )
    jobs = read_records_as_jobs(*map(history.to_legacy_audit_entry, [*SCRIPT_JOBS, duplicate_jobs[0]]))
    assert [(job.sql is None, len(job.children)) for job in jobs] == [(False, 0), (False, 0), (True, 2)]


def test_jobs_with_cyclic_parent_ids_are_invalid(read_records_as_jobs, tally):
    jobs = read_records_as_jobs(
        build_query_job("a", *INSERT_STEP, parent="b"), build_query_job("b", *INSERT_STEP, parent="a"), SINGLE_JOB
    )
    assert ([job.id for job in jobs], tally.refused) == (["plain"], 1)


def test_job_in_several_records_is_reported_once(read_records_as_jobs, tally):
    running = [
        history.to_audit_entry(build_query_job(name, *INSERT_STEP, state="RUNNING"))
        for name in ("plain", "parent", "still_running")
    ]
    copies = [
        RECORD_FORMATS[record_format](job)
        for record_format in ("legacy audit", "audit", "resource")
        for job in (SINGLE_JOB, *SCRIPT_JOBS)
    ]
    jobs = read_records_as_jobs(*running, *copies, *running)
    assert [get_id_tree(job) for job in jobs] == [
        get_id_tree(job) for job in read_records_as_jobs(SINGLE_JOB, *SCRIPT_JOBS)
    ]
    assert tally.unfinished == 1


def test_same_id_in_two_projects_is_two_jobs(read_records_as_jobs):
    assert (
        len(
            read_records_as_jobs(
                history.to_jobs_view_row(SINGLE_JOB), history.to_jobs_view_row(SINGLE_JOB) | {"project_id": "other"}
            )
        )
        == 2
    )


@pytest.mark.parametrize("step", [1, -1])
def test_record_with_files_takes_precedence_over_record_without(read_records_as_jobs, step):
    assert read_records_as_jobs(*[history.to_jobs_view_row(HISTORY[0]), HISTORY[0]][::step]) == read_records_as_jobs(
        HISTORY[0]
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_input_spills_to_private_unlinked_file(tmp_path):
    step = ("SELECT 1 -- " + "x" * 500_000, "SELECT")
    path = write_jobs(tmp_path / "a.json", [*build_script_jobs("big", "...", [step] * 90), SINGLE_JOB])
    runs = read_stored_runs([path], project=None, location=None, is_in_shard=None, tally=Tally())

    def find_spill_files():
        links = {entry.path: os.path.realpath(entry.path) for entry in os.scandir("/proc/self/fd")}
        return [(name, os.stat(link).st_mode & 0o777) for link, name in links.items() if "etilqs" in name]

    assert next(runs).job_ids == ("plain",)
    [(name, mode)] = find_spill_files()
    assert (name.endswith("(deleted)"), mode) == (True, 0o600)
    assert [len(run.jobs[0].children) for run in runs] == [90]
    assert find_spill_files() == []


def test_shards_partition_by_top_level_job(read_records_as_jobs, tally):
    shards = [
        read_records_as_jobs(*HISTORY, is_in_shard=lambda name, shard=shard: len(name) % 2 == shard) for shard in (0, 1)
    ]
    assert tally.unfinished == 1
    assert all(shards)
    assert sorted(map(get_common_fields, shards[0] + shards[1])) == sorted(
        map(get_common_fields, read_records_as_jobs(*HISTORY))
    )


def test_records_without_reportable_job_are_counted_as_skipped(read_records_as_jobs, tally, caplog):
    table_read = {"logName": "x", "protoPayload": {"metadata": {"tableDataRead": {"jobName": "projects/p/jobs/j"}}}}
    dry_run = build_query_job("dry", *INSERT_STEP, dryRun=True)
    redacted = {"jobReference": SINGLE_JOB["jobReference"], "state": "DONE", "statistics": {"endTime": "1772413205250"}}
    assert read_records_as_jobs(table_read, dry_run, redacted, {"kind": "bigquery#jobList"}) == []
    assert (tally.skipped, tally.refused) == ({"not a job": 1, "dry run": 1, "no detail": 1}, 0)
    assert "projection=full" in caplog.text


def test_stored_events_pass_through(read_runs, tally, tmp_path):
    job_event = {key: EVENT[key] for key in ("eventTime", "job")}
    path = write_jobs(tmp_path / "a.json", [EVENT, job_event, EVENT | {"inputs": [{"name": "t"}]}])
    assert read_runs(path) == [EVENT, job_event]
    assert (tally.skipped, tally.refused) == ({}, 1)
    assert read_runs(path, is_in_shard=lambda key: key != EVENT["run"]["runId"]) == [job_event]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"customer": "private"}, "not a Job resource"),
        (history.to_jobs_view_row(SINGLE_JOB) | {"end_time": "private"}, "end_time: not a timestamp"),
        (history.to_jobs_view_row(SINGLE_JOB) | {"end_time": 1e300}, "end_time: not a timestamp"),
        (
            history.to_jobs_view_row(SINGLE_JOB) | {"referenced_tables": ["private"]},
            "referenced_tables: not a table reference",
        ),
        (history.to_jobs_view_row(SINGLE_JOB) | {"query": ["private"]}, "query: Input should be a valid string"),
        (history.to_jobs_view_row(SINGLE_JOB) | {"location": "private place"}, "location: not a location"),
        (history.to_jobs_view_row(SINGLE_JOB) | {"job_id": None}, "the job has no id"),
        (SINGLE_JOB | {"configuration": "private"}, "the job's configuration or statistics is not an object"),
        ({key: SINGLE_JOB[key] for key in ("jobReference", "configuration")}, "the job has no state and no timestamps"),
        ({"message": {"data": "private"}}, "the data inside it is not JSON"),
        ({"jobs": [{"kind": "bigquery#jobList"}, "private"]}, "item 2: not a JSON object"),
        (json.loads('{"data":' * 9 + "1" + "}" * 9), "wrapped in more than 6 envelopes"),
    ],
)
def test_invalid_record_is_reported_with_file_and_line_but_no_values(
    read_records_as_jobs, tally, caplog, record, reason
):
    assert [
        job.id
        for job in read_records_as_jobs(build_query_job("a", *INSERT_STEP), record, build_query_job("b", *INSERT_STEP))
    ] == ["a", "b"]
    assert tally.refused == 1
    assert f"jobs.json:2: {reason}" in caplog.text
    assert "private" not in caplog.text


def test_unreadable_file_raises_only_if_it_is_the_only_input(read_runs, tally, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("job_id,query\n")
    with pytest.raises(LineageError, match="CSV"):
        read_runs(tmp_path)
    write_jobs(tmp_path / "b.json", SCRIPT_JOBS)
    assert (len(read_runs(tmp_path)), tally.refused) == (1, 1)
    assert "a.csv: is CSV" in caplog.text


def test_jobs_before_truncation_of_gzip_file_are_kept(read_runs, tally, tmp_path, caplog):
    jobs = [build_query_job(f"job_{number}", *INSERT_STEP) for number in range(3000)]
    (tmp_path / "a.gz").write_bytes(gzip.compress(history.LAYOUTS["lines"](jobs).encode())[:-200])
    job_ids = [run.job_ids[0] for run in read_runs(tmp_path / "a.gz")]
    assert job_ids == [f"job_{number}" for number in range(len(job_ids))] != []
    assert tally.refused == 1
    assert "a.gz: the gzip data is truncated" in caplog.text


def test_file_with_only_invalid_records_raises(read_runs, tmp_path):
    with pytest.raises(LineageError, match="1,000 consecutive invalid records"):
        read_runs(write_jobs(tmp_path / "a.json", [{}] * 5000))
