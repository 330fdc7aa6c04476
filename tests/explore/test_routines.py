"""Tests for functions and procedures as nodes of the graph."""

from tests.command import run_cli
from tests.explore.samples import (
    FIXTURES,
    get_table_edges,
    make_declaration,
    make_operation,
    make_table,
    run_json_command,
    trace_names,
    write_graph,
)

FUNCTION = make_operation("f", "CREATE OR REPLACE FUNCTION `p.d.f`(x INT64) AS (x + 1)", hasOutput=True)
CALLER = make_table("t", "SELECT `p.d.f`(id) AS n FROM p.d.raw", "f")


def test_impact_of_function_lists_its_callers():
    assert "acme-analytics.shop.orders" in trace_names("impact", "net_amount", FIXTURES / "graph.json")


def test_routines_have_edges_to_calling_routines_and_statements_only(tmp_path):
    script = "CREATE TABLE p.d.x AS SELECT SAFE.d.g(1) AS n; CREATE TABLE p.d.y AS SELECT 'd.f(1)' AS s -- d.f(2)"
    file = write_graph(
        tmp_path / "g.json",
        FUNCTION,
        make_operation("define", "CREATE FUNCTION d.g(x INT64) AS (`p`.d.f(x))", "f"),
        make_operation("script", script, "define"),
        make_declaration("external"),
        make_table("z", "SELECT `p.d.external`(1) AS n", "external"),
    )
    assert get_table_edges(file) == {("f", "g"), ("g", "x"), ("external", "z")}
    kinds = {node["name"]: node["kind"] for node in run_json_command("view", file)["nodes"]}
    assert [name for name in kinds if kinds[name] == "routine"] == ["p.d.external", "p.d.f", "p.d.g"]


def test_routine_has_no_rows_in_column_trace(tmp_path):
    file = write_graph(tmp_path / "g.json", FUNCTION, make_table("t", "SELECT d.f(COUNT(*)) AS n FROM p.d.raw", "f"))
    assert trace_names("explain", "t.n", file) == {"t.*", "raw.*"}


def test_call_without_dependency_is_race(tmp_path):
    result = run_cli("check", write_graph(tmp_path / "g.json", FUNCTION, make_table("t", "SELECT d.f(1) AS n")))
    assert result.exit_code == 1
    assert "t.sqlx: calls d.f, which f.sqlx creates, without depending on it. Use ref()." in result.stdout


def test_diff_reports_changed_and_removed_routine(tmp_path):
    old = write_graph(tmp_path / "old.json", FUNCTION, CALLER)
    changed = make_operation("f", FUNCTION[1]["queries"][0].replace("+ 1", "+ 2"), hasOutput=True)
    [change] = run_json_command("diff", old, write_graph(tmp_path / "new.json", changed, CALLER))["changes"]
    assert (change["what"], change["name"], change["affects"]) == ("sql", "p.d.f", ["p.d.t"])
    result = run_cli("diff", old, write_graph(tmp_path / "new.json", CALLER))
    assert result.exit_code == 1
    assert "BREAKING: d.f was removed but is still read by:\n  d.t in t.sqlx" in result.stdout


def test_table_with_only_literal_and_count_is_not_downstream_of_column(tmp_path):
    file = write_graph(
        tmp_path / "g.json",
        make_table("a", "SELECT id, amount FROM p.d.raw"),
        make_operation("log", "INSERT p.d.counts (name, n) SELECT 'a', COUNT(*) FROM p.d.a", "a"),
        make_operation("log2", "INSERT p.d.counts2 SELECT 'a', COUNT(*) FROM p.d.a", "a"),
    )
    assert trace_names("impact", "a.amount", file) == set()
    assert trace_names("impact", "a", file) == {"counts", "counts2"}
