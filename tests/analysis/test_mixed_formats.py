"""Test that a job has one name and its best lineage, whichever record formats the input has."""

import json

import pytest

from tests.analysis.test_jobs import OUTPUT, TABLE_A
from tests.command import run_cli
from tests.fakes.bigquery import build_table_reference
from tests.history import EDGES, HISTORY, RECORD_FORMATS, build_job, build_query_job, to_jobs_view_row, write_jobs
from tests.work import get_table_edges, replay_jobs


def get_job_names(events):
    return {event["run"]["runId"]: event["job"]["name"] for event in events}


@pytest.mark.parametrize("record_format", RECORD_FORMATS)
def test_every_format_gives_same_job_names(tmp_path, record_format):
    settings = {"tableDefinitions": {"t": {"sourceUris": ["gs://b/in/*.csv"]}}}
    sql = f"INSERT {OUTPUT} (x) SELECT t.x FROM t JOIN {TABLE_A} USING (x)"
    jobs = [*HISTORY, build_query_job("external", sql, "INSERT", [TABLE_A], OUTPUT, settings=settings)]
    job_names = get_job_names(replay_jobs(tmp_path, *jobs, record_format=record_format))
    assert job_names == get_job_names(replay_jobs(tmp_path, *jobs))


@pytest.mark.parametrize("is_row_first", [True, False])
def test_resources_take_precedence_over_rows(tmp_path, is_row_first):
    sql = f"CREATE TABLE IF NOT EXISTS {OUTPUT} AS SELECT x FROM {TABLE_A}"
    skipped_job = build_query_job("skipped", sql, "CREATE_TABLE_AS_SELECT", [], OUTPUT)
    skipped_job["statistics"]["query"]["ddlOperationPerformed"] = "SKIP"
    resources = [*HISTORY, skipped_job]
    rows = list(map(to_jobs_view_row, resources))
    events = replay_jobs(tmp_path, *(rows + resources if is_row_first else resources + rows))
    assert get_table_edges(events) == get_table_edges(replay_jobs(tmp_path, *HISTORY))
    assert len(get_table_edges(events)) == len(EDGES)
    assert "CLONE" in {event["job"]["facets"]["jobType"]["jobType"] for event in events}


def test_graph_keeps_files_of_all_runs_that_share_job_name(tmp_path):
    loads = [
        build_job(
            bucket,
            "load",
            {"sourceUris": [f"gs://{bucket}/f.csv"], "destinationTable": build_table_reference(OUTPUT)},
            start_offset_seconds=10 * index,
        )
        for index, bucket in enumerate(("east", "west"))
    ]
    assert len(set(get_job_names(replay_jobs(tmp_path, *loads)).values())) == 1
    result = run_cli("explain", OUTPUT, write_jobs(tmp_path / "loads.json", loads), "--format", "json")
    graph_text = json.dumps(json.loads(result.stdout))
    assert "gs://east" in graph_text
    assert "gs://west" in graph_text
