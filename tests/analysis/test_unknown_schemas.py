"""Tests for column lineage through stars, and for evidence that statements and actions share."""

import json

import pytest

from tests.command import run_cli
from tests.explore.samples import make_assertion, make_operation, make_table, write_graph
from tests.spec import parse_events

STAGING = make_table("stg", "SELECT * FROM p.d.raw")


def get_final_events(*args):
    result = run_cli(*args, "--project", "p", "--to", "-")
    assert result.exit_code == 0, result.stderr
    return [event for event in parse_events(result.stdout) if event["eventType"] != "START"]


def get_column_entries(events):
    return {
        f"{output['name'].removeprefix('p.d.')}.{name}": entry
        for event in events
        for output in event["outputs"]
        for name, entry in output.get("facets", {}).get("columnLineage", {}).get("fields", {}).items()
    }


def format_sources(events):
    """Return the sorted sources of each column as text. An unresolved column has a final question mark."""
    return {
        column: " ".join(
            [f"{source['name'].removeprefix('p.d.')}.{source['field']}" for source in entry["inputFields"]]
            + ["?"] * entry.get("unresolved", False)
        )
        for column, entry in get_column_entries(events).items()
    }


@pytest.fixture
def analyze_graph(tmp_path):
    def get_sources(*actions, options=()):
        return format_sources(get_final_events("dataform", write_graph(tmp_path / "g.json", *actions), *options))

    return get_sources


@pytest.fixture
def analyze_files(tmp_path):
    def get_sources(*scripts):
        files = [tmp_path / f"{index}.sql" for index in range(len(scripts))]
        for file, sql in zip(files, scripts, strict=True):
            file.write_text(sql)
        return format_sources(get_final_events("sql", *files))

    return get_sources


def test_named_column_gets_edges_through_chain_of_stars(analyze_graph):
    assert analyze_graph(
        make_table("mart", "SELECT Weight, home.city FROM p.d.mid WHERE state = 1", "mid"),
        make_table("mid", "SELECT * EXCEPT (x) FROM p.d.stg", "stg"),
        STAGING,
    ) == {
        "mart.Weight": "mid.Weight",
        "mart.city": "mid.home.city",
        **{f"mid.{path}": f"stg.{path}" for path in ("Weight", "home.city", "state")},
        **{f"stg.{path}": f"raw.{path}" for path in ("Weight", "home.city", "state")},
    }


def test_column_named_only_by_assertion_gets_edge(analyze_graph):
    assertion = make_assertion("positive", "SELECT * FROM p.d.stg WHERE amount < 0", "stg")
    assert analyze_graph(STAGING, assertion) == {"stg.amount": "raw.amount"}


def test_replaced_added_and_excluded_columns_do_not_pass_through(analyze_graph):
    sources = analyze_graph(
        make_table("stg", "SELECT * EXCEPT (x) REPLACE (b AS a), 1 AS n FROM p.d.raw"),
        make_table("mart", "SELECT a, n, x FROM p.d.stg", "stg"),
    )
    assert {column: sources[column] for column in sources if column.startswith("stg")} == {
        "stg.a": "raw.b",
        "stg.n": "",
    }


def test_star_of_struct_and_struct_of_star_map_paths(analyze_graph):
    sources = analyze_graph(
        make_table("flat", "SELECT r.home.* FROM p.d.raw AS r"),
        make_table("nested", "SELECT r AS record FROM p.d.raw AS r"),
        make_table("mart", "SELECT f.city, n.record.id FROM p.d.flat AS f, p.d.nested AS n", "flat nested"),
    )
    assert (sources["flat.city"], sources["nested.record.id"]) == ("raw.home.city", "raw.id")


def test_star_over_join_needs_proof_of_which_table_has_column(analyze_graph):
    sources = analyze_graph(
        make_table("stg", "SELECT * FROM p.d.u JOIN p.d.v ON u.id = v.owner_id"),
        make_table("mart", "SELECT owner_id, town, unproven FROM p.d.stg", "stg"),
        make_table("towns", "SELECT town FROM p.d.u"),
    )
    assert (sources["stg.owner_id"], sources["stg.town"]) == ("v.owner_id", "u.town")
    assert "stg.unproven" not in sources


@pytest.mark.parametrize(("operator", "expected"), [("UNION ALL BY NAME", "u.a v.a"), ("UNION ALL", "u.a ?")])
def test_union_of_stars_passes_through_only_by_name(analyze_graph, operator, expected):
    staging = make_table("stg", f"SELECT * FROM p.d.u {operator} SELECT * FROM p.d.v")
    assert analyze_graph(staging, make_table("mart", "SELECT a FROM p.d.stg", "stg"))["stg.a"] == expected


@pytest.mark.parametrize("is_same_action", [True, False])
def test_column_added_by_alter_is_not_attributed_to_star(analyze_graph, is_same_action):
    sql = "ALTER TABLE p.d.stg ADD COLUMN score INT64; UPDATE p.d.stg SET score = weight WHERE TRUE"
    if is_same_action:
        actions = [make_table("stg", "SELECT * FROM p.d.raw", postOps=[sql])]
    else:
        actions = [STAGING, make_operation("score", sql, "stg")]
    sources = analyze_graph(*actions, make_table("mart", "SELECT score FROM p.d.stg", "stg"))
    assert "raw.score" not in sources.values()
    assert (sources["stg.score"], sources["stg.weight"]) == ("stg.weight", "raw.weight")


def test_supplied_schema_of_staging_table_does_not_stop_trail(analyze_graph, tmp_path):
    schemas = tmp_path / "schemas.json"
    table_id = {"projectId": "p", "datasetId": "d", "tableId": "stg"}
    fields = [{"name": "a", "type": "STRING"}, {"name": "b", "type": "STRING"}]
    schemas.write_text(json.dumps([{"tableReference": table_id, "schema": {"fields": fields}}]))
    mart = make_table("mart", "SELECT a FROM p.d.stg", "stg")
    assert analyze_graph(STAGING, mart, options=("--schemas", schemas)) == {"stg.a": "raw.a", "mart.a": "stg.a"}


@pytest.mark.parametrize("is_one_script", [True, False])
def test_later_statement_names_column_of_star(analyze_files, is_one_script):
    statements = ["CREATE TABLE d.stg AS SELECT * FROM d.raw;", "CREATE TABLE d.mart AS SELECT a FROM d.stg;"]
    scripts = ["".join(statements)] if is_one_script else statements
    assert analyze_files(*scripts) == {"stg.a": "raw.a", "mart.a": "stg.a"}


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TABLE d.log AS SELECT a FROM d.stg; CREATE OR REPLACE TABLE d.stg AS SELECT * FROM d.raw",
        """CREATE TABLE d.stg AS SELECT * FROM d.raw; CREATE OR REPLACE TABLE d.stg AS SELECT * FROM d.other;
        CREATE TABLE d.log AS SELECT a FROM d.stg""",
        """CREATE TABLE d.backup AS SELECT * FROM d.stg; CREATE OR REPLACE TABLE d.stg AS SELECT * FROM d.raw;
        CREATE TABLE d.log AS SELECT a FROM d.backup""",
    ],
    ids=["read before", "created twice", "copied before"],
)
def test_column_of_other_version_of_table_gets_no_edge(analyze_files, sql):
    sources = analyze_files(sql)
    assert "log.a" in sources
    assert "raw.a" not in sources.get("stg.a", "")


@pytest.mark.parametrize("order", [1, -1], ids=["proof first", "proof last"])
@pytest.mark.parametrize("separator", [";", None], ids=["one script", "two files"])
def test_column_proven_by_other_statement_is_resolved(analyze_files, order, separator):
    statements = ["CREATE TABLE d.x AS SELECT a FROM d.u", "CREATE TABLE d.y AS SELECT a, b FROM d.u, d.v"][::order]
    scripts = [separator.join(statements)] if separator else statements
    assert analyze_files(*scripts) == {"x.a": "u.a", "y.a": "u.a", "y.b": "?"}


@pytest.mark.parametrize(("proof_table", "joined_table"), [("raw", "stg"), ("stg", "raw")])
def test_evidence_crosses_star_in_both_directions(analyze_graph, proof_table, joined_table):
    sources = analyze_graph(
        STAGING,
        make_table("proof", f"SELECT a FROM p.d.{proof_table}"),
        make_table("joined", f"SELECT a FROM p.d.{joined_table}, p.d.v"),
    )
    assert sources["joined.a"] == f"{joined_table}.a"


def test_column_proven_for_both_tables_stays_unresolved(analyze_graph):
    proof = make_table("proof", "SELECT u.a + v.a AS total FROM p.d.u, p.d.v")
    assert analyze_graph(proof, make_table("joined", "SELECT a FROM p.d.u, p.d.v"))["joined.a"] == "?"


def test_evidence_from_before_table_is_replaced_is_discarded(analyze_files):
    sql = """CREATE TABLE d.x AS SELECT a FROM d.u; CREATE OR REPLACE TABLE d.u AS SELECT * FROM d.raw;
        CREATE TABLE d.y AS SELECT a FROM d.u, d.v"""
    assert analyze_files(sql)["y.a"] == "?"


def test_cycle_of_struct_expansions_terminates(analyze_graph):
    sources = analyze_graph(
        make_table("a", "SELECT b.x.* FROM p.d.b UNION ALL BY NAME SELECT b.y.* FROM p.d.b"),
        make_table("b", "SELECT * FROM p.d.a"),
        make_table("mart", "SELECT id FROM p.d.b"),
    )
    assert sources["a.id"] == "b.x.id b.y.id"


def test_unresolved_column_is_distinguished_from_constant(analyze_files):
    sql = """CREATE TEMP TABLE t AS SELECT a, u.b + a AS partial, 1 AS one, @limit AS parameter FROM d.u, d.v;
        CREATE TABLE d.o AS SELECT * FROM t"""
    assert analyze_files(sql) == {"o.a": "?", "o.partial": "u.b ?", "o.one": "", "o.parameter": ""}


def test_event_records_pass_through(tmp_path):
    file = write_graph(tmp_path / "g.json", make_table("stg", "SELECT * EXCEPT (X), 1 AS n FROM p.d.raw"))
    [facets] = [event["run"]["facets"] for event in get_final_events("dataform", file) if event["outputs"]]
    assert facets["bq_lineage"]["passThrough"] == [
        {
            "namespace": "bigquery",
            "name": "p.d.raw",
            "field": "",
            "outputField": "",
            "except": ["n", "x"],
            "subtype": "IDENTITY",
            "ambiguous": False,
        }
    ]
    assert [error["passThrough"] for error in facets["extractionError"]["errors"]] == [True]
