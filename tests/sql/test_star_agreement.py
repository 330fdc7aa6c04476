"""Compare the edges that are added through stars over unknown schemas with the GoogleSQL analyzer's."""

from itertools import islice

from bq_lineage.model import ColumnSource
from bq_lineage.sql.column_evidence import ColumnEvidence
from tests.googlesql.comparison import analyze_case
from tests.googlesql.statements import generate_valid_cases


def is_same_branch(first_path, second_path):
    return f"{first_path}.".startswith(f"{second_path}.") or second_path.startswith(f"{first_path}.")


def compare_star_edges(case, expected):
    """Name every column of the output of `case`. Return the count of added columns and their wrong edges."""
    script = analyze_case(case, with_schemas=False)
    flow = next((flow for flow in script.flows if flow.output.name == expected.target and flow.pass_throughs), None)
    if flow is None:
        return 0, []
    named_sources = [ColumnSource(flow.output, path) for path in expected.sources_by_column]
    expanded_flow = ColumnEvidence([flow], [script.proven_paths], named_sources, set()).expand_stars(flow)
    added_columns = set(expanded_flow.columns) - set(flow.columns)
    errors = []
    for name, sources in added_columns:
        actual = {(source.dataset.name, source.field.lower()) for source in sources if source.type == "DIRECT"}
        expected_sources = expected.sources_by_column[name.lower()]
        checks = [("false", actual, expected_sources)]
        if name not in expanded_flow.unresolved_columns:
            checks.append(("missing", expected_sources, actual))
        errors += [
            f"{kind} edge {name} <- {table}.{path}"
            for kind, own_sources, other_sources in checks
            for table, path in own_sources
            if not any(table == other[0] and is_same_branch(path, other[1]) for other in other_sources)
        ]
    return len(added_columns), errors


def test_edges_added_through_stars_agree_with_analyzer():
    total_count = 0
    for case, expected in islice(generate_valid_cases(seed=2), 300):
        column_count, errors = compare_star_edges(case, expected)
        assert errors == [], case.sql
        total_count += column_count
    assert total_count > 50
