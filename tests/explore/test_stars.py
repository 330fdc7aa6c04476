"""Tests for the explore commands on tables that copy an unknown schema with a star."""

import json

import pytest

from tests.command import run_cli
from tests.explore.samples import make_operation, make_table, run_json_command, trace_names, write_graph

MART = make_table("mart", "SELECT weight * 2 AS twice FROM p.d.mid", "mid")
MID = make_table("mid", "SELECT * FROM p.d.stg", "stg")


@pytest.fixture
def write_staging_graph(tmp_path):
    def write_file(sql, *actions):
        file = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        return write_graph(file, make_table("stg", sql), MID, *actions)

    return write_file


def test_named_and_unnamed_columns_are_traced_with_certainty(write_staging_graph):
    file = write_staging_graph("SELECT * EXCEPT (secret), 1 AS one FROM p.d.raw", MART)
    assert trace_names("impact", "raw.weight", file) == {"stg.weight", "mid.weight", "mart.twice"}
    assert trace_names("impact", "raw.unnamed", file) == {"stg.unnamed", "mid.unnamed"}
    assert trace_names("impact", "raw.secret", file) == set()
    assert trace_names("explain", "mid.unnamed", file) == {"stg.unnamed", "raw.unnamed"}
    assert trace_names("explain", "mart.twice", file) == {"mid.weight", "stg.weight", "raw.weight"}
    assert "Unresolved" not in run_cli("explain", "mart.twice", file).stdout


def test_explain_of_star_over_join_is_uncertain_without_proof(write_staging_graph):
    file = write_staging_graph("SELECT * FROM p.d.u, p.d.v")
    assert {"u?", "v?"} <= trace_names("explain", "stg.a", file)
    assert trace_names("impact", "u.a", file) == {"stg.a", "mid.a"}


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM p.d.u UNION ALL SELECT * FROM p.d.v",
        "SELECT * FROM p.d.u EXCEPT DISTINCT SELECT * FROM p.d.v",
        "SELECT u.*, TO_JSON_STRING(v) AS json FROM p.d.u, p.d.v",
    ],
)
def test_use_of_unknown_columns_other_than_by_name_is_uncertain(write_staging_graph, sql):
    assert "stg?" in trace_names("impact", "v.a", write_staging_graph(sql))


def test_impact_of_expanded_struct_is_not_empty(write_staging_graph):
    file = write_staging_graph("SELECT r.home.* FROM p.d.raw AS r")
    assert trace_names("impact", "raw.home.city", file) == {"stg.city", "mid.city"}
    assert trace_names("impact", "raw.home", file) == {"stg?", "mid?"}


def test_sort_key_of_deduplicating_star_affects_rows(write_staging_graph):
    sql = "SELECT r.* FROM (SELECT ARRAY_AGG(t ORDER BY t.ts LIMIT 1)[OFFSET(0)] AS r FROM p.d.raw AS t)"
    file = write_staging_graph(sql)
    assert trace_names("impact", "raw.a", file) == {"stg.a", "mid.a"}
    assert "stg.*" in trace_names("impact", "raw.ts", file)


def test_column_added_by_other_action_is_not_traced_to_star(write_staging_graph):
    alter = make_operation("add", "ALTER TABLE p.d.stg ADD COLUMN score INT64", "stg")
    assert "raw.score" not in trace_names("explain", "stg.score", write_staging_graph("SELECT * FROM p.d.raw", alter))


def test_constant_is_certain_beside_unresolved_column(write_staging_graph):
    file = write_staging_graph("SELECT 1 AS one, a, u.b + a AS partial FROM p.d.u, p.d.v")
    assert trace_names("explain", "stg.one", file) == {"stg.*", "u.*", "v.*"}
    assert trace_names("explain", "stg.partial", file) == {"u.b", "u?", "v?"}


def test_separately_analyzed_scripts_are_traced_through_star(tmp_path):
    events = tmp_path / "events.jsonl"
    for name, query in (("stg", "SELECT * FROM d.raw"), ("mart", "SELECT weight FROM d.stg")):
        file = tmp_path / f"{name}.sql"
        file.write_text(f"CREATE TABLE d.{name} AS {query}")
        with events.open("a") as stream:
            stream.write(run_cli("sql", file, "--project", "p", "--to", "-").stdout)
    assert trace_names("impact", "raw.weight", events) == {"stg.weight", "mart.weight"}
    assert run_json_command("impact", "raw.weight", events)["start"]["known"]


def test_copy_job_passes_columns_through(tmp_path):
    source, destination = ({"projectId": "p", "datasetId": "d", "tableId": name} for name in ("raw", "backup"))
    job = {
        "jobReference": {"projectId": "p", "jobId": "copy_1", "location": "US"},
        "configuration": {"jobType": "COPY", "copy": {"sourceTable": source, "destinationTable": destination}},
        "statistics": {"creationTime": "1772400500000", "startTime": "1772400500100", "endTime": "1772400505000"},
        "status": {"state": "DONE"},
    }
    file = tmp_path / "jobs.jsonl"
    file.write_text(json.dumps(job))
    assert trace_names("impact", "raw.email", file) == {"backup.email"}
    assert trace_names("explain", "backup.email", file) == {"raw.email"}


def test_diff_ignores_columns_that_only_readers_name(write_staging_graph):
    other_mart = make_table("mart", "SELECT height * 2 AS twice FROM p.d.mid", "mid")
    files = [write_staging_graph("SELECT *, 1 AS one FROM p.d.raw", mart) for mart in (MART, other_mart)]
    assert {change["name"] for change in run_json_command("diff", *files)["changes"]} == {"p.d.mart"}


def test_diff_reports_reader_of_newly_excluded_column(write_staging_graph):
    reader = make_table("reader", "SELECT weight FROM p.d.stg", "stg")
    files = [write_staging_graph(f"SELECT * {clause} FROM p.d.raw", reader) for clause in ("", "EXCEPT (weight)")]
    result = run_cli("diff", *files)
    assert result.exit_code == 1
    assert "reader.sqlx" in result.stdout
