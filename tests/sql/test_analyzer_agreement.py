"""Compare tables, column names, types and DIRECT edges with the GoogleSQL analyzer's, with and without schemas."""

import json
from collections import Counter
from itertools import islice

import pytest

from tests.googlesql.comparison import compare_case, summarize_lineage
from tests.googlesql.scripts import ScriptCase, trace_script
from tests.googlesql.statements import generate_valid_cases
from tests.googlesql.tables import SCHEMAS
from tests.sql.case_files import CASES_DIRECTORY

RECORDED_CASES = {
    name: ScriptCase(**case) for name, case in json.loads((CASES_DIRECTORY / "analyzer.json").read_text()).items()
}
STATEMENTS = (CASES_DIRECTORY / "analyzer.sql").read_text().removesuffix(";\n").split(";\n")


def assert_agreement(case, expected):
    """Assert that `case` has no error, and no warning when it has schemas. Return the counts with schemas."""
    assert compare_case(case, expected, with_schemas=False).errors == [], case.sql
    comparison = compare_case(case, expected, with_schemas=True)
    assert comparison.errors == [], case.sql
    assert bool(comparison.warnings) == bool(case.hidden_functions), case.sql
    return comparison.counts


@pytest.mark.parametrize("name", RECORDED_CASES)
def test_recorded_case_agrees_with_analyzer(name):
    case = RECORDED_CASES[name]
    assert_agreement(case, summarize_lineage(trace_script(case)))


@pytest.mark.parametrize("sql", STATEMENTS)
def test_statement_agrees_with_analyzer_and_is_fully_typed(sql):
    case = ScriptCase([sql], SCHEMAS)
    counts = assert_agreement(case, summarize_lineage(trace_script(case)))
    assert counts["typed_columns"] == counts["columns"]


def test_generated_statements_agree_with_analyzer():
    counts = sum((assert_agreement(*case) for case in islice(generate_valid_cases(seed=1), 400)), Counter())
    assert counts["expected_edges"] > 1000
    assert counts["typed_columns"] >= 0.99 * counts["columns"]


def test_comparison_reports_each_kind_of_difference():
    expected = summarize_lineage(trace_script(ScriptCase(["SELECT id AS a, day FROM ds.orders"], SCHEMAS)))
    other_case = ScriptCase(["SELECT reason AS a, rate FROM ds.refunds"], SCHEMAS)
    errors = compare_case(other_case, expected, with_schemas=True).errors
    assert {" ".join(error.split()[:2]) for error in errors} == {
        *(f"{kind} {subject}" for kind in ("false", "missing") for subject in ("table", "column", "edge")),
        "wrong type",
    }
