"""End-to-end tests of the `replay` and `jobs` commands."""

import gzip
import json
import re
from pathlib import Path

import pytest

from bq_lineage import LineagePayloadBuilder, read_stored
from bq_lineage.model import Dataset
from bq_lineage.names import format_dataset
from tests import history
from tests.command import run_cli
from tests.fakes.bigquery import FakeBigQuery
from tests.fakes.storage import FakeStorage
from tests.history import EDGES, FILE_EDGES, HISTORY, RECORD_FORMATS, write_jobs
from tests.spec import parse_events, validate_events

ROOT = Path(__file__).parents[3]


def run_and_parse_events(*args, **options):
    result = run_cli(*args, **options)
    assert result.exit_code == 0, result.stderr
    return parse_events(result.stdout)


def format_name(dataset):
    return format_dataset(Dataset(dataset["namespace"], dataset["name"]))


def get_runs_by_edge(events):
    """Map each edge in `events` to the id and final event type of the run that produced it."""
    return {
        (format_name(source), format_name(output)): (event["run"]["runId"], event["eventType"])
        for event in events
        if event["eventType"] != "START"
        for source in event.get("inputs", ())
        for output in event.get("outputs", ())
    }


def get_column_facets(events):
    outputs = (output for event in events for output in event.get("outputs", ()))
    return {
        format_name(output): facet for output in outputs if (facet := output.get("facets", {}).get("columnLineage"))
    }


def sort_events(events):
    return sorted(events, key=lambda event: (event["run"]["runId"], event["eventType"]))


@pytest.fixture
def expected(tmp_path):
    return run_and_parse_events("replay", write_jobs(tmp_path / "expected.json"))


def test_history_produces_expected_edges(expected):
    assert set(get_runs_by_edge(expected)) == EDGES


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_each_record_format_produces_same_edges_and_run_ids(tmp_path, expected, record_format):
    events = run_and_parse_events("replay", write_jobs(tmp_path / "jobs.json", HISTORY[::-1], record_format))
    missing_edges = FILE_EDGES if record_format in ("row", "bq row") else ()
    assert get_runs_by_edge(events) == {
        edge: run for edge, run in get_runs_by_edge(expected).items() if edge not in missing_edges
    }
    assert get_column_facets(events) == get_column_facets(expected) != {}


def test_mixed_record_formats_produce_each_event_once(tmp_path, expected):
    events = run_and_parse_events(
        "replay",
        *(write_jobs(tmp_path / record_format, record_format=record_format) for record_format in RECORD_FORMATS),
    )
    assert sort_events(events) == sort_events(expected)


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_no_secret_reaches_event_or_message(tmp_path, record_format):
    result = run_cli("replay", write_jobs(tmp_path / "jobs.json", record_format=record_format), "--include-reads")
    assert "MERGE" in result.stdout
    assert [secret for secret in history.SECRETS if secret in result.stdout + result.stderr] == []


def test_python_api_and_cli_produce_same_events(tmp_path, expected):
    builder = LineagePayloadBuilder()
    assert (
        validate_events(event for run in read_stored([write_jobs(tmp_path / "a")]) for event in builder.build(run))
        == expected
    )


def test_live_and_stored_jobs_produce_same_events(expected):
    with FakeBigQuery(page_size=4) as server:
        server.add_jobs(*HISTORY)
        events = run_and_parse_events(
            "jobs", "--since", "2026-03-02T00:00:00Z", "--project", history.PROJECT, env=server.env
        )
    assert sort_events(events) == sort_events(expected)
    assert {request.method for request in server.requests} == {"GET"}


def test_cloud_storage_and_standard_input_are_read(expected):
    data = gzip.compress(history.LAYOUTS["lines"](HISTORY).encode())
    assert run_and_parse_events("replay", "-", input=data) == expected
    with FakeStorage(["acme-exports"]) as storage:
        storage.objects["acme-exports/jobs/000000000000.json.gz"] = data
        for path in ("gs://acme-exports/jobs", "gs://acme-exports/jobs/*.json.gz"):
            assert run_and_parse_events("replay", path, env=storage.env) == expected


def test_stored_events_are_replayed_unchanged(tmp_path, expected):
    assert run_and_parse_events("replay", write_jobs(tmp_path / "events.jsonl", expected)) == expected


def test_shards_together_produce_each_event_once(tmp_path, expected):
    shards = [run_and_parse_events("replay", write_jobs(tmp_path / "a"), "--shard", f"{index}/2") for index in (0, 1)]
    assert all(shards)
    assert sort_events(shards[0] + shards[1]) == sort_events(expected)


def test_children_without_script_produce_edges_under_script_run_id(tmp_path, expected):
    children = [job for job in HISTORY if "parentJobId" in job["statistics"]]
    events = get_runs_by_edge(run_and_parse_events("replay", write_jobs(tmp_path / "children.json", children)))
    assert len(events) == 2
    assert events.items() <= get_runs_by_edge(expected).items()


def test_invalid_record_exits_1_and_does_not_affect_other_records(tmp_path, expected):
    lines = history.LAYOUTS["lines"](HISTORY).splitlines()
    (tmp_path / "jobs.json").write_text("\n".join([*lines[:2], lines[2][:99], *lines[2:]]))
    result = run_cli("replay", tmp_path / "jobs.json")
    assert (result.exit_code, parse_events(result.stdout)) == (1, expected)
    assert "jobs.json:3: not valid JSON" in result.stderr


def test_csv_exits_2_and_explains_how_to_export_json():
    result = run_cli("replay", "-", input="project_id,job_id,query\np,j,SELECT 1\n")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "--format=json" in result.stderr


@pytest.mark.parametrize("file", ["resources.json", "information_schema.jsonl", "audit_log.jsonl"])
def test_fixtures_produce_expected_edges(file):
    assert set(get_runs_by_edge(run_and_parse_events("replay", ROOT / "fixtures/jobs" / file))) | FILE_EDGES == EDGES


def test_documented_export_query_has_every_column_that_is_read(tmp_path):
    select_list = re.search(r"SELECT\n(.*?)\nFROM jobs", (ROOT / "docs/replay.md").read_text(), re.DOTALL)[1]
    exported_columns = [item.split()[-1] for item in select_list.split(",")]
    rows = [{column: history.to_jobs_view_row(job).get(column) for column in exported_columns} for job in HISTORY]
    assert run_and_parse_events("replay", "-", input=json.dumps(rows)) == run_and_parse_events(
        "replay", write_jobs(tmp_path / "a", record_format="row")
    )
