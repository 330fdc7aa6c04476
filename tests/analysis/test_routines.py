"""Test the lineage of jobs that call stored functions and procedures, with and without their bodies."""

import pytest

from bq_lineage import read_jobs, read_sql
from tests.analysis.test_jobs import OTHER_OUTPUT, OUTPUT, TABLE_A, TABLE_B, TABLE_C, TEMPORARY_TABLE, build_insert_step
from tests.fakes.bigquery import FakeBigQuery
from tests.history import PROJECT, START_TIME, build_query_job, build_script_jobs
from tests.work import (
    build_events,
    get_column_sources,
    get_final_events,
    get_table_edges,
    get_unresolved_messages,
    make_table,
    replay_jobs,
    write_graph,
)

FUNCTION_SQL = f"INSERT {OUTPUT} (x) SELECT p.lib.scale(x) FROM {TABLE_A}"
FUNCTION_STEP = FUNCTION_SQL, "INSERT", [TABLE_A, TABLE_B, OUTPUT], OUTPUT
FUNCTION_BODY = f"(SELECT MAX(factor) FROM {TABLE_B} AS b) * n -- scaled"
INTEGER = {"typeKind": "INT64"}
PARAMETERS = [{"name": "n", "dataType": INTEGER}]


@pytest.fixture
def bigquery(monkeypatch):
    with FakeBigQuery() as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        server.add_table(TABLE_B, {"factor": "INT64"})
        yield server


def fetch_events(server, *jobs):
    server.add_jobs(*jobs)
    return build_events(read_jobs(since=START_TIME, project=PROJECT))


def test_unknown_function_adds_listed_tables_and_reports_missing_columns(tmp_path):
    _, event = replay_jobs(tmp_path, build_query_job("j", *FUNCTION_STEP))
    assert get_table_edges([event]) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}
    assert "body of a routine is unknown" in get_unresolved_messages(event)


def test_unknown_function_that_reads_no_table_is_not_reported(tmp_path):
    _, event = replay_jobs(tmp_path, build_query_job("j", FUNCTION_SQL, "INSERT", [TABLE_A, OUTPUT], OUTPUT))
    assert "extractionError" not in event["run"]["facets"]


def test_unknown_table_function_adds_listed_tables_beside_view(tmp_path):
    sql = f"INSERT {OUTPUT} (x) SELECT v.x FROM {TABLE_A} AS v JOIN p.lib.recent(3) USING (x)"
    events = replay_jobs(tmp_path, build_query_job("j", sql, "INSERT", [TABLE_B], OUTPUT, views=[TABLE_A]))
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}


def test_only_statement_that_calls_function_gets_listed_tables(tmp_path):
    steps = [
        (
            f"CREATE TEMP TABLE t AS SELECT p.lib.scale(x) AS x FROM {TABLE_A}",
            "CREATE_TABLE_AS_SELECT",
            [TABLE_A, TABLE_B],
            TEMPORARY_TABLE,
        ),
        (build_insert_step(OUTPUT, "t")[0], "INSERT", [TEMPORARY_TABLE], OUTPUT),
        (build_insert_step(OTHER_OUTPUT, "p.d.some_view")[0], "INSERT", [TABLE_C], OTHER_OUTPUT),
    ]
    events = replay_jobs(tmp_path, *build_script_jobs("s", ";\n".join(step[0] for step in steps), steps))
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT), ("p.d.some_view", OTHER_OUTPUT)}


def test_dataform_action_gets_tables_of_unknown_function_from_its_job(tmp_path):
    query = f"SELECT p.lib.scale(x) AS x FROM {TABLE_A}"
    graph = write_graph(tmp_path, tables=[make_table("o", query)])
    sql = f"create or replace table `{OUTPUT}` as {query}"
    job = build_query_job("dataform-1", sql, "CREATE_TABLE_AS_SELECT", [TABLE_A, TABLE_B], OUTPUT)
    event = get_final_events(replay_jobs(tmp_path, job, graph=graph))[OUTPUT]
    assert get_table_edges([event]) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}


def test_script_without_children_reports_unknown_function(tmp_path):
    parent, _ = build_script_jobs("s", f"BEGIN {FUNCTION_SQL}; END", [FUNCTION_STEP])
    assert "may be missing" in get_unresolved_messages(replay_jobs(tmp_path, parent)[1])


@pytest.mark.parametrize(
    ("call", "select_list", "expected_sources"),
    [
        ("CALL p.d.load()", "x, y", {"x": {f"{TABLE_A}.x"}, "y": {f"{TABLE_A}.y"}}),
        ("CALL p.d.load()", "x, loaded_at", {"x": {f"{TABLE_A}.x"}}),
        ("CALL p.d.load()", "x, a.z * rate", {"x": {f"{TABLE_A}.x"}, "y": {f"{TABLE_A}.z"}}),
        ("CALL p.d.load(1)", "a.x, y", {"x": {f"{TABLE_A}.x"}}),
        ("CALL p.d.load(1)", "x, SUM(z)", {"y": {f"{TABLE_A}.z"}}),
    ],
)
def test_child_of_unknown_procedure_has_only_certain_columns(tmp_path, call, select_list, expected_sources):
    step = f"INSERT {OUTPUT} (x, y) SELECT {select_list} FROM {TABLE_A} AS a", "INSERT", [TABLE_A], OUTPUT
    _, event = replay_jobs(tmp_path, *build_script_jobs("s", call, [step]))
    assert get_column_sources(event) == expected_sources
    assert ("extractionError" in event["run"]["facets"]) == (select_list != "x, y")


def test_fetched_function_gives_columns_and_keeps_job_name(bigquery, tmp_path):
    bigquery.add_routine("p.lib.scale", "SCALAR_FUNCTION", FUNCTION_BODY, arguments=PARAMETERS, returnType=INTEGER)
    job = build_query_job("j", *FUNCTION_STEP)
    _, event = fetch_events(bigquery, job)
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x", f"{TABLE_B}.factor"}}
    assert "extractionError" not in event["run"]["facets"]
    assert event["job"]["name"] == replay_jobs(tmp_path, job)[1]["job"]["name"]


def test_routine_modified_after_job_is_not_used_for_it(bigquery):
    modified_time = str(int(START_TIME.timestamp() + 50) * 1000)
    body = f"(SELECT MAX(c.y) FROM {TABLE_C} AS c)"
    bigquery.add_routine("p.lib.scale", "SCALAR_FUNCTION", body, arguments=PARAMETERS, lastModifiedTime=modified_time)
    jobs = [build_query_job(f"j{offset}", *FUNCTION_STEP, start_offset_seconds=offset) for offset in (10, 100)]
    events = sorted(fetch_events(bigquery, *jobs), key=lambda event: event["eventTime"])
    assert get_table_edges(events[:2]) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}
    assert get_table_edges(events[2:]) == {(TABLE_A, OUTPUT), (TABLE_C, OUTPUT)}


def test_fetched_procedure_distinguishes_parameters_from_columns(bigquery):
    step = f"INSERT {OUTPUT} (x, y) SELECT x, n FROM {TABLE_A}", "INSERT", [TABLE_A], OUTPUT
    array_type = {
        "typeKind": "ARRAY",
        "arrayElementType": {"typeKind": "STRUCT", "structType": {"fields": [{"name": "a", "type": INTEGER}]}},
    }
    parameters = [*PARAMETERS, {"name": "items", "mode": "IN", "dataType": array_type}]
    bigquery.add_routine("p.d.load", "PROCEDURE", f"BEGIN {step[0]}; END", arguments=parameters)
    _, event = fetch_events(bigquery, *build_script_jobs("s", "CALL p.d.load(1, [])", [step], start_offset_seconds=5))
    assert get_column_sources(event) == {"x": {f"{TABLE_A}.x"}, "y": set()}


def test_forbidden_routine_falls_back_to_listed_tables(bigquery):
    bigquery.inject_fault(403, path="/routines/")
    events = fetch_events(bigquery, build_query_job("j", *FUNCTION_STEP))
    assert get_table_edges(events) == {(TABLE_A, OUTPUT), (TABLE_B, OUTPUT)}


def test_sql_file_fetches_table_function_and_javascript_function(bigquery, tmp_path):
    body = "SELECT factor FROM d.b LIMIT n"
    bigquery.add_routine("p.lib.recent", "TABLE_VALUED_FUNCTION", body, arguments=PARAMETERS)
    bigquery.add_routine("p.lib.scale", "SCALAR_FUNCTION", "return n;", arguments=PARAMETERS, language="JAVASCRIPT")
    (tmp_path / "a.sql").write_text(f"CREATE TABLE {OUTPUT} AS SELECT p.lib.scale(factor) AS x FROM p.lib.recent(3)")
    _, event = build_events(read_sql(tmp_path / "a.sql", project="other", fetch=True))
    assert get_column_sources(event) == {"x": {f"{TABLE_B}.factor"}}
