"""`bq-lineage schemas` and the `--fetch` option of the explore commands, against a loopback BigQuery server."""

import json

import pytest

from bq_lineage import fetch_schemas, read_sql
from bq_lineage.sources.bigquery.formats.schemas import build_table_resource
from bq_lineage.sources.bigquery.schema_files import read_schemas
from tests.command import run_cli
from tests.fakes.bigquery import FakeBigQuery
from tests.history import build_query_job, write_jobs
from tests.work import FIXTURES

GRAPH = FIXTURES / "graph.json"
SOURCE_SCHEMAS = read_schemas(FIXTURES / "schemas.json")
COPY_SQL = "INSERT `p.d.target` SELECT * FROM `p.d.source`"


@pytest.fixture
def server(monkeypatch):
    with FakeBigQuery() as server:
        for table, schema in SOURCE_SCHEMAS.items():
            server.add_table(table.name, build_table_resource(table, schema)["schema"]["fields"])
        server.add_table("p.d.source", {"id": "INTEGER"})
        server.add_table("p.d.target", {"source_id": "INTEGER"})
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", server.url)
        yield server


def list_table_names(schemas_json):
    return [".".join(table["tableReference"].values()) for table in json.loads(schemas_json)]


def render_graph(*arguments):
    result = run_cli("view", *arguments, "--format", "json")
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_written_file_and_fetch_give_same_graph_as_exported_schemas(server, tmp_path):
    result = run_cli("schemas", GRAPH, "-o", tmp_path / "schemas.json")
    assert (result.exit_code, result.stdout) == (0, ""), result.stderr
    expected_graph = render_graph(GRAPH, "--schemas", FIXTURES / "schemas.json")
    assert expected_graph != render_graph(GRAPH)
    assert render_graph(GRAPH, "--schemas", tmp_path / "schemas.json") == expected_graph
    assert render_graph(GRAPH, "--fetch") == expected_graph
    assert not server.submitted_jobs


def test_table_that_an_action_defines_is_not_written(server):
    def define_table(name, source):
        target = {"database": "p", "schema": "d", "name": name}
        return {"type": "table", "target": target, "query": f"SELECT * FROM `p.d.{source}`"}

    graph = {"projectConfig": {}, "tables": [define_table("target", "source"), define_table("report", "target")]}
    assert list_table_names(run_cli("schemas", "-", input=json.dumps(graph)).stdout) == ["p.d.source"]


@pytest.mark.parametrize("input_kind", ["sql", "jobs"])
def test_insert_target_is_written_with_its_source(server, tmp_path, input_kind):
    (tmp_path / "sql").mkdir()
    (tmp_path / "sql/copy.sql").write_text(COPY_SQL)
    write_jobs(tmp_path / "jobs", [build_query_job("copy", COPY_SQL, "INSERT", ["p.d.source"], "p.d.target")])
    assert list_table_names(run_cli("schemas", tmp_path / input_kind).stdout) == ["p.d.source", "p.d.target"]


def test_missing_and_forbidden_tables_are_named_and_others_are_written(server):
    server.inject_fault(403, path="tables/target")
    sql = "CREATE TABLE d.new AS SELECT 1 AS x FROM d.source, d.target, d.missing, d.INFORMATION_SCHEMA.TABLES"
    result = run_cli("schemas", "-", "--project", "p", input=sql)
    assert (result.exit_code, list_table_names(result.stdout)) == (1, ["p.d.source"])
    assert [line.split()[1] for line in result.stderr.splitlines() if "Error" in line] == [
        "p.d.missing:",
        "p.d.target:",
    ]


@pytest.mark.parametrize("status", [401, 403])
def test_failed_fetch_keeps_existing_file(server, tmp_path, status):
    server.inject_fault(status, times=100)
    (tmp_path / "schemas.json").write_text("[]")
    assert run_cli("schemas", GRAPH, "-o", tmp_path / "schemas.json").exit_code != 0
    assert (tmp_path / "schemas.json").read_text() == "[]"


@pytest.mark.parametrize("arguments", [["impact", "source.id"], ["explain", "target.source_id"], ["check"], ["diff"]])
def test_explore_command_fetches_only_with_fetch(server, tmp_path, arguments):
    path = tmp_path / "copy.sql"
    path.write_text(COPY_SQL)
    arguments = [*arguments, path, path] if arguments == ["diff"] else [*arguments, path]
    run_cli(*arguments)
    assert not server.requests
    assert run_cli(*arguments, env={"BQ_LINEAGE_FETCH": "true"}).exit_code == 0
    assert server.requests


def test_fetched_schemas_can_be_passed_to_a_reader(server, tmp_path):
    path = tmp_path / "copy.sql"
    path.write_text(COPY_SQL)
    [run] = read_sql(path, schemas=fetch_schemas(path))
    assert [(column.name, column.sources[0].field) for column in run.flows[0].columns] == [("source_id", "id")]
