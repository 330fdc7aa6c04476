"""Test lineage through the temporary tables and transactions that jobs share."""

from datetime import timedelta

import pytest

from bq_lineage import Tally, read_jobs
from tests.analysis.test_jobs import OTHER_OUTPUT, OUTPUT, TABLE_A, TABLE_B, build_insert_step
from tests.fakes.bigquery import FakeBigQuery, build_table_reference
from tests.history import ANONYMOUS_TABLE, PROJECT, START_TIME, build_job, build_query_job, build_script_jobs
from tests.work import build_events, get_output_names, get_table_edges, get_unresolved_messages, replay_jobs

SESSION_TABLE = f"{PROJECT}._{'1' * 40}._e154f0aa_5b29_492a_b464_a77c5f5a3dbd_t"
DEFAULT_DATASET_SETTINGS = {"defaultDataset": {"projectId": "p", "datasetId": "d"}}

SELECT_JOB = build_query_job("select", f"SELECT x FROM {TABLE_A}", "SELECT", [TABLE_B], views=[TABLE_A])
EXTRACT_JOB = build_job(
    "extract",
    "extract",
    {"sourceTable": build_table_reference(ANONYMOUS_TABLE), "destinationUris": ["gs://b/f"]},
    start_offset_seconds=20,
)
COPY_JOB = build_job(
    "copy",
    "copy",
    {"sourceTables": [build_table_reference(ANONYMOUS_TABLE)], "destinationTable": build_table_reference(OUTPUT)},
    start_offset_seconds=20,
)
CACHE_HIT_JOB = build_query_job("cached", f"SELECT x FROM {TABLE_A}", "SELECT", start_offset_seconds=10)


def build_writer_job(source, start_offset_seconds):
    sql = f"CREATE OR REPLACE TEMP TABLE t AS SELECT x FROM {source}"
    return build_query_job(
        f"fill{start_offset_seconds}",
        sql,
        "CREATE_TABLE_AS_SELECT",
        [source],
        SESSION_TABLE,
        start_offset_seconds=start_offset_seconds,
    )


def build_reader_job(start_offset_seconds):
    return build_query_job(
        f"use{start_offset_seconds}",
        build_insert_step(OUTPUT, "t")[0],
        "INSERT",
        [SESSION_TABLE],
        OUTPUT,
        start_offset_seconds=start_offset_seconds,
        settings=DEFAULT_DATASET_SETTINGS,
    )


@pytest.mark.parametrize("record_format", ["resource", "audit", "legacy audit"])
def test_extracted_or_copied_result_has_inputs_of_its_query(tmp_path, record_format):
    assert get_table_edges(
        replay_jobs(tmp_path, EXTRACT_JOB, COPY_JOB, CACHE_HIT_JOB, SELECT_JOB, record_format=record_format)
    ) == {
        (TABLE_A, "f"),
        (TABLE_A, OUTPUT),
    }


def test_result_of_missing_query_is_unresolved(tmp_path):
    events = replay_jobs(tmp_path, COPY_JOB)
    assert (get_table_edges(events), get_output_names(events)) == (set(), {OUTPUT})
    assert "not in the input" in get_unresolved_messages(events[1])


@pytest.mark.parametrize(
    "options",
    [
        {"since": START_TIME - timedelta(hours=1)},
        {"ids": [job["jobReference"]["jobId"] for job in (EXTRACT_JOB, SELECT_JOB, COPY_JOB)]},
    ],
)
def test_each_live_shard_finds_related_jobs_in_other_shards(monkeypatch, options):
    with FakeBigQuery() as bigquery:
        bigquery.add_jobs(SELECT_JOB, EXTRACT_JOB, COPY_JOB)
        for name, value in bigquery.env.items():
            monkeypatch.setenv(name, value)
        shards = [read_jobs(**options, project=PROJECT, shard=(index, 5)) for index in range(5)]
        events = build_events(run for shard in shards for run in shard)
    assert (get_table_edges(events), len(events)) == ({(TABLE_A, "f"), (TABLE_A, OUTPUT)}, 4)


def test_session_temporary_table_is_not_resolved_in_default_dataset(tmp_path):
    persistent_reader = build_query_job(
        "real", build_insert_step(OUTPUT, "t")[0], "INSERT", [], OUTPUT, settings=DEFAULT_DATASET_SETTINGS
    )
    events = replay_jobs(tmp_path, persistent_reader, build_reader_job(10))
    assert get_table_edges(events[:2]) == {("p.d.t", OUTPUT)}
    assert get_table_edges(events[2:]) == set()


def test_session_temporary_table_has_sources_as_of_read_time(tmp_path):
    tally = Tally()
    append_job = build_query_job(
        "more",
        build_insert_step("t", OTHER_OUTPUT)[0],
        "INSERT",
        [OTHER_OUTPUT, SESSION_TABLE],
        SESSION_TABLE,
        start_offset_seconds=20,
        settings=DEFAULT_DATASET_SETTINGS,
    )
    events = replay_jobs(
        tmp_path,
        build_writer_job(OUTPUT, 40),
        build_reader_job(30),
        append_job,
        build_writer_job(TABLE_A, 10),
        build_writer_job(TABLE_B, 0),
        tally=tally,
    )
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (OTHER_OUTPUT, OUTPUT)}
    assert tally.skipped == {"writes a temporary table": 4}


def test_script_reads_temporary_table_of_its_session(tmp_path):
    step = build_insert_step(OUTPUT, "t")[0], "INSERT", [SESSION_TABLE], OUTPUT
    parent, child = build_script_jobs(
        "s", f"DECLARE n INT64; {step[0]}", [step], start_offset_seconds=10, settings=DEFAULT_DATASET_SETTINGS
    )
    parent["statistics"]["sessionInfo"] = {"sessionId": "one"}
    assert get_table_edges(replay_jobs(tmp_path, parent, child, build_writer_job(TABLE_A, 0))) == {(TABLE_A, OUTPUT)}
    assert get_table_edges(replay_jobs(tmp_path, parent)) == set()


def test_write_rolled_back_by_later_job_has_no_edge(tmp_path):
    jobs = [
        build_query_job("kept", *build_insert_step(OUTPUT, TABLE_A)),
        build_query_job("commit", "COMMIT", "COMMIT_TRANSACTION", start_offset_seconds=10),
    ]
    jobs += [
        build_query_job("undone", *build_insert_step(OTHER_OUTPUT, TABLE_B), rows=3),
        build_query_job("back", "ROLLBACK", "ROLLBACK_TRANSACTION", start_offset_seconds=10),
    ]
    for job, transaction in zip(jobs, "aabb", strict=True):
        job["statistics"]["transactionInfo"] = {"transactionId": transaction}
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_A, OUTPUT)}
