"""Tests for `impact --format actions`."""

import json
import re

import pytest

from tests.command import run_cli
from tests.explore.samples import make_assertion, make_event, make_operation, make_table, write_events, write_graph
from tests.fakes.dataform_cli import CLI_VERSIONS, DataformWarehouse, get_job_sql


@pytest.fixture
def graph_file(tmp_path):
    return write_graph(
        tmp_path / "g.json",
        make_table("a", "SELECT id, amount, unused FROM p.d.raw"),
        make_table("ids", "SELECT id FROM p.d.a", "a"),
        make_table("sums", "SELECT amount FROM p.d.a", "a", type="incremental"),
        make_table("kept", "SELECT amount FROM p.d.sums", "sums", type="incremental", protected=True),
        make_assertion("positive", "SELECT 1 FROM p.d.sums WHERE amount < 0", "sums"),
        make_operation("archive", "INSERT p.d.history (n) SELECT amount FROM p.d.sums", "sums"),
        make_operation("grant", "GRANT `roles/bigquery.dataViewer` ON TABLE p.d.sums TO 'group:g'", "sums"),
        make_table("other", "SELECT 1 AS n", target={"database": "p", "schema": "e", "name": "sums"}),
    )


def test_arguments_select_downstream_actions_and_notes_name_incrementals(graph_file):
    result = run_cli("impact", "a.amount", graph_file, "--format", "actions")
    assert result.stdout == "--actions archive --actions grant --actions kept --actions positive --actions p.d.sums\n"
    assert result.stderr.splitlines() == [
        "These incremental tables need --full-refresh, or they keep their old rows: p.d.sums.",
        "These incremental tables need a full refresh, but are protected against it: kept.",
    ]


def test_empty_result_does_not_select_whole_project(graph_file):
    assert run_cli("impact", "a.unused", graph_file, "--format", "actions").stdout == "--actions no-downstream-action\n"


def test_input_without_dataform_actions_is_an_error(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j", ["a"], ["b"]))
    result = run_cli("impact", "a", file, "--format", "actions")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "requires a Dataform project or graph" in result.stderr


@pytest.mark.parametrize("version", CLI_VERSIONS)
def test_real_cli_selects_exactly_the_printed_actions(tmp_path, version):
    project_directory = tmp_path / "project"
    (project_directory / "definitions").mkdir(parents=True)
    (project_directory / "workflow_settings.yaml").write_text(
        "defaultProject: p\ndefaultDataset: d\ndefaultLocation: US\n"
    )
    (project_directory / "package.json").write_text(json.dumps({"dependencies": {"@dataform/core": version}}))
    (project_directory / "definitions/all.js").write_text("""
        publish("a", {type: "table"}).query("SELECT 1 AS id, 2 AS unused");
        publish("b", {type: "table"}).query(ctx => `SELECT id FROM ${ctx.ref("a")}`);
        publish("b", {type: "table", schema: "e"}).query("SELECT 1 AS id");
        operate("log").queries(ctx => `INSERT d.history (id) SELECT id FROM ${ctx.ref("a")}`);
    """)
    with DataformWarehouse(version) as warehouse:
        warehouse.prepare_project(project_directory)
        graph_file = tmp_path / "graph.json"
        graph_file.write_text(warehouse.run_dataform("compile", project_directory, "--json").stdout)

        def list_written_tables(column):
            arguments = run_cli("impact", column, graph_file, "--format", "actions").stdout.split()
            warehouse.run_dataform("run", project_directory, *arguments)
            scripts = "\n".join(map(get_job_sql, warehouse.jobs.values()))
            return sorted(re.findall(r"(?:create or replace table|INSERT) `?([\w.]+)", scripts))

        assert list_written_tables("a.unused") == []
        assert list_written_tables("a.id") == ["d.history", "p.d.b"]
