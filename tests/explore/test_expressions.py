"""Tests for the SQL expressions that `diff`, `explain` and the page report."""

import json
import re

import pytest

from tests.command import run_cli
from tests.explore.samples import format_short_name, make_operation, make_table, run_json_command, write_graph

QUERY = """WITH priced AS (SELECT id, price * quantity AS gross, tax, LOWER(state) AS state FROM p.d.raw)
SELECT * EXCEPT (state, tax), gross + tax AS total FROM priced WHERE state = 'paid'"""
READERS = [make_table(f"{column}_reader", f"SELECT {column} FROM p.d.t", "t") for column in ("id", "gross", "total")]
ALL_READERS = ["gross_reader", "id_reader", "total_reader"]


@pytest.fixture
def list_changes(tmp_path):
    def compare_actions(old_action, new_action):
        old_file = write_graph(tmp_path / "old.json", old_action, *READERS)
        changes = run_json_command("diff", old_file, write_graph(tmp_path / "new.json", new_action, *READERS))[
            "changes"
        ]
        return {
            f"{change['what']} {format_short_name(change)}": sorted(name[4:] for name in change["affects"])
            for change in changes
        }

    return compare_actions


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_changes"),
    [
        ("gross + tax", "gross - tax", {"expression t.total": ["total_reader"]}),
        ("price * q", "price / q", {"expression t.gross": ["gross_reader"], "expression t.total": ["total_reader"]}),
        ("'paid'", "'PAID'", {"rows t.*": ALL_READERS}),
        ("LOWER", "UPPER", {"rows t.*": ALL_READERS}),
        ("SELECT *", "SELECT DISTINCT *", {"rows t.*": ALL_READERS}),
        (" AS total", " AS total, 1 AS one", {"column t.one": []}),
        ("LOWER(state) AS", "lower( state ) -- comment\n as", {}),
    ],
)
def test_diff_attributes_change_to_columns_or_rows(list_changes, old_text, new_text, expected_changes):
    assert list_changes(make_table("t", QUERY), make_table("t", QUERY.replace(old_text, new_text))) == expected_changes


def test_expression_that_distinct_compares_changes_rows(list_changes):
    query = "SELECT DISTINCT id, gross, ROUND(gross, {}) AS total FROM p.d.raw"
    changes = list_changes(make_table("t", query.format(1)), make_table("t", query.format(2)))
    assert changes == {"expression t.total": ["total_reader"], "rows t.*": ALL_READERS}


def test_change_to_incremental_query_alone_is_found(list_changes):
    old, new = (
        make_table("t", QUERY, type="incremental", incrementalQuery=f"{QUERY} AND id > {limit}") for limit in (1, 2)
    )
    assert list_changes(old, new) == {"rows t.*": ALL_READERS}


def test_script_change_is_attributed_to_one_output_through_temporary_table(list_changes):
    script = """CREATE TEMP TABLE staged AS SELECT id, price * {} AS gross FROM p.d.raw;
    CREATE TABLE p.d.ids AS SELECT id FROM staged;
    MERGE p.d.t USING staged AS s ON t.id = s.id WHEN MATCHED THEN UPDATE SET gross = s.gross, total = 0"""
    changes = list_changes(make_operation("t", script.format(2)), make_operation("t", script.format(3)))
    assert changes == {"expression t.gross": ["gross_reader"]}


def test_change_in_unparsable_sql_is_not_attributed(list_changes):
    old, new = (make_table("t", f"SELECT {number} AS id FROM p.d.raw NOT SQL") for number in (1, 2))
    assert list_changes(old, new) == {"sql t": ALL_READERS}


def test_explain_lists_expressions_through_ctes(tmp_path):
    trace = run_json_command(
        "explain", "total_reader.total", write_graph(tmp_path / "g.json", make_table("t", QUERY), *READERS)
    )
    assert trace["start"]["expressions"] == []
    assert trace["nodes"][0]["expressions"] == ["price * quantity AS gross", "gross + tax AS total"]


def test_expressions_are_masked_in_explain_and_page(tmp_path):
    file = tmp_path / "job.sql"
    file.write_text(
        "CREATE TABLE p.d.t AS\nSELECT id,\n  IF(name = 'Ann', 1234.5678, -- Lee\n id) AS flag FROM p.d.raw"
    )
    expected_text = "IF(name = '?', ?, id) AS flag"
    assert f"= {expected_text}\n" in run_cli("explain", "t.flag", file).stdout
    page = run_cli("view", file, "-o", "-").stdout
    assert json.loads(re.search(r'"expressions":(\[\[.*?\]\])', page)[1]) == [[expected_text, 3]]
    assert '"columnExpressions":{"flag":[0]}' in page
