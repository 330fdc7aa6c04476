from dataclasses import replace
from datetime import timedelta

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.graph import read_graph
from bq_lineage.sources.dataform.hosted.runs import read_hosted_runs
from bq_lineage.tally import Tally
from tests.fakes.dataform_api import (
    COMMIT,
    REPOSITORY,
    SHOP_GRAPH_PATH,
    START_TIME,
    FakeDataform,
    load_shop_graph,
    make_error_response,
)
from tests.fakes.http import FakeResponse

HOUR = timedelta(hours=1)


@pytest.fixture
def server(monkeypatch):
    with FakeDataform() as server:
        monkeypatch.setenv("DATAFORM_EMULATOR_HOST", server.url)
        yield server


def read_runs(name, tally=None, **options):
    return list(read_hosted_runs(name, tally=tally or Tally(), **{"retry_timeout": 30, **options}))


def index_by_action_name(runs):
    return {run.action.target.name.rpartition(".")[2]: run for run in runs if run.action}


def get_invocation_names(runs):
    return [f"{REPOSITORY}/workflowInvocations/{run.invocation.id}" for run in runs if not run.action]


def test_compilation_result_equals_graph_compiled_by_cli(server):
    graph = read_graph(SHOP_GRAPH_PATH)
    actions = tuple(  # The API does not report onSchemaChange.
        replace(action, incremental=action.incremental and action.incremental._replace(on_schema_change=None))
        for action in graph.actions
    )
    assert read_runs(server.add_invocation())[0].invocation.graph == replace(graph, actions=actions)


def test_suffixes_apply_to_default_project_and_dataset(server):
    compilation = server.add_compilation()
    server.resources[compilation]["codeCompilationConfig"] |= {"databaseSuffix": "dev", "schemaSuffix": "pr7"}
    graph = read_runs(server.add_invocation(compilation))[0].invocation.graph
    assert (graph.default_project, graph.default_dataset) == ("acme-analytics_dev", "shop_pr7")


def test_parent_run_precedes_runs_of_finished_actions(server):
    tally = Tally()
    states = {"orders": "FAILED", "customers": "SKIPPED", "sessions": "CANCELLED", "daily_sales": "PENDING"}
    name = server.add_invocation(states=states)
    parent_run, *actions = read_runs(name, tally)
    runs = index_by_action_name(actions)
    assert (parent_run.action, parent_run.status, parent_run.start_time) == (None, "ABORT", START_TIME)
    assert parent_run.end_time == START_TIME + timedelta(minutes=10)
    assert (runs["orders"].status, runs["orders"].error) == ("FAIL", "Query error: Division by zero.")
    assert (runs["sessions"].status, runs["stg_orders"].status) == ("ABORT", "COMPLETE")
    assert not runs.keys() & {"customers", "daily_sales", "legacy_orders"}
    assert tally.skipped == {"not run": 2, "disabled": 1}
    assert len(actions) == len(server.action_lists[name]) - 3
    assert all(run.invocation is parent_run.invocation and run.start_time < run.end_time for run in actions)


def test_action_cancelled_before_start_has_no_run(server):
    name = server.add_invocation(states={"monthly_revenue": "CANCELLED"})
    del server.action_lists[name][0]["invocationTiming"]
    assert "monthly_revenue" not in index_by_action_name(read_runs(name))


def test_job_ids_contain_only_bigquery_jobs(server):
    name = server.add_invocation()
    runs = index_by_action_name(read_runs(name))
    assert runs["monthly_revenue"].job_ids == (server.action_lists[name][0]["bigqueryAction"]["jobId"],)
    assert runs["clean_deliveries"].job_ids[0].startswith("dataform-gcp-")
    assert runs["churn_review"].job_ids == ()


def test_unit_tests_are_counted_as_skipped(server):
    tally = Tally()
    compilation = server.add_compilation()
    name = server.add_invocation(compilation)
    target = {"database": "p", "schema": "d", "name": "a_test"}
    server.action_lists[compilation].append({"target": target, "bigqueryUnitTest": {"testQuery": "SELECT 1"}})
    server.action_lists[name].append({"target": target, "state": "SUCCEEDED", "bigqueryUnitTestAction": {}})
    assert "a_test" not in index_by_action_name(read_runs(name, tally))
    assert tally.skipped["unit test"] == 1


def test_property_graph_reads_its_node_and_edge_tables(server):
    compilation = server.add_compilation()
    name = server.add_invocation(compilation)
    graph, nodes, edges = ({"database": "p", "schema": "d", "name": name} for name in ("g", "people", "knows"))
    member = {"nodes": [{"dataSource": nodes}], "edges": [{"dataSource": edges}], "graphBody": "NODE TABLES (people)"}
    server.action_lists[compilation].append({"target": graph, "propertyGraph": member})
    server.action_lists[name].append({"target": graph, "state": "SUCCEEDED", "bigqueryAction": {"jobId": "j"}})
    assert [source.name for source in index_by_action_name(read_runs(name))["g"].action.sources] == [
        "p.d.people",
        "p.d.knows",
    ]


def test_project_and_location_default_to_repository_and_compilation(server):
    graph = load_shop_graph()
    graph["projectConfig"]["defaultLocation"] = "europe-west2"
    compilation = server.add_compilation(graph)
    name = server.add_invocation(compilation)
    assert {(run.project, run.location) for run in read_runs(name)} == {("acme-pipelines", "europe-west2")}
    assert {(run.project, run.location) for run in read_runs(name, project="p", location="EU")} == {("p", "EU")}
    server.expire_compilation(compilation)
    assert {run.location for run in read_runs(name)} == {"europe-west2"}


@pytest.mark.parametrize(
    ("remote_url", "expected_url"),
    [
        ("https://ci:s3cret@git.example.com/acme/shop.git", "https://git.example.com/acme/shop.git"),
        ("https://s3cret@git.example.com/acme/shop.git", "https://git.example.com/acme/shop.git"),
        ("https://ci:s3/cr@et#@git.example.com/acme/shop.git", "https://git.example.com/acme/shop.git"),
        ("https://git.example.com/acme/shop.git?private_token=s3cret", "https://git.example.com/acme/shop.git"),
        ("git@git.example.com:acme/shop.git", "git@git.example.com:acme/shop.git"),
        ("ssh://ada@example.com@git.example.com:2022/acme/shop", "ssh://git.example.com:2022/acme/shop"),
        ("", None),
    ],
)
def test_git_url_credentials_are_removed(server, remote_url, expected_url):
    server.resources[REPOSITORY]["gitRemoteSettings"]["url"] = remote_url
    invocation = read_runs(server.add_invocation())[0].invocation
    assert (invocation.repository_url, invocation.commit) == (expected_url, COMMIT)


@pytest.mark.parametrize(
    ("branch", "full_refresh", "expected"),
    [(None, False, None), (None, True, False), ("full", False, False), ("incremental", False, True)],
)
def test_incremental_run_is_detected_from_script_or_full_refresh(server, branch, full_refresh, expected):
    runs = index_by_action_name(
        read_runs(server.add_invocation(branch=branch, fullyRefreshIncrementalTablesEnabled=full_refresh))
    )
    assert {runs[name].is_incremental for name in ("orders", "sessions", "stg_web_events")} == {expected}
    assert runs["customers"].is_incremental is None


def test_incremental_detection_ignores_post_operations_and_refresh_of_protected_table(server):
    graph = load_shop_graph()
    orders = next(table for table in graph["tables"] if table["target"]["name"] == "orders")
    orders |= {"protected": True, "postOps": ["INSERT INTO `acme-analytics.shop.orders` (order_id) VALUES (0)"]}
    compilation = server.add_compilation(graph)
    refreshed = server.add_invocation(compilation, fullyRefreshIncrementalTablesEnabled=True)
    assert index_by_action_name(read_runs(refreshed))["orders"].is_incremental is None
    assert (
        index_by_action_name(read_runs(server.add_invocation(compilation, branch="full")))["orders"].is_incremental
        is False
    )


def test_since_selects_by_end_time_and_fetches_each_compilation_once(server):
    compilation = server.add_compilation()
    tally = Tally()
    for hours in range(2, 8):
        server.add_invocation(compilation, start_time=START_TIME - hours * HOUR)
    long_invocation = server.add_invocation(compilation, start_time=START_TIME - 5 * HOUR, duration_seconds=7 * 3600)
    short_invocation = server.add_invocation(compilation, start_time=START_TIME)
    server.add_invocation(compilation, start_time=START_TIME, polls=1)
    assert get_invocation_names(read_runs(REPOSITORY, tally, since=START_TIME)) == [short_invocation, long_invocation]
    assert tally.unfinished == 1
    assert sum(request.path.endswith(compilation) for request in server.requests) == 1


def test_running_invocation_is_unfinished_unless_wait_is_set(server):
    name = server.add_invocation(polls=2)
    tally = Tally()
    assert read_runs(name, tally) == []
    assert tally.unfinished == 1
    assert get_invocation_names(read_runs(name, wait=30)) == [name]


def test_wait_times_out_and_still_returns_finished_invocations(server):
    finished = server.add_invocation()
    tally = Tally()
    server.add_invocation(polls=1000)
    assert get_invocation_names(read_runs(REPOSITORY, tally, since=START_TIME, wait=0.3)) == [finished]
    assert tally.unfinished == 1


def test_dataform_lineage_emission_logs_one_warning(server, caplog):
    read_runs(server.add_invocation(effectiveLineageEmissionMode="DISABLED"))
    assert not caplog.text
    for _ in range(2):
        server.add_invocation(effectiveLineageEmissionMode="ENABLED")
    read_runs(REPOSITORY, since=START_TIME)
    assert caplog.text.count("already sent its own") == 1


@pytest.mark.parametrize(
    "fault", [make_error_response(503), make_error_response(429), FakeResponse(502, b"<html>Bad gateway</html>"), None]
)
def test_transient_error_between_pages_loses_and_duplicates_nothing(server, fault):
    name = server.add_invocation()
    expected = read_runs(name)
    server.inject_fault(f"{name}:query", fault, times=2, after=2)
    request_count = len(server.requests)
    assert read_runs(name) == expected
    assert len(server.requests) == 2 * request_count + 2


def test_stalled_call_times_out_and_is_retried(server):
    name = server.add_invocation()
    server.inject_fault(name, 30)
    assert get_invocation_names(read_runs(name, retry_timeout=2.4)) == [name]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            make_error_response(403, "SERVICE_DISABLED", consumer="projects/42"),
            "enable dataform.googleapis.com --project 42",
        ),
        (make_error_response(403, "IAM_PERMISSION_DENIED"), "roles/dataform.viewer on project acme-pipelines"),
        (FakeResponse(403, b"<html>No</html>"), "permission denied"),
        (make_error_response(401), "credentials.*gcloud auth application-default login"),
        (make_error_response(404), "not found"),
        (make_error_response(400), "the call to the Dataform API failed \\(HTTP 400\\)"),
        (FakeResponse(200, b"<html>Sign in</html>"), "the call to the Dataform API failed"),
        (make_error_response(503), "kept failing \\(HTTP 503\\)"),
    ],
)
def test_persistent_error_names_resource_and_fix(server, fault, message):
    name = server.add_invocation()
    server.inject_fault(name, fault, times=10_000)
    with pytest.raises(LineageError, match=f"^Cannot read {name}: .*{message}"):
        read_runs(name, retry_timeout=0.9 if fault.status == 503 else 30)


@pytest.mark.parametrize("credentials", [None, {"type": "service_account"}])
def test_missing_or_invalid_credentials_error_names_fix(credentials):
    # The tests' GOOGLE_APPLICATION_CREDENTIALS names a missing file, so this fails before a client is created.
    with pytest.raises(LineageError, match="Download it again" if credentials else "Run `gcloud auth"):
        read_runs(f"{REPOSITORY}/workflowInvocations/1", credentials=credentials)


def test_emulator_receives_no_credentials(server, monkeypatch):
    from google.oauth2.credentials import Credentials

    monkeypatch.setenv("DATAFORM_EMULATOR_HOST", server.url.removeprefix("http://"))
    assert read_runs(server.add_invocation(), credentials=Credentials("a-token"))
    assert not any("Authorization" in request.headers for request in server.requests)


def test_deleted_invocation_does_not_affect_others(server):
    deleted = server.add_invocation()
    readable = server.add_invocation()
    tally = Tally()
    del server.action_lists[deleted]
    assert get_invocation_names(read_runs(REPOSITORY, tally, since=START_TIME)) == [readable]
    assert tally.refused == 1


def test_unreadable_repository_omits_only_git_url(server, caplog):
    server.inject_fault(REPOSITORY, make_error_response(403))
    assert read_runs(server.add_invocation())[0].invocation.repository_url is None
    assert "dataform.repositories.get" in caplog.text


def test_actions_are_inferred_from_scripts_when_compilation_expired(server, caplog):
    compilation = server.add_compilation()
    name = server.add_invocation(compilation)
    compiled_runs = index_by_action_name(read_runs(name))
    server.expire_compilation(compilation)
    inferred_runs = index_by_action_name(read_runs(name))
    assert "expired" in caplog.text
    assert {name: (run.action.type, run.action.kind) for name, run in inferred_runs.items()} == {
        name: (run.action.type, run.action.kind) for name, run in compiled_runs.items()
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (REPOSITORY, "since: is required to read the repository"),
        ("projects/p/repositories/r", "name: must have the format"),
        (f"{REPOSITORY}/../x", "name: must have the format"),
    ],
)
def test_invalid_name_or_missing_since_raises_before_any_request(server, name, message):
    with pytest.raises(LineageError, match=message):
        read_runs(name)
    assert not server.requests
