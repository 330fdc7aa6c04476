"""Test that a week of a mixed warehouse gives its known graph, however the jobs are stored, ordered and split."""

import random
from datetime import timedelta

import pytest

from bq_lineage import LineagePayloadBuilder, read_jobs, read_stored
from tests.fakes.bigquery import FakeBigQuery
from tests.history import LAYOUTS, PROJECT, RECORD_FORMATS, START_TIME, write_jobs
from tests.mixed_history import HOURS_PER_WEEK, ExpectedRun, generate_workloads
from tests.test_cases import format_dataset

WORKLOADS = list(generate_workloads(seed=1, interval_hours=14))
JOBS = [job for workload in WORKLOADS for job in workload.jobs]
EXPECTED_RUNS = {job_id: run for workload in WORKLOADS for job_id, run in workload.expected_runs.items()}
ROW_FORMATS = ("row", "bq row")


def collect_events(runs):
    """Return the final event of each of `runs` by job id. No job may be reported twice or have child runs."""
    builder = LineagePayloadBuilder()
    events = {}
    for run in runs:
        assert run.job_ids[0] not in events
        _, events[run.job_ids[0]] = builder.build(run)
    return events


def summarize_event(event):
    output = event["outputs"][0] if event["outputs"] else {}
    columns = {
        name: {
            f"{source['name']}.{source['field']}"
            for source in field["inputFields"]
            if any(transformation["type"] == "DIRECT" for transformation in source["transformations"])
        }
        for name, field in output.get("facets", {}).get("columnLineage", {}).get("fields", {}).items()
    }
    return ExpectedRun(
        format_dataset(output) if output else None,
        set(map(format_dataset, event["inputs"])),
        {name: sources for name, sources in columns.items() if sources},
    )


def summarize_runs(runs):
    return {job_id: summarize_event(event) for job_id, event in collect_events(runs).items()}


def remove_files(run):
    inputs = {name for name in run.inputs if not name.startswith("gs://")}
    return ExpectedRun(None, inputs, {}) if run.output.startswith("gs://") else run._replace(inputs=inputs)


def get_end_time(job):
    return int(job["statistics"]["endTime"]) / 1000


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_shuffled_week_gives_known_graph_and_same_job_names(tmp_path, record_format):
    path = write_jobs(tmp_path / "shuffled.json", random.Random(2).sample(JOBS, len(JOBS)), record_format)
    events = collect_events(read_stored(path))
    expected_runs = EXPECTED_RUNS
    if record_format in ROW_FORMATS:
        expected_runs = {job_id: remove_files(run) for job_id, run in EXPECTED_RUNS.items()}
    assert {job_id: summarize_event(event) for job_id, event in events.items()} == expected_runs
    resource_events = collect_events(read_stored(write_jobs(tmp_path / "resources.json", JOBS)))
    assert {job_id: event["job"]["name"] for job_id, event in events.items()} == {
        job_id: event["job"]["name"] for job_id, event in resource_events.items()
    }


@pytest.mark.parametrize("seed", range(3))
def test_week_in_all_formats_at_once_gives_known_graph(tmp_path, seed):
    records = [RECORD_FORMATS[name](job) for name in ("resource", "bq row", "audit") for job in JOBS]
    random.Random(seed).shuffle(records)
    (tmp_path / "mixed.json").write_text(LAYOUTS["lines"](records))
    assert summarize_runs(read_stored(tmp_path / "mixed.json")) == EXPECTED_RUNS


def test_four_stored_shards_give_known_graph(tmp_path):
    path = write_jobs(tmp_path / "jobs.json", JOBS)
    assert summarize_runs(run for index in range(4) for run in read_stored(path, shard=(index, 4))) == EXPECTED_RUNS


def test_staging_names_do_not_create_jobs(tmp_path):
    events = collect_events(read_stored(write_jobs(tmp_path / "jobs.json", JOBS)))
    outputs = {run.output for run in EXPECTED_RUNS.values()}
    assert len({event["job"]["name"] for event in events.values()}) <= 2 * len(outputs)  # There are two sources.


@pytest.fixture
def bigquery(monkeypatch):
    with FakeBigQuery(page_size=100) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


def test_four_live_shards_give_known_graph(bigquery):
    bigquery.add_jobs(*JOBS)
    shards = (read_jobs(since=START_TIME, project=PROJECT, shard=(index, 4), fetch=False) for index in range(4))
    assert summarize_runs(run for shard in shards for run in shard) == EXPECTED_RUNS


@pytest.mark.parametrize("window_hours", [1, 2])
def test_hourly_live_windows_give_known_graph(bigquery, window_hours):
    reported_runs = {}
    for hour in range(1, HOURS_PER_WEEK + 1):
        now = START_TIME + timedelta(hours=hour)
        new_jobs = [job for job in JOBS if 0 < now.timestamp() - get_end_time(job) <= 3600]
        if new_jobs:
            bigquery.add_jobs(*new_jobs)
            runs = summarize_runs(read_jobs(since=now - timedelta(hours=window_hours), project=PROJECT, fetch=False))
            assert runs == {job_id: EXPECTED_RUNS.get(job_id) for job_id in runs}
            reported_runs |= runs
    assert reported_runs == EXPECTED_RUNS


def test_stored_hourly_exports_report_each_missing_writer_and_no_false_edge(tmp_path):
    jobs_by_hour = {}
    end_times = {job["jobReference"]["jobId"]: get_end_time(job) for job in JOBS}
    for job in JOBS:
        root_id = job["statistics"].get("parentJobId", job["jobReference"]["jobId"])
        jobs_by_hour.setdefault(end_times[root_id] // 3600, []).append(job)
    paths = [write_jobs(tmp_path / f"{hour}.json", jobs) for hour, jobs in jobs_by_hour.items()]
    complete_events = collect_events(read_stored(paths))
    assert {job_id: summarize_event(event) for job_id, event in complete_events.items()} == EXPECTED_RUNS
    events = collect_events(run for path in paths for run in read_stored(path))
    assert events.keys() == EXPECTED_RUNS.keys()
    partial_events = {key: event for key, event in events.items() if summarize_event(event) != EXPECTED_RUNS[key]}
    assert partial_events
    for job_id, event in partial_events.items():
        assert summarize_event(event).inputs <= EXPECTED_RUNS[job_id].inputs
        assert "not in the input" in str(event["run"]["facets"]["extractionError"])
        if event["job"]["facets"]["jobType"]["jobType"] != "EXTRACT":
            assert event["job"]["name"] == complete_events[job_id]["job"]["name"]
