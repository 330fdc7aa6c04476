"""Tests for how runs are selected and merged into the graph, from this package's events and other producers'."""

import itertools
import json
import os

import pytest

from tests.command import run_cli
from tests.explore.samples import (
    get_table_edges,
    make_dataset,
    make_event,
    make_facet,
    make_lineage_facet,
    make_operation,
    make_schema_facet,
    make_table,
    run_json_command,
    write_events,
    write_graph,
)
from tests.spec import parse_events


def test_latest_successful_run_is_used_in_any_event_order(tmp_path):
    runs = [
        make_event("j", ["old"], ["t"]),
        make_event("j", ["new"], ["t"], day=2),
        make_event("j", ["bad"], ["t"], "FAIL", day=3),
    ]
    for permutation in itertools.permutations(runs):
        assert get_table_edges(write_events(tmp_path / "e.jsonl", *permutation)) == {("new", "t")}


def test_datasets_of_start_and_complete_events_are_merged(tmp_path):
    run_events = [make_event("j", ["a"], event_type="START"), make_event("j", ["b"], ["t"])]
    for permutation in (run_events, run_events[::-1]):
        assert get_table_edges(write_events(tmp_path / "e.jsonl", *permutation)) == {("a", "t"), ("b", "t")}


def test_job_without_successful_run_is_shown_and_marked(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j", ["a"], ["t"], "FAIL"))
    assert "d.t  [j, no successful run]" in run_cli("impact", "a", file).stdout


def test_child_of_superseded_run_is_dropped(tmp_path):
    events = [make_event("app"), make_event("app.x", ["a"], ["x"], parent="app")]
    events += [make_event("app", day=2), make_event("app.y", ["a"], ["y"], day=2, parent="app")]
    assert get_table_edges(write_events(tmp_path / "e.jsonl", *events)) == {("a", "y")}


def test_task_omitted_from_later_dag_run_is_kept(tmp_path):
    task_facets = {
        "jobType": make_facet("JobTypeJobFacet", processingType="BATCH", integration="AIRFLOW", jobType="TASK")
    }
    events = [
        make_event("dag"),
        make_event("dag.x", ["a"], ["x"], parent="dag", job_facets=task_facets),
        make_event("dag", day=2),
    ]
    assert get_table_edges(write_events(tmp_path / "e.jsonl", *events)) == {("a", "x")}


def test_later_run_replaces_operation_outputs_and_keeps_omitted_actions(tmp_path):
    format_insert = "INSERT INTO p.d.{} (id) SELECT id FROM p.d.a;".format
    old = write_graph(
        tmp_path / "1.json",
        make_operation("op", format_insert("x") + format_insert("y")),
        make_table("t", "SELECT id FROM p.d.a"),
    )
    new = write_graph(tmp_path / "2.json", make_operation("op", format_insert("x") + format_insert("z")))
    os.utime(old, (1.7e9, 1.7e9))
    assert get_table_edges(new, old) == {("a", "x"), ("a", "z"), ("a", "t")}


def test_updated_final_event_replaces_original(tmp_path):
    file = write_graph(tmp_path / "g.json", make_table("t", "SELECT id FROM p.d.guess"))
    result = run_cli("dataform", file, "--to", "-")
    original_events = parse_events(result.stdout)
    final_event = next(event for event in original_events if event["outputs"] and event["eventType"] == "COMPLETE")
    updated_event = json.loads(json.dumps(final_event).replace("p.d.guess", "p.d.real"))
    assert get_table_edges(write_events(tmp_path / "e.jsonl", *original_events, updated_event)) == {("real", "t")}


@pytest.mark.parametrize(
    "invalid_value", [None, 7, "text", [], [None, {"name": 3}], {"fields": 1}, {"fields": {"a": []}}]
)
def test_malformed_facets_are_ignored(tmp_path, invalid_value):
    facet = dict.fromkeys(
        ("fields", "dataset", "errors", "job", "run", "query", "message", "description"), invalid_value
    )
    event = make_event(
        "j", ["a"], [make_dataset("t", schema=facet, columnLineage=facet, datasetType=facet, documentation=facet)]
    )
    event["run"]["facets"] = dict.fromkeys(("parent", "extractionError", "externalQuery", "errorMessage"), facet)
    event["job"]["facets"] = dict.fromkeys(("sql", "jobType"), facet)
    file = tmp_path / "e.jsonl"
    file.write_text(json.dumps(event))
    assert get_table_edges(file) == {("a", "t")}
    assert "uncertain" in run_cli("explain", "t.x", file).stdout
    assert run_cli("view", file, "-o", tmp_path / "page.html").exit_code == 0


def test_columns_come_from_schemas_lineage_and_readers(tmp_path):
    output = make_dataset("t", schema=make_schema_facet("id", "Name"), columnLineage=make_lineage_facet(id="a.Key"))
    nodes = run_json_command("view", write_events(tmp_path / "e.jsonl", make_event("j", ["a"], [output])))["nodes"]
    columns = {
        node["name"]: ([column["name"] for column in node["columns"]], node["columns_complete"]) for node in nodes
    }
    assert columns == {"p.d.a": (["Key"], False), "p.d.t": (["id", "Name"], True)}


def test_overwrite_by_another_job_discards_old_schema(tmp_path):
    lifecycle_facet = make_facet("LifecycleStateChangeDatasetFacet", lifecycleStateChange="OVERWRITE")
    old = make_event("old", [], [make_dataset("t", schema=make_schema_facet("id"))])
    new = make_event("new", [], [make_dataset("t", lifecycleStateChange=lifecycle_facet)], day=2)
    (node,) = run_json_command("view", write_events(tmp_path / "e.jsonl", new, old))["nodes"]
    assert (node["columns"], node["columns_complete"]) == ([], False)


def test_input_without_lineage_is_error(tmp_path):
    result = run_cli("check", write_events(tmp_path / "e.jsonl", make_event("idle")))
    assert result.exit_code == 2
    assert "reads or writes a table" in result.stderr


def test_invalid_record_sets_exit_code_and_valid_records_are_used(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j", ["a"], ["t"]))
    file.write_text(file.read_text() + '{"eventType": "COMP\n')
    result = run_cli("impact", "a", file)
    assert (result.exit_code, "d.t" in result.stdout) == (1, True)
