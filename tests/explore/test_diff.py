"""Tests for the `diff` command."""

import pytest

from tests.command import run_cli
from tests.explore.samples import (
    FIXTURES,
    format_short_name,
    make_assertion,
    make_dataset,
    make_declaration,
    make_event,
    make_lineage_facet,
    make_operation,
    make_schema_facet,
    make_table,
    run_json_command,
    write_events,
    write_graph,
)

TABLE_WITH_AMOUNT = make_table("a", "SELECT id, amount FROM p.d.raw")
TABLE_WITHOUT_AMOUNT = make_table("a", "SELECT id FROM p.d.raw")


@pytest.fixture
def write_versions(tmp_path):
    def write_graphs(old, new, *shared_actions):
        old_file = write_graph(tmp_path / "old.json", *old, *shared_actions)
        new_file = write_graph(tmp_path / "new.json", *new, *shared_actions)
        return old_file, new_file

    return write_graphs


def get_changes(files, expected_exit_code=0):
    report = run_json_command("diff", *files, expected_exit_code=expected_exit_code)
    return {(change["change"], change["what"], format_short_name(change)): change for change in report["changes"]}


def test_identical_graphs_have_no_changes():
    result = run_cli("diff", FIXTURES / "graph.json", FIXTURES / "graph.json")
    assert (result.exit_code, result.stdout) == (0, "No change in lineage.\n")


@pytest.mark.parametrize(
    "reader",
    [
        make_table("b", "SELECT amount FROM p.d.a"),
        make_table("b", "SELECT x.AMOUNT + 1 AS more FROM p.d.a AS x"),
        make_table("b", "SELECT id FROM p.d.a WHERE amount > 0"),
        make_table("b", "WITH c AS (SELECT * FROM p.d.a) SELECT amount FROM c"),
        make_table("b", "WITH c AS (SELECT id, amount FROM p.d.a) SELECT id FROM c"),
        make_table("b", "SELECT * EXCEPT (amount) FROM p.d.a"),
        make_table("b", "SELECT amount FROM p.d.a JOIN p.d.unknown USING (id)"),
        make_table("b", "SELECT 1 AS one FROM p.d.a JOIN p.d.unknown USING (amount)"),
        make_operation("b", "DELETE FROM p.d.a WHERE amount < 0", "a"),
        make_assertion("b", "SELECT id FROM p.d.a WHERE amount IS NULL"),
    ],
    ids=lambda reader: reader[1].get("query", "DML"),
)
def test_removed_column_read_by_unchanged_sql_is_breaking(write_versions, reader):
    files = write_versions([TABLE_WITH_AMOUNT], [TABLE_WITHOUT_AMOUNT], reader)
    removal = get_changes(files, expected_exit_code=1)["removed", "column", "a.amount"]
    assert [reader["file"] for reader in removal["breaks"]] == ["b.sqlx"]


@pytest.mark.parametrize(
    "query", ["SELECT id FROM p.d.a", "SELECT * FROM p.d.a", "SELECT DISTINCT * FROM p.d.a", "SELECT a FROM p.d.a"]
)
def test_removed_column_not_referenced_by_name_is_not_breaking(write_versions, query):
    files = write_versions([TABLE_WITH_AMOUNT], [TABLE_WITHOUT_AMOUNT], make_table("b", query))
    assert ("removed", "column", "a.amount") in get_changes(files)


def test_removing_column_and_its_references_is_not_breaking(write_versions):
    old = make_table("b", "SELECT id, amount FROM p.d.a")
    new = make_table("b", "SELECT id FROM p.d.a")
    files = write_versions([TABLE_WITH_AMOUNT, old], [TABLE_WITHOUT_AMOUNT, new])
    assert set(get_changes(files)) == {
        ("removed", "column", "a.amount"),
        ("removed", "column", "b.amount"),
    }


def test_breaking_change_is_found_through_select_star_with_affected_tables(write_versions):
    star_readers = make_table("b", "SELECT * FROM p.d.a"), make_table("c", "SELECT id, amount FROM p.d.b")
    files = write_versions(
        [TABLE_WITH_AMOUNT], [TABLE_WITHOUT_AMOUNT], *star_readers, make_table("e", "SELECT id FROM p.d.c")
    )
    changes = get_changes(files, expected_exit_code=1)
    assert [format_short_name(reader) for reader in changes["removed", "column", "b.amount"]["breaks"]] == ["c"]
    assert changes["removed", "column", "b.amount"]["affects"] == ["p.d.e"]


def test_column_is_not_removed_when_new_schema_is_incomplete(write_versions):
    files = write_versions(
        [TABLE_WITH_AMOUNT], [make_table("a", "SELECT * FROM p.d.raw")], make_table("b", "SELECT amount FROM p.d.a")
    )
    changes = get_changes(files)
    assert not [key for key in changes if key[0] == "removed"]


def test_field_is_removed_only_if_struct_fields_are_known(write_versions):
    old = make_table("a", "SELECT STRUCT(x, y) AS s FROM p.d.raw")
    reader = make_table("b", "SELECT s.y FROM p.d.a")
    without_field = make_table("a", "SELECT STRUCT(x) AS s FROM p.d.raw")
    unknown_fields = make_table("a", "SELECT s FROM p.d.raw")
    files = write_versions([old], [without_field], reader)
    assert get_changes(files, expected_exit_code=1)["removed", "column", "a.s.y"]["breaks"]
    assert ("removed", "column", "a.s.y") not in get_changes(write_versions([old], [unknown_fields], reader))


def test_removed_table_breaks_readers_unless_declared(write_versions):
    reader = make_table("b", "SELECT id FROM p.d.a")
    files = write_versions([TABLE_WITH_AMOUNT], [], reader)
    assert get_changes(files, expected_exit_code=1)["removed", "table", "a"]["breaks"]
    files = write_versions([TABLE_WITH_AMOUNT], [make_declaration("a")], reader)
    assert ("changed", "table", "a") in get_changes(files)


def test_table_without_recent_job_is_not_removed(tmp_path):
    reader = make_event("read", ["a"], ["b"])
    old = write_events(tmp_path / "old.jsonl", make_event("write", ["raw"], ["a"]), reader)
    assert ("removed", "table", "a") not in get_changes((old, write_events(tmp_path / "new.jsonl", reader)))


def test_only_script_statement_that_reads_removed_column_is_broken(tmp_path):
    script = "CREATE TABLE p.d.a AS SELECT {} FROM p.d.raw; CREATE TABLE p.d.b AS SELECT y FROM p.d.a"
    (tmp_path / "old.sql").write_text(script.format("x, y"))
    (tmp_path / "new.sql").write_text(script.format("x"))
    files = (tmp_path / "old.sql", tmp_path / "new.sql")
    removal = get_changes(files, expected_exit_code=1)["removed", "column", "a.y"]
    assert [format_short_name(reader) for reader in removal["breaks"]] == ["b"]


def test_breaking_change_is_found_in_other_producer_events(tmp_path):
    reader = make_event("read", ["a"], [make_dataset("b", columnLineage=make_lineage_facet(y="a.y"))])
    old = write_events(
        tmp_path / "old.jsonl", make_event("write", [], [make_dataset("a", schema=make_schema_facet("x", "y"))]), reader
    )
    new = write_events(
        tmp_path / "new.jsonl", make_event("write", [], [make_dataset("a", schema=make_schema_facet("x"))]), reader
    )
    assert get_changes((old, new), expected_exit_code=1)["removed", "column", "a.y"]["breaks"]


def test_text_lists_tables_columns_edges_and_affected_tables(write_versions):
    old = [make_table("a", "SELECT CAST(id AS INT64) AS id, x AS v FROM p.d.raw"), make_table("s", "SELECT 1 AS n")]
    new = [
        make_table("a", "SELECT CAST(id AS STRING) AS id, y AS v, z FROM p.d.raw WHERE ok"),
        make_table("s", "SELECT 2 AS n"),
    ]
    files = write_versions(old, [*new, make_table("t", "SELECT 1 FROM p.d.s")], make_table("b", "SELECT v FROM p.d.a"))
    result = run_cli("diff", *files)
    assert result.stdout.splitlines() == [
        "d.a",
        "  ~ column id changed (INT64 → STRING)",
        "  + column z added",
        "  + edge d.raw.ok → its rows added (filter)",
        "  - edge d.raw.x → v removed (identity)",
        "  + edge d.raw.y → v added (identity)",
        "  ~ expression of id changed: CAST(id AS INT64) AS id → CAST(id AS STRING) AS id",
        "  ~ expression of v changed: x AS v → y AS v",
        "  ~ rows changed",
        "    affects d.b",
        "",
        "d.s",
        "  ~ expression of n changed: 1 AS n → 2 AS n",
        "",
        "d.t",
        "  + table added",
        "  + input d.s added",
        "",
        "11 changes, none breaking.",
    ]


def test_markdown_lists_breaking_changes_first(write_versions):
    files = write_versions([TABLE_WITH_AMOUNT], [TABLE_WITHOUT_AMOUNT], make_table("b", "SELECT amount FROM p.d.a"))
    result = run_cli("diff", *files, "--format", "markdown")
    assert result.exit_code == 1
    assert (
        "1 breaking.\n\n**Breaking:** `d.a.amount` was removed but is still read by:\n\n- `d.b` in `b.sqlx`"
        in result.stdout
    )


def test_markdown_quotes_names_and_fits_github_comment_limit(tmp_path):
    old = write_events(tmp_path / "old.jsonl", make_event("j", [], ["a"]))
    names = ["a`<b> @team\n# x", *(f"{'long' * 50}{n}" for n in range(300))]
    file = write_events(tmp_path / "new.jsonl", make_event("j", [], names))
    text = run_cli("diff", old, file, "--format", "markdown").stdout
    assert "#### `` d.a`<b> @team\\n# x ``" in text
    assert len(text) < 65_536
    assert "too long for a comment" in text
