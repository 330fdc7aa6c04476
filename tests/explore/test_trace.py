"""Tests for the `impact` and `explain` commands."""

import pytest

from tests.command import run_cli
from tests.explore.samples import (
    make_assertion,
    make_dataset,
    make_event,
    make_lineage_facet,
    make_operation,
    make_schema_facet,
    make_table,
    run_json_command,
    trace_names,
    write_events,
    write_graph,
)


@pytest.fixture
def shop_graph(tmp_path):
    return write_graph(
        tmp_path / "g.json",
        make_table("orders", "SELECT id, amount, state, STRUCT(city, zip) AS address FROM p.d.raw"),
        make_table("paid", "SELECT id, amount * 2 AS twice, address FROM p.d.orders WHERE state = 'paid'", "orders"),
        make_table("cities", "SELECT address.city FROM p.d.paid", "paid"),
        make_table("total", "SELECT SUM(twice) AS total FROM p.d.paid", "paid"),
        make_assertion("positive", "SELECT id FROM p.d.orders WHERE amount < 0", "orders"),
    )


def test_impact_of_table_includes_all_downstream_nodes(shop_graph):
    assert trace_names("impact", "orders", shop_graph) == {"paid", "cities", "total", "positive"}
    assert trace_names("impact", "orders", shop_graph, "--depth", 1) == {"paid", "positive"}


def test_impact_of_column_includes_only_derived_columns(shop_graph):
    assert trace_names("impact", "orders.amount", shop_graph) == {"paid.twice", "total.total", "positive.*"}


def test_impact_of_filter_column_includes_every_column(shop_graph):
    assert trace_names("impact", "orders.state", shop_graph) == {"paid.*", "cities", "total"}
    assert "d.paid (every column)  indirect: filter" in run_cli("impact", "orders.state", shop_graph).stdout


def test_field_is_traced_through_copied_struct_without_siblings(shop_graph):
    assert "cities.city" in trace_names("impact", "raw.city", shop_graph)
    assert trace_names("impact", "raw.zip", shop_graph) == {"orders.address.zip", "paid.address.zip"}
    assert "cities.city" in trace_names("impact", "orders.address", shop_graph)


def test_explain_lists_columns_and_row_sets_with_file_and_evidence(shop_graph):
    assert run_cli("explain", "total.total", shop_graph).stdout.splitlines() == [
        "d.total.total",
        "│  = SUM(twice) AS total",
        "└─ d.paid.twice  direct: aggregation  [total.sqlx, evidence: sql]",
        "   │  = amount * 2 AS twice",
        "   ├─ d.orders.amount  direct: transformation  [paid.sqlx, evidence: sql]",
        "   │  └─ d.raw.amount  direct: identity  [orders.sqlx, evidence: sql]",
        "   └─ the rows of d.paid",
        "      └─ d.orders.state  indirect: filter  [paid.sqlx, evidence: sql]",
        "         └─ d.raw.state  direct: identity  [orders.sqlx, evidence: sql]",
        "",
        "Upstream: 5 columns, 3 tables.",
    ]


def test_count_depends_on_upstream_filters(tmp_path):
    file = write_graph(
        tmp_path / "g.json",
        make_table("a", "SELECT id FROM p.d.raw WHERE ok"),
        make_table("n", "SELECT COUNT(*) AS n FROM p.d.a"),
    )
    assert "n" in trace_names("impact", "raw.ok", file)
    assert {"a", "raw"} <= {name.split(".")[0] for name in trace_names("explain", "n.n", file)}


def test_select_star_of_unknown_schema_is_traced_by_column_name(tmp_path):
    file = write_graph(
        tmp_path / "g.json", make_table("a", "SELECT * FROM p.d.raw"), make_table("b", "SELECT 1 AS one FROM p.d.a")
    )
    assert trace_names("impact", "raw.email", file) == {"a.email"}
    text = run_cli("impact", "raw.email", file).stdout
    assert "uncertain" not in text
    assert "Check its spelling" in text


def test_explain_reports_unresolved_sql_of_job_without_inputs(tmp_path):
    sql = "CREATE TABLE p.d.t AS SELECT 1 AS id;\nEXECUTE IMMEDIATE (SELECT q FROM p.d.queries)"
    file = write_graph(tmp_path / "g.json", make_operation("t", sql, hasOutput=True))
    assert "t.sqlx: SQL line 2: " in run_cli("explain", "t", file).stdout


@pytest.mark.parametrize(
    ("facets", "expected"),
    [
        ({}, {"t?"}),
        ({"columnLineage": make_lineage_facet(id="a.id")}, set()),
        ({"columnLineage": make_lineage_facet(id="a.id", with_transformations=False)}, {"t?"}),
        ({"columnLineage": make_lineage_facet(id="a.id"), "schema": make_schema_facet("id", "untraced")}, {"t?"}),
        ({"columnLineage": make_lineage_facet(id="b.id")}, {"t?"}),
    ],
)
def test_impact_is_uncertain_unless_other_producer_lineage_is_complete(tmp_path, facets, expected):
    event = make_event(
        "j", [make_dataset("a", schema=make_schema_facet("id", "email")), "b"], [make_dataset("t", **facets)]
    )
    assert trace_names("impact", "a.email", write_events(tmp_path / "e.jsonl", event)) == expected


def test_certain_path_takes_precedence_over_shorter_uncertain_path(tmp_path):
    events = [
        make_event("1", ["a"], ["z"]),
        make_event("2", ["a"], [make_dataset("b", columnLineage=make_lineage_facet(x="a.x"))]),
        make_event("3", ["b"], [make_dataset("z", columnLineage=make_lineage_facet(x="b.x"))]),
    ]
    text = run_cli("impact", "a.x", write_events(tmp_path / "e.jsonl", *events)).stdout
    assert text.endswith("Downstream: 2 columns, 2 tables.\n")


def test_wildcard_table_reads_matching_tables(tmp_path):
    file = write_graph(
        tmp_path / "g.json",
        make_table("day_1", "SELECT id FROM p.d.raw"),
        make_table("all", "SELECT id FROM `p.d.day_*`"),
    )
    assert trace_names("impact", "raw.id", file) == {"day_1.id", "day_*.id", "all.id"}
    assert trace_names("explain", "all", file) == {"day_*", "day_1", "raw"}


def test_cycle_that_nests_struct_terminates(tmp_path):
    nested = make_dataset("a", columnLineage=make_lineage_facet(**{"s.left": "b.s", "s.right": "b.s"}))
    events = [
        make_event("1", ["a"], [make_dataset("b", columnLineage=make_lineage_facet(s="a.s"))]),
        make_event("2", ["b", "a"], [nested]),
    ]
    file = write_events(tmp_path / "e.jsonl", *events)
    assert run_cli("impact", "a", file).stdout.count("(cycle)") == 2
    assert len(trace_names("impact", "b.s", file)) < 10
    assert len(trace_names("explain", "b.s", file)) < 10


def test_diamond_graph_prints_one_line_per_edge(tmp_path):
    events = [make_event(f"{side}{n}", [f"l{n}", f"r{n}"], [f"{side}{n + 1}"]) for n in range(30) for side in "lr"]
    text = run_cli("impact", "l0", write_events(tmp_path / "e.jsonl", *events)).stdout
    assert text.count("─ ") == 2 + 4 * 29


def test_chain_of_5000_tables_is_complete_with_short_lines(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j0", ["t0"], ["t1"]))
    line = file.read_text()
    event_lines = (
        line.replace("j0", f"j{n}").replace("d.t1", f"d.u{n + 1}").replace("d.t0", f"d.u{n}") for n in range(5000)
    )
    file.write_text("".join(event_lines))
    lines = run_cli("explain", "u5000", file).stdout.splitlines()
    assert lines[-1] == "Upstream: 5,000 tables."
    assert max(map(len, lines)) < 100


@pytest.mark.parametrize("name", ["p.d.paid.twice", "d.paid.twice", "twice", " `p.d.paid`.TWICE", "p:d.PAID.twice"])
def test_name_accepts_suffixes_quotes_and_any_case(shop_graph, name):
    assert run_json_command("impact", name, shop_graph)["start"]["column"] == "twice"


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("ordrs", "Did you mean d.orders?"),
        ("orders.amont", "Did you mean d.orders.amount?"),
        ("ordres.amount", "d.orders.amount"),
        ("twise", "Did you mean d.paid.twice?"),
        ("orders.nothing_like_it", "Its columns are id, amount"),
        ("amount", "it matches p.d.orders.amount, p.d.raw.amount."),
        ("", "NAME must have"),
    ],
)
def test_unknown_or_ambiguous_name_error_has_suggestions(shop_graph, name, expected_message):
    result = run_cli("impact", name, shop_graph)
    assert result.exit_code == 2
    assert expected_message in result.stderr


def test_misspelled_column_of_incomplete_schema_gets_suggestion(shop_graph):
    assert "Did you mean d.raw.amount?" in run_cli("impact", "raw.amont", shop_graph).stdout


def test_misspelled_column_of_ambiguous_table_is_error(tmp_path):
    file = write_graph(tmp_path / "g.json", make_table("t", "SELECT amount FROM p.raw.t"))
    result = run_cli("impact", "t.amont", file)
    assert result.exit_code == 2
    assert "Did you mean d.t.amount, raw.t.amount?" in result.stderr


def test_table_names_that_differ_in_case_are_distinct(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("1", ["Raw"], ["x"]), make_event("2", ["raw"], ["y"]))
    assert trace_names("impact", "Raw", file) == {"x"}
    assert "is ambiguous" in run_cli("impact", "RAW", file).stderr


def test_control_characters_in_names_are_escaped(tmp_path):
    file = write_events(tmp_path / "e.jsonl", make_event("j\x1b]0;title\x07", ["a"], ["t\nforged\u202e"]))
    assert "└─ d.t\\nforged\\u202e  [j\\x1b]0;title\\x07]" in run_cli("impact", "a", file).stdout
