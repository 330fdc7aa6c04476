import pytest

from bq_lineage.sql.fingerprint import fingerprint_sql


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("SELECT a FROM t WHERE b = {}", "'x'", '"it\'s"'),
        ("SELECT a FROM t WHERE b > {} GROUP BY 1", "7", "123456"),
        ("SELECT a * {} FROM t", "1.25", "30.5"),
        ("SELECT a FROM t WHERE b IN ({})", "1, 2", "30, 4, 5"),
        ("/* {} */ SELECT a FROM t LIMIT 5", "run 1", "run 2"),
        ("SELECT DATE_SUB(d, interval {} day) FROM t", "1", "30"),
    ],
)
def test_fingerprint_ignores_literals_and_comments(template, first, second):
    assert fingerprint_sql(template.format(first)) == fingerprint_sql(template.format(second))


@pytest.mark.parametrize(
    ("template", "first", "second"),
    [
        ("SELECT a, b FROM t GROUP BY {}", "1", "2"),
        ("SELECT a, b FROM t ORDER BY a, /* then */ {}", "1", "2"),
        ("SELECT a FROM my-project-{}.ds.t", "12345", "12346"),
        ("SELECT a FROM my-{}-project.ds.t", "12345", "12346"),
        ("SELECT a FROM ds1.{}", "20260101", "20260102"),
        ("SELECT a FROM ds.events_{}", "20260101", "20260102"),
        ("SELECT a FROM {}_raw.t", "2025", "2026"),
        ("SELECT a FROM `ds.it's {}'`", "x", "y"),
        ("SELECT a FROM `ds.sales and {}`", "1", "2"),
        ("SELECT a FROM my-table-{}", "12345", "12346"),
        ("SELECT a{} FROM t", "1", "2"),
        ("SELECT {} AS a", "12345", "'12345'"),
        ("SELECT {} AS a", "12345", "12345.5"),
        ("SELECT {} AS a", "12345", "12345e3"),
        ("SELECT a, b FROM t GROUP BY {}", "00001", "00002"),
        ("SELECT a, b FROM t GROUP BY {}", "0x1", "0x2"),
        ("SELECT a {} FROM t", "'x'", "/* x */"),
    ],
)
def test_fingerprint_depends_on_names_ordinals_and_literal_types(template, first, second):
    assert fingerprint_sql(template.format(first)) != fingerprint_sql(template.format(second))
