"""Matching the actions in a run's log to the actions of a graph."""

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.cli.runs import read_runs
from bq_lineage.tally import Tally
from tests.fakes.dataform_files import (
    format_block,
    format_failure,
    format_skip,
    format_success,
    make_table,
    write_file,
    write_graph,
)


@pytest.fixture
def tally():
    return Tally()


@pytest.fixture
def match_log(tmp_path, tally):
    """Return a function that maps each matched target to its status and job ids."""

    def read_matches(tables, *blocks):
        log = write_file(tmp_path / "run.log", "".join(blocks))
        runs = read_runs(write_graph(tmp_path, tables=tables), results=log, project="billing", tally=tally)
        return {run.action.target.name: (run.status, *run.job_ids) for run in runs[1:]}

    return read_matches


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (
            format_success("d.t", 1) + format_success("e.u", 2),
            r"another graph: this one lacks 1 of their 2 actions, such as e\.u",
        ),
        (format_success("d_pr7.t", 1), "`--schema-suffix pr7`"),
        (format_success("d.dev_t", 1), "`--table-prefix dev`"),
        (format_block("Table created:  d.t [view]", 1), "another kind of action"),
        (format_block("Assertion passed:  d.t", 1), "another kind of action"),
        (format_failure("p_dev.d.t", 1), "another project"),
    ],
)
def test_results_of_another_graph_are_rejected(match_log, output, message):
    with pytest.raises(LineageError, match=message):
        match_log([make_table("d.t")], output)


def test_graph_with_suffix_absent_from_results_is_rejected(match_log):
    with pytest.raises(LineageError, match="the run's --vars and suffixes"):
        match_log([make_table("d_pr7.t")], format_success("d.t", 1))


def test_same_name_actions_of_different_types_keep_their_job_ids(match_log):
    tables = [make_table("p.d.t"), make_table("q.d.t", type="view")]
    assert match_log(tables, format_block("Table created:  d.t [view]", 1), format_success("d.t", 2)) == {
        "q.d.t": ("COMPLETE", "dataform-1"),
        "p.d.t": ("COMPLETE", "dataform-2"),
    }


def test_disabled_action_is_not_matched_when_same_name_action_is_enabled(match_log):
    assert match_log([make_table("p.d.t", disabled=True), make_table("q.d.t")], format_success("d.t", 1)) == {
        "q.d.t": ("COMPLETE", "dataform-1")
    }


def test_same_name_actions_are_matched_in_dependency_order(match_log):
    tables = [make_table("p.d.t", ["q.d.between"]), make_table("q.d.between", ["q.d.t"]), make_table("q.d.t")]
    runs = match_log(tables, format_success("d.t", 1), format_success("d.between", 2), format_success("d.t", 3))
    assert (runs["q.d.t"], runs["p.d.t"]) == (("COMPLETE", "dataform-1"), ("COMPLETE", "dataform-3"))


def test_failure_whose_sql_names_both_projects_matches_dependent_action(match_log):
    failure_block = format_failure("p.d.t", 2).replace("SELECT 1 AS x", "SELECT * FROM `q.d.t`")
    assert match_log(
        [make_table("p.d.t", ["q.d.t"]), make_table("q.d.t")], failure_block, format_success("d.t", 1)
    ) == {
        "p.d.t": ("FAIL", "dataform-2"),
        "q.d.t": ("COMPLETE", "dataform-1"),
    }


def test_same_name_actions_that_all_succeeded_have_no_job_ids(match_log, tally, caplog):
    runs = match_log([make_table("p.d.t"), make_table("q.d.t")], format_success("d.t", 1), format_success("d.t", 2))
    assert (runs, tally.refused) == ({"p.d.t": ("COMPLETE",), "q.d.t": ("COMPLETE",)}, 0)
    assert "which job built which" in caplog.text


def test_failure_blocks_only_dependents_in_its_own_project(match_log):
    tables = [
        table
        for tenant in "pqr"
        for table in (
            make_table(f"{tenant}.d.a"),
            make_table(f"{tenant}.d.b", [f"{tenant}.d.a"]),
            make_table(f"{tenant}.d.c", [f"{tenant}.d.b"]),
        )
    ]
    success_blocks = [format_success(f"d.{name}", f"{name}{number}") for name in "abc" for number in (1, 2)]
    runs = match_log(tables, format_failure("q.d.a", 0), format_skip("d.b"), *success_blocks)
    assert runs.pop("q.d.a") == ("FAIL", "dataform-0")
    assert runs == {f"{tenant}.d.{name}": ("COMPLETE",) for tenant in "pr" for name in "abc"}


def test_ambiguous_outcome_is_recorded_as_invalid(match_log, tally, caplog):
    runs = match_log(
        [make_table("p.d.t"), make_table("q.d.t"), make_table("d.u")],
        format_success("d.t", 1),
        format_success("d.u", 2),
    )
    assert (runs, tally.refused) == ({"p.d.u": ("COMPLETE", "dataform-2")}, 1)
    assert "d.t is in several projects" in caplog.text
