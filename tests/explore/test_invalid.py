"""Tests for the changes that `check` and `diff` report as certain to fail."""

import json

import pytest

from tests.command import run_cli
from tests.explore.samples import (
    make_assertion,
    make_operation,
    make_table,
    run_json_command,
    write_graph,
)

ORDERS = make_table("orders", "SELECT id, amount, day, STRUCT(city) AS address FROM p.d.raw")
REFUNDS = make_table("refunds", "SELECT id, reason FROM p.d.raw")


def make_incremental(name, query, **members):
    members = {"type": "incremental", "enumType": "INCREMENTAL", "incrementalQuery": query, **members}
    return make_table(name, query, **members)


@pytest.fixture
def list_errors(tmp_path):
    def run_check(*actions, options=()):
        file = write_graph(tmp_path / "g.json", *actions)
        findings = run_json_command("check", file, "--fail-on", "none", *options)["findings"]
        return [f"{finding['file']}: {finding['message']}" for finding in findings if finding["kind"] == "invalid"]

    return run_check


@pytest.fixture
def run_diff(tmp_path):
    def compare_actions(old_actions, new_actions):
        old_file = write_graph(tmp_path / "old.json", *old_actions)
        return run_cli("diff", old_file, write_graph(tmp_path / "new.json", *new_actions))

    return compare_actions


def test_misspelled_column_fails_check_and_diff(tmp_path, run_diff):
    valid = make_table("total", "SELECT SUM(o.amount) AS total\nFROM p.d.orders AS o", "orders")
    invalid = make_table("total", "SELECT SUM(o.amout) AS total\nFROM p.d.orders AS o", "orders")
    message = "total.sqlx: SQL line 1: No table in scope has the column or field o.amout. Did you mean amount?"
    result = run_diff([ORDERS, valid], [ORDERS, invalid])
    assert result.exit_code == 1
    assert f"BREAKING: {message}" in result.stdout
    result = run_cli("check", tmp_path / "new.json")
    assert result.exit_code == 1
    assert message in result.stdout
    assert "Failed on: invalid." in result.stdout
    assert run_diff([ORDERS, invalid], [ORDERS, invalid]).exit_code == 0


@pytest.mark.parametrize(
    ("action", "expected_text"),
    [
        (make_table("t", "SELECT id FROM p.d.orders, p.d.refunds"), "id is ambiguous"),
        (make_table("t", "SELECT id FROM p.d.orders, p.d.refunds, p.d.raw"), "id is ambiguous"),
        (make_table("t", "SELECT address.zip FROM p.d.orders"), "address.zip"),
        (make_table("t", "SELECT 1 AS n FROM p.d.orders AS o, o.itemz"), "o.itemz"),
        (make_table("t", "SELECT o.amout FROM p.d.orders AS o JOIN p.d.raw USING (id)"), "o.amout"),
        (make_table("t", "WITH c AS (SELECT a FROM p.d.raw) SELECT b FROM c"), "column b"),
        (make_table("t", "SELECT * FROM p.d.orders UNION ALL SELECT * FROM p.d.refunds"), "column counts differ"),
        (make_table("t", "SELECT id FROM p.d.orders EXCEPT DISTINCT SELECT 1, 2"), "column counts differ"),
        (make_table("t", "SELECT 1 AS a UNION ALL BY NAME SELECT 1 AS a, 2 AS b"), "UNION has no column b"),
        (make_table("t", "SELECT * FROM p.d.orders, p.d.refunds"), "several columns named id"),
        (make_operation("t", "INSERT p.d.refunds SELECT id FROM p.d.orders"), "column counts differ"),
        (make_operation("t", "INSERT p.d.raw (a, b) VALUES (1, 2), (3)"), "column counts differ"),
        (make_operation("t", "UPDATE p.d.refunds SET cause = 'x' WHERE TRUE", "refunds"), "no column cause"),
        (make_operation("t", "CREATE TABLE p.d.x (n INT64); UPDATE p.d.x SET n.f = 1 WHERE TRUE"), "no column n.f"),
        (make_assertion("t", "SELECT * FROM p.d.orders WHERE colour IS NULL"), "column colour"),
        (make_incremental("t", "SELECT 1 AS id", incrementalQuery="SELECT nope AS id"), "column nope"),
        (make_incremental("t", "SELECT\nnope AS id", incrementalQuery="SELECT nope AS id"), "column nope"),
        (make_incremental("t", "SELECT 1 AS id", uniqueKey=["ID", "`key`"]), "uniqueKey names the column key"),
        (make_table("t", "SELECT 1 AS id", bigquery={"partitionBy": "DATE_TRUNC(day, MONTH)"}), "partitionBy names"),
        (make_table("t", "SELECT * EXCEPT (a) FROM p.d.raw", bigquery={"clusterBy": ["a", "b"]}), "clusterBy names"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_certain_error_is_reported_once_at_its_file(list_errors, action, expected_text):
    [error] = list_errors(ORDERS, REFUNDS, action)
    assert error.startswith("t.sqlx: ")
    assert expected_text in error


@pytest.mark.parametrize(
    "actions",
    [
        [make_table("t", "SELECT colour FROM p.d.orders, p.d.raw")],
        [make_table("t", "SELECT colour FROM p.d.raw, p.d.other")],
        [make_table("s", "SELECT *, 1 AS one FROM p.d.raw"), make_table("t", "SELECT colour FROM p.d.s")],
        [make_table("t", "SELECT e.value.new_value FROM `p.analytics_1.events_*`, UNNEST(event_params) AS e")],
        [make_table("t", "SELECT platform FROM `p.analytics_1.events_*`, (SELECT 1 AS platform)")],
        [make_table("t", "SELECT *, 1 AS platform FROM `p.analytics_1.events_*`")],
        [make_table("t", "SELECT * FROM p.d.raw UNION ALL SELECT 1, 2")],
        [make_table("t", "SELECT _PARTITIONTIME AS a, _NEW_PSEUDO_COLUMN AS b FROM p.d.orders")],
        [make_table("t", "WITH unused AS (SELECT colour FROM p.d.orders) SELECT 1 AS id")],
        [make_table("t", "SELECT since FROM p.d.orders", preOps=["DECLARE since DATE"])],
        [make_table("t", "SELECT * FROM p.d.raw", bigquery={"partitionBy": "day", "clusterBy": ["a"]})],
        [make_table("t", "SELECT 1 AS id", bigquery={"partitionBy": "DATE(_PARTITIONTIME)"})],
        [make_table("t", "SELECT 1 AS n", bigquery={"partitionBy": "RANGE_BUCKET(N, GENERATE_ARRAY(0, 9, 1))"})],
        [make_operation("t", "IF @is_migrated THEN SELECT colour FROM p.d.orders; END IF")],
        [make_operation("t", "BEGIN SELECT colour FROM p.d.orders; EXCEPTION WHEN ERROR THEN SELECT 1; END")],
        [make_operation("t", "CALL d.migrate(); SELECT colour FROM p.d.orders")],
        [make_operation("s", "CALL d.migrate()", "orders"), make_table("t", "SELECT colour FROM p.d.orders", "s")],
        [
            make_table("t", "SELECT colour FROM p.d.orders", "orders"),
            make_operation("s", "ALTER TABLE p.d.orders ADD COLUMN colour STRING", "orders t"),
        ],
        [make_table("s", "SELECT 1 AS id", disabled=True), make_table("t", "SELECT colour FROM p.d.s", "s")],
        [
            make_table("s", "SELECT 1 AS id", postOps=["CALL d.add_columns()"]),
            make_table("t", "SELECT colour FROM p.d.s", "s"),
        ],
        [
            make_operation("s", "CREATE TABLE IF NOT EXISTS p.d.s (id INT64)", hasOutput=True),
            make_table("copy", "SELECT * FROM p.d.s", "s"),
            make_table("t", "SELECT colour FROM p.d.copy", "copy"),
        ],
    ],
    ids=lambda actions: "; ".join(str(action.get("query") or action["queries"]) for _, action in actions)[:70],
)
def test_sql_that_may_run_is_not_invalid(list_errors, actions):
    assert list_errors(ORDERS, *actions) == []


def test_supplied_schema_of_rebuilt_table_does_not_make_its_new_column_invalid(list_errors, tmp_path):
    schemas = tmp_path / "schemas.json"
    schemas.write_text(
        json.dumps(
            {
                "tableReference": {"projectId": "p", "datasetId": "d", "tableId": "s"},
                "schema": {"fields": [{"name": "id", "type": "INT64"}]},
            }
        )
    )
    actions = make_table("s", "SELECT *, 1 AS added FROM p.d.raw"), make_table("t", "SELECT added FROM p.d.s", "s")
    assert list_errors(*actions, options=("--schemas", schemas)) == []


def test_new_error_in_unreferenced_cte_fails_diff(run_diff):
    old, new = (make_table("t", f"WITH c AS (SELECT {name} FROM p.d.orders) SELECT 1 AS n") for name in ("id", "idx"))
    result = run_diff([ORDERS, old], [ORDERS, new])
    assert result.exit_code == 1
    assert "the column idx (in a CTE that is never referenced)." in result.stdout
    assert run_diff([ORDERS, new], [ORDERS, new]).exit_code == 0
    assert run_diff([ORDERS, new], [ORDERS, make_table("t", new[1]["query"] + " FROM c")]).exit_code == 1


def test_diff_fails_when_new_schema_makes_unchanged_sql_ambiguous(run_diff):
    reader = make_table("t", "SELECT reason FROM p.d.orders JOIN p.d.refunds USING (id)", "orders refunds")
    result = run_diff(
        [ORDERS, REFUNDS, reader], [make_table("orders", "SELECT id, reason FROM p.d.raw"), REFUNDS, reader]
    )
    assert result.exit_code == 1
    assert "BREAKING: t.sqlx: SQL line 1: The column reason is ambiguous" in result.stdout


@pytest.mark.parametrize(
    ("on_schema_change", "expected_removal_code", "expected_addition_code"),
    [("IGNORE", 1, 0), (None, 1, 0), ("FAIL", 1, 1), ("EXTEND", 1, 0), ("SYNCHRONIZE", 0, 0), (3, 0, 0)],
)
def test_incremental_column_change_fails_if_dataform_rejects_it(
    run_diff, on_schema_change, expected_removal_code, expected_addition_code
):
    wide = make_incremental("t", "SELECT id, amount FROM p.d.raw", onSchemaChange=on_schema_change)
    narrow = make_incremental("t", "SELECT id FROM p.d.raw", onSchemaChange=on_schema_change)
    result = run_diff([wide], [narrow])
    assert result.exit_code == expected_removal_code
    assert ("BREAKING: t.sqlx: d.t.amount was removed" in result.stdout) == bool(expected_removal_code)
    result = run_diff([narrow], [wide])
    assert result.exit_code == expected_addition_code
    assert ("WARNING: t.sqlx: d.t.amount was added" in result.stdout) == (on_schema_change in ("IGNORE", None))


def test_disabling_table_warns_only_if_it_is_still_read(run_diff):
    disabled = make_table("refunds", REFUNDS[1]["query"], disabled=True)
    reader = make_table("t", "SELECT id FROM p.d.refunds", "refunds")
    result = run_diff([REFUNDS, reader], [disabled, reader])
    assert result.exit_code == 0
    assert "WARNING: refunds.sqlx: d.refunds is disabled" in result.stdout
    assert "still read by t.sqlx" in result.stdout
    assert "WARNING" not in run_diff([REFUNDS, ORDERS], [disabled, ORDERS]).stdout


def test_reworded_message_in_stored_events_is_not_a_change(tmp_path):
    queries = "SELECT * FROM p.d.raw", "SELECT a FROM p.d.x, p.d.y", "SELECT nope", "SELECT FROM"
    graph = write_graph(tmp_path / "g.json", *(make_table(f"t{index}", query) for index, query in enumerate(queries)))
    events = tmp_path / "events.jsonl"
    assert run_cli("dataform", graph, "--declared", "--to", events).exit_code == 0
    assert events.read_text().count('"errorMessage":"') == len(queries)
    events.write_text(events.read_text().replace('"errorMessage":"', '"errorMessage":"In other words: '))
    assert run_cli("diff", events, graph).stdout == "No change in lineage.\n"
