"""End-to-end CLI tests of hosted invocations, and of stored jobs replayed with --graph."""

import json
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest

from tests.command import run_cli
from tests.fakes.bigquery import FakeBigQuery
from tests.fakes.dataform_api import (
    COMMIT,
    REPOSITORY,
    SHOP_GRAPH_PATH,
    FakeDataform,
    load_shop_graph,
    make_completion_entry,
    make_hosted_labels,
    make_wrapper_script,
)
from tests.history import build_query_job, build_script_jobs, to_audit_entry, write_jobs
from tests.spec import parse_events

FIXTURES = SHOP_GRAPH_PATH.parent
SCHEMA_ARGUMENTS = ("--schemas", FIXTURES / "schemas.json")
ORDERS = "acme-analytics.shop.orders"
STATEMENTS_BY_ACTION = {
    "{schema}.{name}".format(**action["target"]): [task["statement"] for task in action.get("tasks", ())]
    for action in json.loads((FIXTURES / "execution.json").read_text())["actions"]
}


@pytest.fixture
def server(monkeypatch):
    with FakeDataform() as server, FakeBigQuery() as bigquery:
        for name, value in (server.env | bigquery.env).items():
            monkeypatch.setenv(name, value)
        server.bigquery = bigquery
        yield server


def run_cli_for_final_events(*args, **options):
    result = run_cli(*args, **options)
    assert result.exit_code == 0, result.stderr
    return {event["job"]["name"]: event for event in parse_events(result.stdout) if event["eventType"] != "START"}


def get_table_names(event):
    return [[dataset["name"] for dataset in event[side]] for side in ("inputs", "outputs")]


def get_lineage_by_job(events):
    """Return the table and column lineage, by job name, of the `events` that have an output."""
    return {
        name: (get_table_names(event), event["outputs"][0]["facets"].get("columnLineage"))
        for name, event in events.items()
        if event["outputs"]
    }


def replay_with_graph(tmp_path, jobs, record_format="resource"):
    write_jobs(tmp_path / "jobs.json", jobs, record_format)
    return run_cli_for_final_events(
        "replay", tmp_path / "jobs.json", "--graph", SHOP_GRAPH_PATH, "--location", "US", *SCHEMA_ARGUMENTS
    )


@pytest.mark.parametrize("expired", [False, True])
def test_wrapper_scripts_neither_add_nor_remove_edges(server, expired):
    compilation = server.add_compilation()
    name = server.add_invocation(compilation)
    if expired:
        server.expire_compilation(compilation)
    hosted = run_cli_for_final_events("dataform", name, *SCHEMA_ARGUMENTS)
    local = run_cli_for_final_events("dataform", SHOP_GRAPH_PATH, *SCHEMA_ARGUMENTS)
    error_table_job = "acme-analytics.shop_staging.clean_deliveries.acme-analytics.shop_staging.clean_deliveries_errors"
    assert get_lineage_by_job(hosted) == {
        name: lineage
        for name, lineage in get_lineage_by_job(local).items()
        if not (expired and name == error_table_job)
    }
    assert "acme-finance.reference.fx_rates" in get_table_names(hosted[ORDERS])[0]
    for assertion_name in (name for name in local if "shop_assertions" in name):
        assert get_table_names(hosted[assertion_name]) == get_table_names(local[assertion_name])


@pytest.mark.parametrize("expired", [False, True])
@pytest.mark.parametrize("branch", ["full", "incremental"])
def test_only_incremental_branch_reads_its_own_table(server, branch, expired):
    compilation = server.add_compilation()
    name = server.add_invocation(compilation, branch=branch)
    if expired:
        server.expire_compilation(compilation)
    assert (ORDERS in get_table_names(run_cli_for_final_events("dataform", name)[ORDERS])[0]) == (
        branch == "incremental"
    )


def test_child_jobs_determine_which_wrapper_branch_ran(server):
    name = server.add_invocation()
    details = next(
        entry["bigqueryAction"] for entry in server.action_lists[name] if entry["target"]["name"] == "orders"
    )
    full_query = next(table["query"] for table in load_shop_graph()["tables"] if table["target"]["name"] == "orders")
    step = (f"CREATE OR REPLACE TABLE `{ORDERS}` OPTIONS() AS ({full_query})", "CREATE_TABLE_AS_SELECT", [], ORDERS)
    for job in build_script_jobs(details["jobId"], details["sqlScript"], [step]):
        server.bigquery.add_jobs({**job, "jobReference": {**job["jobReference"], "projectId": "acme-pipelines"}})
    assert ORDERS in get_table_names(run_cli_for_final_events("dataform", name, "--no-fetch")[ORDERS])[0]
    assert ORDERS not in get_table_names(run_cli_for_final_events("dataform", name)[ORDERS])[0]


def test_action_event_links_to_job_source_code_and_invocation(server):
    name = server.add_invocation(states={"orders_have_customers": "FAILED"})
    events = run_cli_for_final_events("dataform", name)
    run = events[ORDERS]["run"]["facets"]
    job = events[ORDERS]["job"]["facets"]
    assert run["externalQuery"]["externalQueryId"].startswith("acme-pipelines.us.dataform-gcp-")
    assert run["gcp_bq_pipelines_run"]["runType"] == "hosted"
    assert run["parent"]["run"]["runId"] == events["acme-pipelines.shop"]["run"]["runId"]
    expected_location = {
        "url": "https://git.example.com/acme/shop.git",
        "path": "definitions/marts/orders.sqlx",
        "version": COMMIT,
    }
    assert expected_location.items() <= job["sourceCodeLocation"].items()
    failed = {name for name, event in events.items() if event["eventType"] == "FAIL"}
    assert failed == {"acme-pipelines.shop", "acme-analytics.shop_assertions.orders_have_customers"}


def test_secret_variable_in_executed_script_is_masked(server):
    graph = load_shop_graph()
    graph["projectConfig"]["vars"]["hashSecret"] = "pepper-71c2"
    graph["tables"][0]["query"] = "SELECT SHA256('pepper-71c2') AS salted"
    result = run_cli("dataform", server.add_invocation(server.add_compilation(graph)))
    assert "AS salted" in result.stdout
    assert "pepper-71c2" not in result.stdout + result.stderr


def test_documented_commands_produce_same_runs(server, tmp_path, monkeypatch):
    name = server.add_invocation(start_time=datetime.now(UTC) - timedelta(hours=1))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "entry.json").write_text(json.dumps(make_completion_entry(name)))
    (tmp_path / "graph.json").write_text(SHOP_GRAPH_PATH.read_text())
    jobs = [
        build_query_job(
            details["jobId"], details["sqlScript"], "SCRIPT", labels=make_hosted_labels(name, entry["target"])
        )
        for entry in server.action_lists[name]
        if (details := entry.get("bigqueryAction")) and "jobId" in details
    ]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs).replace("acme-billing", "acme-pipelines"))
    page = (FIXTURES.parent / "docs" / "hosted-dataform.md").read_text().replace("$ID", name.rpartition("/")[2])
    from_repository, from_invocation, from_log_entry, stored = (
        run_cli_for_final_events(*shlex.split(line)) for line in re.findall(r"```sh\nbq-lineage (.*)", page)
    )
    assert (
        from_repository
        == from_invocation
        == from_log_entry
        == run_cli_for_final_events("dataform", "-", input=json.dumps(make_completion_entry(name)))
    )
    assert get_lineage_by_job(stored).items() <= get_lineage_by_job(from_invocation).items()
    assert len(stored) > len(jobs)
    for job, event in stored.items():
        assert event["run"]["runId"] == from_invocation[job]["run"]["runId"]
        assert event["run"]["facets"]["parent"] == from_invocation[job]["run"]["facets"]["parent"]


def test_running_invocation_has_no_events_and_missing_invocation_exits_with_2(server):
    running = run_cli("dataform", server.add_invocation(polls=1))
    assert (running.exit_code, running.stdout) == (0, "")
    assert "unfinished" in running.stderr
    missing = run_cli("dataform", f"{REPOSITORY}/workflowInvocations/0")
    assert missing.exit_code == 2
    assert "not found" in missing.stderr


@pytest.mark.parametrize("record_format", ["resource", "row"])
def test_replayed_cli_jobs_match_runs_from_cli_log(tmp_path, record_format):
    log = (FIXTURES / "run.log").read_text()
    jobs = [
        build_query_job(job_id, STATEMENTS_BY_ACTION[name][step], "SCRIPT", start_offset_seconds=60 * index + 6 * step)
        for index, (name, ids) in enumerate(re.findall(r":  (\S+).*\n\s+jobId: (.*),", log))
        for step, job_id in enumerate(ids.split(", "))
    ]
    stored = replay_with_graph(tmp_path, jobs[::-1], record_format)
    from_log = run_cli_for_final_events(
        "dataform", SHOP_GRAPH_PATH, "--results", FIXTURES / "run.log", "--project", "acme-billing", *SCHEMA_ARGUMENTS
    )
    del from_log["acme-analytics.shop"]
    assert {name: (event["run"]["runId"], get_table_names(event)) for name, event in stored.items()} == {
        name: (event["run"]["runId"], get_table_names(event)) for name, event in from_log.items()
    }
    assert "parent" not in stored[ORDERS]["run"]["facets"]
    assert "dataQualityAssertions" in json.dumps(from_log)
    assert "dataQualityAssertions" not in json.dumps(stored)


@pytest.mark.parametrize("hosted", [False, True])
def test_job_older_than_graph_has_edges_of_executed_sql(tmp_path, hosted):
    orders = next(table for table in load_shop_graph()["tables"] if table["target"]["name"] == "orders")
    old_query = "SELECT order_id FROM `acme-raw.old.orders`"
    jobs = []
    for index, text in enumerate((old_query, orders["query"], old_query, orders["query"])):
        sql = f"create or replace table `{ORDERS}` as {text}"
        if hosted:
            sql = make_wrapper_script(
                "tables", orders if text != old_query else {**orders, "query": old_query, "incrementalQuery": old_query}
            )
        jobs.append(build_query_job(f"dataform-gcp-{index}", sql, "SCRIPT", start_offset_seconds=index * 60))
    write_jobs(tmp_path / "jobs.json", jobs)
    events = parse_events(run_cli("replay", tmp_path / "jobs.json", "--graph", SHOP_GRAPH_PATH).stdout)[1::2]
    assert [get_table_names(event)[0] == ["acme-raw.old.orders"] for event in events] == [True, False, True, False]
    assert {(event["job"]["namespace"], event["job"]["name"]) for event in events} == {("dataform", ORDERS)}


def test_truncated_job_uses_graph_sql_only_if_prefix_matches(tmp_path):
    target = "acme-analytics.shop.customers"
    full_sql = STATEMENTS_BY_ACTION["shop.customers"][0]
    texts = {
        "dataform-same": full_sql[: full_sql.index("FROM")],
        "dataform-old": full_sql[:60] + "x FROM acme-raw.old.cust",
    }
    inputs_by_job_id = {}
    for job_id, text in texts.items():
        entry = to_audit_entry(
            build_query_job(job_id, text, "CREATE_TABLE_AS_SELECT", ["acme-raw.old.customers"], target)
        )
        entry["protoPayload"]["metadata"]["jobChange"]["job"]["jobConfig"]["queryConfig"]["queryTruncated"] = True
        inputs_by_job_id[job_id] = get_table_names(
            run_cli_for_final_events("replay", "-", "--graph", SHOP_GRAPH_PATH, input=json.dumps(entry))[target]
        )[0]
    assert (
        inputs_by_job_id["dataform-same"]
        == get_table_names(run_cli_for_final_events("dataform", SHOP_GRAPH_PATH)[target])[0]
    )
    assert inputs_by_job_id["dataform-old"] == ["acme-raw.old.customers"]
