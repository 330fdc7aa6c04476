"""Test lineage through staging tables, which are recognized by name or by being created and dropped."""

import pytest

from bq_lineage import read_sql, read_stored
from bq_lineage.errors import InvalidArgumentError
from bq_lineage.model import Dataset, Schema, SchemaField
from bq_lineage.temporary_tables.patterns import DEFAULT_MATCHER
from tests.analysis.test_jobs import OTHER_OUTPUT, OUTPUT, QUERY_ERROR, TABLE_A, TABLE_B, build_insert_step
from tests.analysis.test_related import COPY_JOB, SESSION_TABLE, build_reader_job, build_writer_job
from tests.command import run_cli
from tests.fakes.bigquery import build_table_reference
from tests.history import ANONYMOUS_TABLE, build_job, build_query_job, build_script_jobs, write_jobs
from tests.spec import parse_events
from tests.work import (
    build_events,
    get_column_sources,
    get_output_names,
    get_table_edges,
    get_unresolved_messages,
    replay_jobs,
)

STAGING_TABLE = f"{OUTPUT}__dbt_tmp"
UUID = "0c1d2e3f40514263a4b5c6d7e8f90a1b"


def build_create_step(table, source):
    return f"CREATE OR REPLACE TABLE {table} AS SELECT x FROM {source}", "CREATE_TABLE_AS_SELECT", [source], table


def build_drop_step(table):
    return f"DROP TABLE {table}", "DROP_TABLE", [], table


def build_jobs(*steps, interval_seconds=10, **options):
    return [
        build_query_job(f"j{9 - index}", *step, start_offset_seconds=interval_seconds * index, **options)
        for index, step in enumerate(steps)
    ]


@pytest.mark.parametrize(
    "name",
    [
        "d.o__dbt_tmp",
        "d.o__dbt_tmp093015123456",
        "d.o__dbt_tmp_20260301",
        f"d._bqc_{UUID}",
        "d.orders48213377120456",
        f"beam_temp_dataset_{UUID}.beam_temp_table_{UUID}",
        f"own.beam_temp_table_{UUID}",
        f"temp_dataset_beam_bq_job_QUERY_x_{UUID}.temp_table_beam_bq_job_QUERY_x_{UUID}",
        "d.beam_bq_job_LOAD_x_LOAD_STEP_1_00001",
        "d.__temp_mart__orders__123_k3x9ab0z",
        "d.users_airbyte_tmp",
        "d.users_ab_soft_reset",
        "d._airbyte_tmp_qzx_users",
        f"airbyte_internal.crmusers{UUID}",
    ],
)
def test_tool_staging_names_are_recognized(name):
    assert DEFAULT_MATCHER.is_staging(Dataset("bigquery", f"example.com:p.{name}"))


@pytest.mark.parametrize(
    "name",
    [
        "d.orders_tmp",
        "d.dbt_tmp",
        "d.events_20260301",
        "d.events20260301120000",
        "d.backup1772400000000",
        "d.backup_48213377120456",
        "d.cache_ab3f48213377120456",
        "sqlmesh__d.d__orders__1234567890",
        "temp_dataset_2026.orders",
        f"airbyte_internal.crm_raw__stream_{UUID}",
    ],
)
def test_user_table_names_are_not_recognized(name):
    assert not DEFAULT_MATCHER.is_staging(Dataset("bigquery", f"p.{name}"))


@pytest.mark.parametrize("pattern", ["work_*", "d.work_?", "p.*.work_1"])
def test_user_pattern_adds_staging_table(tmp_path, pattern):
    jobs = build_jobs(build_create_step("p.d.work_1", TABLE_A), build_insert_step(OUTPUT, "p.d.work_1"))
    path = write_jobs(tmp_path / "jobs.json", jobs)
    events = parse_events(run_cli("replay", path, "--staging-table", pattern).stdout)
    assert get_table_edges(events) == {(TABLE_A, OUTPUT)}
    other_events = build_events(read_stored(path, staging_tables="other.work_*"))
    assert get_table_edges(other_events) == {(TABLE_A, "p.d.work_1"), ("p.d.work_1", OUTPUT)}


@pytest.mark.parametrize("pattern", ["", "*.*", "a.b.c.d", "d..t", "^tmp.+$"])
def test_invalid_user_pattern_is_rejected(tmp_path, pattern):
    with pytest.raises(InvalidArgumentError, match="staging_tables"):
        read_stored(tmp_path, staging_tables=[pattern])


def test_missing_writer_is_reported_with_table_name(tmp_path):
    _, event = replay_jobs(tmp_path, *build_jobs(build_insert_step(OUTPUT, STAGING_TABLE)))
    assert (event["inputs"], get_output_names([event])) == ([], {OUTPUT})
    assert STAGING_TABLE in get_unresolved_messages(event)


def test_writer_before_drop_is_not_used(tmp_path):
    create, drop = build_create_step(STAGING_TABLE, TABLE_A), build_drop_step(STAGING_TABLE)
    assert not get_table_edges(
        replay_jobs(tmp_path, *build_jobs(create, drop, build_insert_step(OUTPUT, STAGING_TABLE)))
    )


def test_failed_writer_is_not_used(tmp_path):
    creates = [build_create_step(STAGING_TABLE, source) for source in (TABLE_A, TABLE_B)]
    jobs = build_jobs(*creates, build_insert_step(OUTPUT, STAGING_TABLE))
    jobs[1]["status"]["errorResult"] = dict(zip(("reason", "message"), QUERY_ERROR, strict=True))
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_A, OUTPUT)}


def test_failed_reader_keeps_job_name_and_does_not_report_missing_writer(tmp_path):
    insert = build_insert_step(OUTPUT, STAGING_TABLE)
    jobs = build_jobs(build_create_step(STAGING_TABLE, TABLE_A), insert, (insert[0], "INSERT", [], OUTPUT))
    jobs[2]["status"]["errorResult"] = dict(zip(("reason", "message"), QUERY_ERROR, strict=True))
    events = replay_jobs(tmp_path, *jobs)
    assert (len(events), len({event["job"]["name"] for event in events})) == (4, 1)
    assert not any("extractionError" in event["run"]["facets"] for event in events)


def test_staging_view_is_passed_through(tmp_path):
    create = f"CREATE VIEW {STAGING_TABLE} AS SELECT x FROM {TABLE_A}", "CREATE_VIEW", [], STAGING_TABLE
    sql = build_insert_step(OUTPUT, STAGING_TABLE)[0]
    reader = build_query_job("j", sql, "INSERT", [TABLE_A], OUTPUT, views=[STAGING_TABLE], start_offset_seconds=10)
    _, event = replay_jobs(tmp_path, reader, *build_jobs(create))
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x"}}


def test_chain_within_one_second_is_ordered_by_its_tables(tmp_path):
    second_table = f"{OTHER_OUTPUT}__dbt_tmp"
    steps = [build_create_step(STAGING_TABLE, TABLE_A), build_create_step(second_table, STAGING_TABLE)]
    steps += [build_insert_step(OUTPUT, second_table), build_drop_step(second_table)]
    jobs = build_jobs(*steps, interval_seconds=0.2, duration_seconds=0.1)
    assert get_table_edges(replay_jobs(tmp_path, *jobs, record_format="bq row")) == {(TABLE_A, OUTPUT)}


def test_star_passes_named_column_through_staging_table(tmp_path):
    create = f"CREATE TABLE {STAGING_TABLE} AS SELECT * FROM {TABLE_A}", "CREATE_TABLE_AS_SELECT", [TABLE_A]
    _, event = replay_jobs(tmp_path, *build_jobs((*create, STAGING_TABLE), build_insert_step(OUTPUT, STAGING_TABLE)))
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x"}}


def test_appending_queries_and_copy_are_combined(tmp_path):
    queries = [(f"SELECT x FROM {source}", "SELECT", [source], STAGING_TABLE) for source in (TABLE_A, TABLE_B)]
    tables = {"sourceTable": build_table_reference("p.d.c"), "destinationTable": build_table_reference(STAGING_TABLE)}
    jobs = build_jobs(*queries, build_insert_step(OUTPUT, STAGING_TABLE), interval_seconds=20)
    schemas = {Dataset("bigquery", "p.d.c"): Schema((SchemaField("x", "INT64"),))}
    _, event = replay_jobs(tmp_path, *jobs, build_job("copy", "copy", tables, start_offset_seconds=30), schemas=schemas)
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x", f"{TABLE_B}.x", "p.d.c.x"}}


def test_append_of_earlier_day_is_not_combined(tmp_path):
    queries = [(f"SELECT x FROM {source}", "SELECT", [source], STAGING_TABLE) for source in (TABLE_A, TABLE_B)]
    jobs = build_jobs(*queries, build_insert_step(OUTPUT, STAGING_TABLE), interval_seconds=25 * 3600)
    assert get_table_edges(replay_jobs(tmp_path, *jobs)) == {(TABLE_B, OUTPUT)}


def test_unresolved_writer_passes_on_its_listed_tables_and_its_error(tmp_path):
    create = f"CREATE TABLE {STAGING_TABLE} AS SOME NEW SYNTAX", "CREATE_TABLE_AS_SELECT", [TABLE_A], STAGING_TABLE
    _, event = replay_jobs(tmp_path, *build_jobs(create, build_insert_step(OUTPUT, STAGING_TABLE)))
    assert get_table_edges([event]) == {(TABLE_A, OUTPUT)}
    assert get_unresolved_messages(event)


@pytest.mark.parametrize("has_children", [True, False])
def test_script_passes_its_own_temporary_table_into_staging_table(tmp_path, has_children):
    own_table = f"p._script{'0' * 40}.t"
    steps = [
        (f"CREATE TEMP TABLE t AS SELECT x FROM {TABLE_A}", "CREATE_TABLE_AS_SELECT", [TABLE_A], own_table),
        (build_create_step(STAGING_TABLE, "t")[0], "CREATE_TABLE_AS_SELECT", [own_table], STAGING_TABLE),
    ]
    script_jobs = build_script_jobs("s", ";\n".join(step[0] for step in steps), steps)
    reader = build_query_job("j", *build_insert_step(OUTPUT, STAGING_TABLE), start_offset_seconds=60)
    _, event = replay_jobs(tmp_path, reader, *(script_jobs if has_children else script_jobs[:1]))
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x"}}


def test_result_of_script_is_passed_to_copy(tmp_path):
    own_table = f"p._script{'0' * 40}.t"
    steps = [
        (f"CREATE TEMP TABLE t AS SELECT x FROM {TABLE_A}", "CREATE_TABLE_AS_SELECT", [TABLE_A], own_table),
        ("SELECT x AS y FROM t", "SELECT", [own_table], ANONYMOUS_TABLE),
    ]
    _, event = replay_jobs(tmp_path, COPY_JOB, *build_script_jobs("s", ";\n".join(step[0] for step in steps), steps))
    assert get_column_sources(event) == {"y": {f"{TABLE_A}.x"}}


def test_rolled_back_insert_into_session_table_adds_no_source(tmp_path):
    insert = build_insert_step("t", TABLE_B)[0], "INSERT", [TABLE_B], SESSION_TABLE
    jobs = [
        build_query_job("insert", *insert, start_offset_seconds=10),
        build_query_job("rollback", "ROLLBACK", "ROLLBACK_TRANSACTION", start_offset_seconds=20),
    ]
    for job in jobs:
        job["statistics"]["transactionInfo"] = {"transactionId": "one"}
    events = replay_jobs(tmp_path, build_writer_job(TABLE_A, 0), *jobs, build_reader_job(30))
    assert get_table_edges(events) == {(TABLE_A, OUTPUT)}


@pytest.mark.parametrize("record_format", ["resource", "row"])
def test_script_with_dynamic_sql_hides_table_that_its_children_create_and_drop(tmp_path, record_format):
    steps = [build_create_step("p.d.work", TABLE_A), build_insert_step(OUTPUT, "p.d.work"), build_drop_step("p.d.work")]
    sql = f"{steps[0][0]}; EXECUTE IMMEDIATE @statement; {steps[2][0]}"
    events = replay_jobs(tmp_path, *build_script_jobs("s", sql, steps), record_format=record_format)
    assert (get_table_edges(events), get_output_names(events)) == ({(TABLE_A, OUTPUT)}, {OUTPUT})


def test_sql_files_hide_staging_table_only_if_they_write_and_read_it(tmp_path):
    paths = [tmp_path / "1.sql", tmp_path / "2.sql"]
    paths[0].write_text(build_create_step(STAGING_TABLE, TABLE_A)[0])
    paths[1].write_text(build_insert_step(OUTPUT, STAGING_TABLE)[0])
    assert get_table_edges(build_events(read_sql(paths))) == {(TABLE_A, OUTPUT)}
    assert get_table_edges(build_events(read_sql(paths[0]))) == {(TABLE_A, STAGING_TABLE)}
    assert get_table_edges(build_events(read_sql(paths[1]))) == {(STAGING_TABLE, OUTPUT)}
