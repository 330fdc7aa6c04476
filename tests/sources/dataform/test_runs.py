"""Runs from a graph alone or with a RunResult: their ids, times, project and location."""

import hashlib
import json
import os
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from bq_lineage import LineagePayloadBuilder, read_dataform
from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.cli.runs import read_runs
from bq_lineage.sources.dataform.credentials import DataformCredentials
from bq_lineage.tally import Tally
from tests.fakes.dataform_files import (
    FIXTURES,
    FIXTURES_3_0,
    format_success,
    make_table,
    make_target,
    write_file,
    write_graph,
)

EVENT_TIME = datetime(2027, 1, 2, 12, tzinfo=UTC)


def read_shop_runs(results=None, graph="graph.json", **options):
    return read_runs(FIXTURES / graph, results=results and FIXTURES / results, **{"tally": Tally(), **options})


def read_run_result(directory, status, *actions, tally=None):
    graph = write_graph(directory, tables=[make_table("p.d.a"), make_table("q.d.a")])
    results = write_file(directory / "result.json", json.dumps({"status": status, "actions": actions}))
    return read_runs(graph, results=results, project="billing", event_time=EVENT_TIME, tally=tally or Tally())


def make_action_result(name, status, *tasks):
    return {"target": make_target(name), "status": status, "tasks": tasks}


def make_task_result(status, job_id=None, **fields):
    return {"status": status, "metadata": {"bigquery": {"jobId": job_id}} if job_id else {}, **fields}


def test_graph_without_results_gives_declared_runs_for_enabled_actions():
    tally = Tally()
    parent_run, *runs = read_shop_runs(event_time=EVENT_TIME, tally=tally)
    assert (parent_run.invocation.run_type, parent_run.invocation.name) == ("declared", "acme-analytics.shop")
    assert (len(runs), tally.skipped) == (27, {"disabled": 1})
    assert all(run.declared and not run.job_ids and run.end_time == EVENT_TIME for run in (parent_run, *runs))
    web_events_run = next(run for run in runs if run.action.target.name.endswith("stg_web_events"))
    assert [statement.split()[0] for statement in web_events_run.statements] == ["DECLARE", "SELECT"]


def test_declared_invocation_id_depends_on_sql_and_date(tmp_path):
    def get_invocation_id(query, time):
        graph = write_graph(tmp_path, tables=[make_table("d.a", query=query)])
        return read_runs(graph, event_time=time, tally=Tally())[0].invocation.id

    assert get_invocation_id("SELECT 1", EVENT_TIME) == get_invocation_id("SELECT 1", EVENT_TIME + timedelta(hours=11))
    assert (
        len(
            {
                get_invocation_id("SELECT 1", EVENT_TIME),
                get_invocation_id("SELECT 2", EVENT_TIME),
                get_invocation_id("SELECT 1", EVENT_TIME + timedelta(1)),
            }
        )
        == 3
    )


def test_invocation_id_is_equal_across_formats_and_differs_for_rerun():
    invocations = [
        read_shop_runs(results, graph)[0].invocation
        for graph in ("graph.json", "execution.json")
        for results in ("run.log", "run-result.json", "run-result.proto.json")
    ]
    rerun = read_shop_runs("run-colour.log")[0].invocation
    assert len({(invocation.id, invocation.name) for invocation in invocations}) == 1
    assert (rerun.id != invocations[0].id, rerun.name) == (True, invocations[0].name)


def test_invocation_id_without_jobs_depends_on_file_modification_time(tmp_path):
    graph = write_graph(tmp_path, tables=[make_table("d.a")])
    log = write_file(tmp_path / "run.log", format_success("d.a"))

    def read_parent_run(time):
        os.utime(log, (time.timestamp(), time.timestamp()))
        return read_runs(graph, results=log, tally=Tally())[0]

    assert read_parent_run(EVENT_TIME).end_time == EVENT_TIME
    assert (
        read_parent_run(EVENT_TIME).invocation.id
        == read_parent_run(EVENT_TIME).invocation.id
        != read_parent_run(EVENT_TIME + timedelta(1)).invocation.id
    )


def test_both_run_result_formats_agree_with_log():
    def summarize_runs(runs):
        return {run.action.target: (run.status, run.job_ids, run.error) for run in runs[1:]}

    runs_from_cli_json = read_shop_runs("run-result.json", event_time=EVENT_TIME)
    assert runs_from_cli_json == read_shop_runs("run-result.proto.json")
    assert summarize_runs(runs_from_cli_json) == summarize_runs(read_shop_runs("run.log"))
    timing = json.loads((FIXTURES / "run-result.proto.json").read_text())["actions"][0]["timing"]
    assert [
        round(time.timestamp() * 1000) for time in (runs_from_cli_json[1].start_time, runs_from_cli_json[1].end_time)
    ] == [
        int(timing["startTimeMillis"]),
        int(timing["endTimeMillis"]),
    ]


def test_run_result_accepts_nulls_and_numeric_strings(tmp_path):
    timing = {"startTimeMillis": None, "endTimeMillis": {"low": "-681836921", "high": "418"}}
    _, run = read_run_result(
        tmp_path, "2", {**make_action_result("p.d.a", "2", make_task_result("2", errorMessage=None)), "timing": timing}
    )
    assert (run.status, run.end_time) == ("COMPLETE", datetime.fromtimestamp(1798909460.103, UTC))


def test_execution_graph_determines_is_incremental():
    def get_incremental_flags(graph):
        return {
            run.action.target.name: run.is_incremental for run in read_shop_runs(FIXTURES_3_0 / "run.log", graph)[1:]
        }

    assert set(get_incremental_flags(FIXTURES_3_0 / "graph.json").values()) == {None}
    assert get_incremental_flags(FIXTURES_3_0 / "execution.json")["acme-analytics.shop.orders"] is True


@pytest.mark.parametrize("results", ["run.log", "run-result.json"])
def test_results_of_cli_3_5_determine_is_incremental(results):
    is_incremental = {run.action.target.name: run.is_incremental for run in read_shop_runs(results)[1:]}
    assert (is_incremental["acme-analytics.shop.orders"], is_incremental["acme-analytics.shop.customers"]) == (
        True,
        None,
    )


def test_run_ids_of_cli_3_0_output_are_as_released():
    runs = read_dataform(FIXTURES_3_0 / "graph.json", results=FIXTURES_3_0 / "run.log", project="billing")
    run_ids = sorted(event["run"]["runId"] for run in runs for event in LineagePayloadBuilder().build(run))
    assert hashlib.sha256("".join(run_ids).encode()).hexdigest()[:16] == "7ad90151b4536319"


def test_executed_sql_replaces_compiled_sql_that_differs(tmp_path):
    sql = "create or replace table `p.d.a` as SELECT x FROM p.raw.actual"
    read_run_result(tmp_path, 2, make_action_result("p.d.a", 2, make_task_result(2, "one", compiledSql=sql)))
    _, run = read_dataform(tmp_path / "graph.json", results=tmp_path / "result.json")
    assert ([table.name for table in run.flows[0].inputs], run.statements) == (["p.raw.actual"], (sql,))


def test_run_result_whose_statements_all_lack_jobs_is_ambiguous(tmp_path, caplog):
    tally = Tally()
    assert (
        read_run_result(
            tmp_path, 3, make_action_result("p.d.a", 3, make_task_result(3, compiledSql="SELECT")), tally=tally
        )
        == []
    )
    assert (tally.refused, "whether this was a dry run" in caplog.text) == (1, True)


def test_run_result_distinguishes_same_name_actions_and_joins_errors(tmp_path):
    failure = make_action_result(
        "q.d.a", 3, make_task_result(3, "one", errorMessage="First"), make_task_result(4, errorMessage="Second")
    )
    runs = read_run_result(tmp_path, 3, failure, make_action_result("p.d.a", 2, make_task_result(2, "two")))
    assert [(run.action.target.name, run.status, run.job_ids, run.error) for run in runs[1:]] == [
        ("q.d.a", "FAIL", ("one",), "First; Second"),
        ("p.d.a", "COMPLETE", ("two",), None),
    ]


def test_cancelled_action_is_aborted_when_cli_reports_success(tmp_path):
    runs = read_run_result(
        tmp_path,
        4,
        make_action_result("p.d.a", 6, make_task_result(5)),
        make_action_result("q.d.a", 2, make_task_result(2, "one"), make_task_result(4)),
    )
    assert [run.status for run in runs] == ["ABORT"] * 3


def test_running_run_result_gives_only_finished_actions(tmp_path):
    tally = Tally()
    runs = read_run_result(
        tmp_path,
        "RUNNING",
        make_action_result("p.d.a", "SUCCESSFUL"),
        make_action_result("q.d.a", "RUNNING"),
        tally=tally,
    )
    assert ([run.action.target.name for run in runs], tally.unfinished) == (["p.d.a"], 2)


def test_dry_run_result_has_no_runs(tmp_path):
    tally = Tally()
    assert (
        read_run_result(
            tmp_path, 2, make_action_result("p.d.a", 2, make_task_result(2, compiledSql="SELECT 1")), tally=tally
        )
        == []
    )
    assert tally.skipped == {"dry run": 1}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (make_action_result("r.d.a", 2), "another project"),
        (
            {**make_action_result("p.d.a", 2), "timing": {"endTimeMillis": "9" * 30}},
            "endTimeMillis` has an invalid value",
        ),
    ],
)
def test_invalid_run_result_error_names_the_cause(tmp_path, action, message):
    with pytest.raises(LineageError, match=message):
        read_run_result(tmp_path, 2, action)


def test_options_override_credentials_and_graph_never_supplies_job_project(tmp_path, caplog):
    graph = shutil.copy(FIXTURES_3_0 / "graph.json", tmp_path)

    def get_job_settings(**options):
        return {
            (run.project, run.location) for run in read_dataform(graph, results=FIXTURES_3_0 / "run.log", **options)
        }

    assert get_job_settings() == {(None, "US")}
    assert "no externalQuery. Pass --project" in caplog.text
    write_file(tmp_path / ".df-credentials.json", '{"projectId": "billing", "location": "EU"}')
    assert get_job_settings() == {("billing", "EU")}
    assert get_job_settings(project="other") == {("other", "EU")}
    assert get_job_settings(location="asia-east1") == {("billing", "asia-east1")}


@pytest.mark.parametrize(
    ("graph_directory", "results", "expected_location"),
    [
        (FIXTURES_3_0, FIXTURES / "run.log", "US"),
        (FIXTURES_3_0, FIXTURES / "run-result.json", "US"),
        (FIXTURES, FIXTURES_3_0 / "run.log", "EU"),
        (FIXTURES, FIXTURES_3_0 / "run-result.json", "EU"),
        (FIXTURES, None, "US"),
        (FIXTURES_3_0, None, "EU"),
    ],
)
def test_cli_version_decides_between_default_and_credentials_location(
    graph_directory, results, expected_location, caplog
):
    runs = read_shop_runs(
        results, graph_directory / "graph.json", credentials=DataformCredentials(project="p", location="EU")
    )
    assert {run.location for run in runs} == {expected_location}
    assert ("Pass --location" in caplog.text) == (results is None)


def test_graph_and_results_cannot_both_be_standard_input():
    with pytest.raises(LineageError, match="not both"):
        read_runs("-", results="-", tally=Tally())
