"""Tests for the `check` command."""

import pytest

from tests.command import run_cli
from tests.explore.samples import (
    make_assertion,
    make_declaration,
    make_operation,
    make_table,
    run_json_command,
    write_graph,
)

TABLE_A = make_table("a", "SELECT 1 AS id")
SELECT_FROM_A = "SELECT id FROM p.d.a"
INSERT_INTO_A = "INSERT INTO p.d.a (id) VALUES (2)"


@pytest.fixture
def get_findings(tmp_path):
    def run_check(*actions):
        file = write_graph(tmp_path / "g.json", *actions)
        findings = run_json_command("check", file, "--fail-on", "none")["findings"]
        return [(finding["kind"], finding["file"], finding["table"]) for finding in findings]

    return run_check


@pytest.mark.parametrize(
    "reader",
    [
        make_table("z", SELECT_FROM_A),
        make_assertion("z", SELECT_FROM_A),
        make_table("z", "SELECT id FROM `p.d.a*`"),
        make_operation("z", f"CREATE TABLE p.d.x AS {SELECT_FROM_A}; CREATE TABLE p.d.y AS {SELECT_FROM_A}"),
    ],
)
def test_reading_written_table_without_ref_is_race(get_findings, reader):
    assert get_findings(TABLE_A, reader) == [("race", "z.sqlx", "p.d.a")]


@pytest.mark.parametrize(
    "intermediate_action",
    [
        make_table("b", "SELECT 1 AS id", "a"),
        make_table("b", "SELECT 1 AS id", "a", disabled=True),
        make_assertion("b", SELECT_FROM_A, "a"),
        make_operation("b", "SELECT 1", "a"),
    ],
)
def test_transitive_dependency_is_not_race(get_findings, intermediate_action):
    assert get_findings(TABLE_A, intermediate_action, make_table("z", SELECT_FROM_A, "b")) == []


def test_writer_that_depends_on_reader_is_not_race(get_findings):
    assert get_findings(make_table("a", "SELECT 1 AS id", "z"), make_table("z", SELECT_FROM_A)) == []


def test_reading_own_table_is_not_race(get_findings):
    incremental = {"type": "incremental", "enumType": "INCREMENTAL", "incrementalQuery": SELECT_FROM_A}
    assert get_findings(make_table("a", "SELECT 1 AS id", **incremental)) == []


def test_reading_declared_table_that_operation_writes_is_race(get_findings):
    actions = [make_declaration("a"), make_operation("op", INSERT_INTO_A), make_table("z", SELECT_FROM_A, "a")]
    assert get_findings(*actions) == [("race", "z.sqlx", "p.d.a")]


def test_undeclared_excludes_declared_and_metadata_tables(get_findings):
    tables = ["p.d.raw", "p.d.known", "p.d.day_20260101", "p.d.INFORMATION_SCHEMA.TABLES"]
    reader = make_table("z", " UNION ALL ".join(f"SELECT 1 AS one FROM {name}" for name in tables))
    findings = get_findings(make_declaration("known"), make_declaration("day_*"), reader)
    assert findings == [("undeclared", "z.sqlx", "p.d.raw")]


@pytest.mark.parametrize(
    ("dependencies", "expected_order"), [("a", "in a fixed order"), ("", "neither depends on the other")]
)
def test_two_writers_are_reported_with_their_order(tmp_path, dependencies, expected_order):
    file = write_graph(tmp_path / "g.json", TABLE_A, make_operation("op", INSERT_INTO_A, dependencies))
    result = run_cli("check", file)
    assert "op.sqlx: writes d.a, as does a.sqlx" in result.stdout
    assert expected_order in result.stdout


def test_unresolved_sql_is_reported_once_with_line_number(tmp_path):
    sql = "CREATE TABLE p.d.x (id INT64);\nCREATE TABLE p.d.y (id INT64);\nCALL p.d.unknown()"
    findings = run_json_command("check", write_graph(tmp_path / "g.json", make_operation("op", sql)))["findings"]
    assert [(finding["kind"], finding["file"], finding["line"]) for finding in findings] == [
        ("unresolved", "op.sqlx", 3)
    ]


@pytest.mark.parametrize(
    ("options", "expected_exit_code"),
    [
        ([], 0),
        (["--fail-on", "undeclared"], 1),
        (["--fail-on", "race, Undeclared"], 1),
        (["--fail-on", "race", "--fail-on", "writers"], 0),
        (["--fail-on", "all"], 1),
        (["--fail-on", "races"], 2),
    ],
)
def test_fail_on_selects_kinds_that_set_exit_code(tmp_path, options, expected_exit_code):
    file = write_graph(tmp_path / "g.json", make_table("z", SELECT_FROM_A))
    assert run_cli("check", file, *options).exit_code == expected_exit_code


def test_race_fails_by_default(tmp_path):
    assert run_cli("check", write_graph(tmp_path / "g.json", TABLE_A, make_table("z", SELECT_FROM_A))).exit_code == 1
