"""Tests for `--format github`."""

import pytest

from tests.command import run_cli
from tests.explore.samples import make_table, write_graph

ORDERS = make_table("orders", "SELECT 1 AS id, 2 AS amount")
SOURCE = """config {
  type: "table",
  description: "Sums amout."
}

SELECT
  SUM(amout) AS total
FROM ${ref("orders")}
"""
TOTAL = make_table("total", "\n\nSELECT\n  SUM(amout) AS total\nFROM `p.d.orders`\n", "orders")


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)
    (tmp_path / "dataform").mkdir()
    return tmp_path / "dataform"


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_error_is_at_source_line_and_path_in_repository(project_directory, encode):
    (project_directory / "total.sqlx").write_bytes(encode(SOURCE))
    old = write_graph(project_directory / "old.json", ORDERS)
    new = write_graph(project_directory / "new.json", ORDERS, TOTAL)
    for arguments in (("check", new), ("diff", old, new)):
        result = run_cli(*arguments, "--format", "github")
        assert result.exit_code == 1
        assert result.stdout.splitlines()[0] == (
            "::error file=dataform/total.sqlx,line=7,title=bq-lineage%3A invalid::"
            "SQL line 4: No table in scope has the column amout. Did you mean amount?"
        )


def test_removed_column_is_annotated_at_its_reader(project_directory):
    (project_directory / "total.sqlx").write_text(SOURCE.replace('"Sums amout."', '""'))
    old = write_graph(project_directory / "old.json", make_table("orders", "SELECT 1 AS id, 2 AS amout"), TOTAL)
    new = write_graph(project_directory / "new.json", make_table("orders", "SELECT 1 AS id"), TOTAL)
    assert run_cli("diff", old, new, "--format", "github").stdout.splitlines()[:-1] == [
        "::error file=dataform/total.sqlx,line=7,title=bq-lineage%3A column removed::"
        "d.orders.amout was removed but is still read here."
    ]


def test_names_cannot_start_another_command(project_directory):
    table = make_table("t", "SELECT 1 AS n FROM `p.d.100%`", fileName="a,b::c\n::stop-commands::x/t.sqlx")
    result = run_cli("check", write_graph(project_directory / "g.json", table), "--format", "github")
    assert result.stdout.splitlines()[:-1] == [
        "::warning file=a%2Cb%3A%3Ac\\n%3A%3Astop-commands%3A%3Ax/t.sqlx,title=bq-lineage%3A undeclared::"
        "reads p.d.100%25. Add a declaration, and use ref()."
    ]
