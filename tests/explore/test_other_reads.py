"""Tests for the tables that an action reads only in an assertion or a condition, beside its writes."""

import pytest

from tests.command import run_cli
from tests.explore.samples import get_table_edges, make_operation, make_table, trace_names, write_graph

LIMITS = make_table("limits", "SELECT 1 AS top, 2 AS other")
WRITE = "INSERT p.d.log (name) SELECT name FROM p.d.raw"
GUARDS = [
    "ASSERT (SELECT top FROM p.d.limits) < 9",
    "IF (SELECT top FROM p.d.limits) > 9 THEN RAISE USING MESSAGE = 'too high'; END IF",
    "SELECT IF(top > 9, ERROR('too high'), 0) FROM p.d.limits",
    "DECLARE highest DEFAULT (SELECT top FROM p.d.limits); ASSERT highest < 9",
]


@pytest.mark.parametrize("guard", GUARDS)
def test_guarded_table_is_checked_and_traced_but_is_no_input(tmp_path, guard):
    file = write_graph(tmp_path / "g.json", LIMITS, make_operation("audit", f"{guard}; {WRITE}"))
    assert "reads d.limits, which limits.sqlx writes" in run_cli("check", file).stdout
    assert trace_names("impact", "limits.top", file) == {"audit.*"}
    assert trace_names("impact", "limits.other", file) == set()
    assert get_table_edges(file) == {("raw", "log"), ("limits", "audit")}


def test_diff_reports_assertion_on_removed_column(tmp_path):
    audit = make_operation("audit", f"{GUARDS[0]}; {WRITE}", "limits")
    old_file = write_graph(tmp_path / "old.json", LIMITS, audit)
    new_file = write_graph(tmp_path / "new.json", make_table("limits", "SELECT 2 AS other"), audit)
    result = run_cli("diff", old_file, new_file)
    assert result.exit_code == 1
    assert "audit.sqlx" in result.stdout
