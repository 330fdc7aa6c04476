"""The events that `LineagePayloadBuilder` builds: their ids, parents and facets."""

import uuid
from datetime import timedelta

import pytest

from bq_lineage import read_dataform
from bq_lineage.model import Parent
from tests.history import build_query_job
from tests.work import (
    FIXTURES,
    NOON,
    build_declared_events,
    build_events,
    get_final_events,
    get_table_edges,
    make_action,
    make_table,
    replay_jobs,
    write_graph,
)


def build_shop_events(results="run.log", project="acme-billing", **builder_options):
    runs = read_dataform(FIXTURES / "graph.json", results=FIXTURES / results, project=project, event_time=NOON)
    return build_events(runs, **builder_options)


@pytest.fixture(scope="module")
def events():
    return build_shop_events()


def get_run_ids(events):
    return {event["job"]["name"]: event["run"]["runId"] for event in events}


def test_start_and_final_events_have_same_datasets_and_parent(events):
    for start, final in zip(events[::2], events[1::2], strict=True):
        assert (start["eventType"], start["run"]["runId"]) == ("START", final["run"]["runId"])
        assert get_table_edges([start]) == get_table_edges([final])
        assert start["run"]["facets"].get("parent") == final["run"]["facets"].get("parent")
        assert all(set(dataset) == {"namespace", "name"} for dataset in start["inputs"] + start["outputs"])
        assert not {"externalQuery", "errorMessage"} & set(start["run"]["facets"])
        assert len(final["outputs"]) <= 1
    assert len(set(get_run_ids(events).values())) == len(events) // 2
    assert all(uuid.UUID(run_id).version == 5 for run_id in get_run_ids(events).values())


def test_external_query_uses_credentials_project_and_route_uses_target_project(events):
    action_events = [
        event for event in get_final_events(events).values() if "gcp_bq_pipelines_job" in event["job"]["facets"]
    ]
    facets = [event["run"]["facets"] for event in action_events]
    assert all(facet["externalQuery"]["externalQueryId"].startswith("acme-billing.us.dataform-") for facet in facets)
    assert [facet["bq_lineage"]["project"] for facet in facets] == [
        event["job"]["name"].split(".")[0] for event in action_events
    ]


def test_external_query_is_omitted_without_credentials_project():
    assert not any("externalQuery" in event["run"]["facets"] for event in build_shop_events(project=None))


def test_only_fail_events_have_error_message(events):
    assert {event["eventType"] for event in events if "errorMessage" in event["run"]["facets"]} == {"FAIL"}
    assert all("errorMessage" in event["run"]["facets"] for event in events if event["eventType"] == "FAIL")


def test_assertion_result_is_on_asserted_table(events):
    success_by_event_type = {
        event["eventType"]: source["inputFacets"]["dataQualityAssertions"]["assertions"][0]["success"]
        for event in events
        for source in event["inputs"]
        if "inputFacets" in source
    }
    assert success_by_event_type == {"COMPLETE": True, "FAIL": False}


def test_run_ids_match_across_result_formats_and_differ_for_rerun(events):
    assert get_run_ids(build_shop_events("run-result.json", project=None)) == get_run_ids(events)
    assert not set(get_run_ids(build_shop_events("run-colour.log")).values()) & set(get_run_ids(events).values())


def test_run_ids_are_stable_across_releases(tmp_path):
    namespace = uuid.uuid5(uuid.NAMESPACE_URL, "urn:bq-lineage:run")
    [start, _] = replay_jobs(tmp_path, build_query_job("j", "DELETE p.d.o WHERE true", "DELETE", [], "p.d.o"))
    assert start["run"]["runId"] == str(uuid.uuid5(namespace, "job\nacme-billing\nj"))


def test_declared_run_id_changes_with_date_and_sql(tmp_path):
    def get_run_id(sql, hours):
        path = write_graph(tmp_path, tables=[make_table("t", sql)])
        return get_run_ids(build_events(read_dataform(path, event_time=NOON + timedelta(hours=hours))))["p.d.t"]

    assert get_run_id("SELECT 1", 0) == get_run_id("SELECT 1", 11)
    assert len({get_run_id("SELECT 1", 0), get_run_id("SELECT 1", 12), get_run_id("SELECT 2", 0)}) == 3


def test_additional_output_has_child_run_with_only_its_inputs(tmp_path):
    statements = ["CREATE TABLE p.d.op AS SELECT x FROM p.d.a", "INSERT p.d.log (x) SELECT x FROM p.d.b"]
    events = build_declared_events(tmp_path, operations=[make_action("op", queries=statements, hasOutput=True)])
    action_event = events["p.d.op"]
    child_event = events["p.d.op.p.d.log"]
    assert (get_table_edges([action_event]), get_table_edges([child_event])) == (
        {("p.d.a", "p.d.op")},
        {("p.d.b", "p.d.log")},
    )
    parent = child_event["run"]["facets"]["parent"]
    assert parent["run"]["runId"] == action_event["run"]["runId"]
    assert parent["root"]["run"]["runId"] == events["p.d"]["run"]["runId"]


def test_delete_and_merge_on_same_table_have_different_job_names(tmp_path):
    merge = "MERGE p.d.o USING p.d.a ON false WHEN NOT MATCHED THEN INSERT ROW"
    jobs = (
        build_query_job("j", "DELETE p.d.o WHERE true", "DELETE", [], "p.d.o"),
        build_query_job("k", merge, "MERGE", [], "p.d.o"),
    )
    assert [name.rpartition(".")[0] for name in get_final_events(replay_jobs(tmp_path, *jobs))] == [
        "p.d.o.delete",
        "p.d.o.merge",
    ]


def test_descriptions_and_tags_are_in_output_facets(tmp_path):
    descriptor = {"description": "Sales", "columns": [{"path": ["s", "x"], "description": "Net"}]}
    sales = make_table(
        "t", "SELECT STRUCT([1] AS x) AS s", type="view", actionDescriptor=descriptor, tags=["daily", "a:b"]
    )
    facets = build_declared_events(tmp_path, tables=[sales])["p.d.t"]["outputs"][0]["facets"]
    assert facets["schema"]["fields"][0]["fields"] == [{"name": "x", "type": "ARRAY<INT64>", "description": "Net"}]
    assert (facets["documentation"]["description"], facets["datasetType"]["datasetType"]) == ("Sales", "VIEW")
    assert [(tag["key"], tag["value"]) for tag in facets["tags"]["tags"]] == [("daily", "true"), ("a", "b")]


def test_external_parent_is_root_of_every_run():
    task = Parent(str(uuid.UUID(int=1)), "airflow", "dag.task")
    parents = [event["run"]["facets"]["parent"] for event in build_shop_events(parent=task)]
    assert {parent["root"]["job"]["name"] for parent in parents} == {"dag.task"}
    assert parents[0]["job"]["name"] == "dag.task" != parents[2]["job"]["name"]


def test_origin_defaults_to_custom(events):
    assert {event["job"]["facets"]["gcp_lineage"]["origin"]["sourceType"] for event in events} == {"CUSTOM"}
    for event in build_shop_events(origin="BIGQUERY"):
        project = event["run"]["facets"]["bq_lineage"]["project"]
        assert event["job"]["facets"]["gcp_lineage"]["origin"]["name"] == f"projects/{project}/locations/us"


def test_secret_variable_value_is_masked_in_compiled_sql(tmp_path):
    variables = {"partnerApiKey": "open-sesame", "region": "north"}
    path = write_graph(tmp_path, variables, tables=[make_table("t", "SELECT f('open-sesame', 'north') AS x")])

    def get_query(**builder_options):
        return (
            get_final_events(build_events(read_dataform(path), **builder_options))["p.d.t"]["job"]["facets"]
            .get("sql", {})
            .get("query")
        )

    assert get_query() == "SELECT f('?', 'north') AS x"
    assert get_query(sql="literals") == "SELECT f('?', '?') AS x"
    assert get_query(sql="verbatim") == "SELECT f('open-sesame', 'north') AS x"
    assert get_query(sql="omit") is None


def test_credentials_in_tags_are_masked():
    event = build_shop_events(tags=[("password", "hunter2"), ("owner", "ada@example.com")])[0]
    assert [tag["value"] for tag in event["run"]["facets"]["tags"]["tags"]] == ["?", "ada@example.com"]
